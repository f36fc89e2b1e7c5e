"""Message passing: each node gets the sum of its neighbours' features, and the gradient flows back along the edges."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits.doctor.results import Result, Row, distinct, listed, on_each_thread_count
from samebits.kernels.context import portable
from samebits.runtime.processors import using_threads

#: Of the features, the sources and the targets.
Passing = Callable[[Tensor, Tensor, Tensor], Tensor]

_NODES, _EDGES, _FEATURES, _REPEATS, _ORDERS = 200, 20_000, 16, 10, 4
_ORDER = "edge order"

METHODS: dict[str, Passing] = {
    "index_select, index_add": lambda x, a, b: torch.zeros_like(x).index_add(0, b, x.index_select(0, a)),
    "gather, scatter_add": lambda x, a, b: torch.zeros_like(x).scatter_add(0, _wide(b), x.gather(0, _wide(a))),
    "x[source], index_put": lambda x, a, b: torch.zeros_like(x).index_put((b,), x[a], accumulate=True),
}


def _wide(index: Tensor) -> Tensor:
    return index[:, None].expand(-1, _FEATURES)


class _ExactPassing(torch.autograd.Function):
    """The gradient is the same passing, against the edges."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        from samebits.exact import index_add

        ctx.edges = target, source
        return index_add(torch.zeros_like(x), 0, target, x[source])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _ExactPassing.apply(gradient, *ctx.edges), None, None  # type: ignore[no-untyped-call]


def run() -> Result:
    """Pass the same messages again, on other threads, and in other orders."""
    chance, result = torch.Generator().manual_seed(0), Result()
    x, upstream = torch.randn(2, _NODES, _FEATURES, generator=chance)
    edges = torch.randint(_NODES, (2, _EDGES), generator=chance)
    orders = [edges[:, torch.randperm(_EDGES, generator=chance)] for _ in range(_ORDERS)]

    def passed(method: Passing, edges: Tensor) -> tuple[Tensor, ...]:
        output = method(leaf := x.clone().requires_grad_(), edges[0], edges[1])
        return output.detach(), *torch.autograd.grad(output, leaf, upstream)

    def rows_of(methods: dict[str, Passing]) -> list[Row]:
        rows = []
        for name, method in methods.items():
            with using_threads(max(2, torch.get_num_threads())):
                runs = {"repeats": [passed(method, edges) for _ in range(_REPEATS)]}
            runs["threads"] = on_each_thread_count(functools.partial(passed, method, edges))
            with using_threads(1):
                runs[_ORDER] = [passed(method, order) for order in orders]
            for varied, found in runs.items():
                forward, backward = map(distinct, zip(*found, strict=True))
                row = {"method": name, "varied": varied, "tries": len(found), "forward": forward, "backward": backward}
                rows.append(row)
        return rows

    stock = rows_of(METHODS)
    result.add_table("stock", f"Distinct results on a graph of {_NODES} nodes and {_EDGES:,} edges", stock)
    advice = "use portable() and sort the edges, or samebits.exact.index_add"
    result.found(bool(_causes(stock)), f"bits change with {listed(_causes(stock))}", advice)
    if result.can_cure():
        with portable():
            cured = rows_of(METHODS)
        exact = rows_of({"samebits.exact.index_add": _ExactPassing.apply})
        result.add_table("portable", "Under portable(), which adds in the order of the edges", cured)
        result.add_table("exact", "With exact sums", exact)
        holds = set(_causes(cured)) <= {_ORDER} and not _causes(exact)
        result.cure(holds, "the same bits; with exact sums, in any edge order")
    return result


def _causes(rows: list[Row]) -> list[str]:
    return [row["varied"] for row in rows if row["forward"] > 1 or row["backward"] > 1]
