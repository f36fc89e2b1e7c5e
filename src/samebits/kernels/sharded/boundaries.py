"""Keeps the order in which autograd adds up the gradients of a tensor that is used several times.

One process adds them one by one, the latest use first. Sharding puts nodes of its own into the graph, where a tensor
becomes a DTensor or enters a module under `fully_shard`. The uses behind such a boundary would be added up by
themselves: `a + (b + c)` in place of `(a + b) + c`. Where that can happen, hooks make the sum again in the right order.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from samebits import torch_internals as internals
from samebits.torch_internals.distributed import FSDP_NODE, LAYOUT_NODES

#: A node, and the number of one of its inputs or outputs.
Edge = tuple[Any, int]


class _Use(NamedTuple):
    node: Any
    output: int
    #: The boundaries that its gradient then crosses.
    path: tuple[Any, ...]


@contextlib.contextmanager
def order_kept(roots: Sequence[Any]) -> Iterator[None]:
    """Around a backward pass from these."""
    with contextlib.ExitStack() as hooks:
        for edge, uses in _out_of_order(roots):
            for handle in _add_anew(edge, uses):
                hooks.callback(handle.remove)
        yield


def _out_of_order(roots: Sequence[Any]) -> Iterator[tuple[Edge, list[_Use]]]:
    users: dict[Edge, list[Edge]] = defaultdict(list)
    behind_boundaries: dict[Edge, None] = {}
    for node in internals.graph_nodes(roots):
        for output, edge in enumerate(node.next_functions):
            if edge[0] is not None:
                users[edge].append((node, output))
                if _is_boundary(node) and not _is_boundary(edge[0]):
                    behind_boundaries[edge] = None
    # No hook sees the gradient that a root is given, so a tensor that gets one is left alone.
    given = {node for root in roots for node in _fed_by(getattr(root, "grad_fn", None))}
    for edge in behind_boundaries:
        uses, is_grouped = _uses(edge, users, ())
        numbers = [internals.node_number(each.node) for each in uses]
        if len(uses) > 2 and (is_grouped or numbers != sorted(numbers, reverse=True)) and edge[0] not in given:
            yield edge, uses


def _fed_by(node: Any) -> Iterator[Any]:
    """The node, and all that only boundaries part from it."""
    yield node
    for following, _ in node.next_functions if _is_boundary(node) else ():
        yield from _fed_by(following)


def _is_boundary(node: Any) -> bool:
    return type(node).__name__ in (*LAYOUT_NODES, FSDP_NODE)


def _uses(edge: Edge, users: dict[Edge, list[Edge]], path: tuple[Any, ...]) -> tuple[list[_Use], bool]:
    """In the order in which their gradients arrive, and whether several are added up before they join earlier ones."""
    found: list[_Use] = []
    is_grouped = False
    for node, output in sorted(users.get(edge, ()), key=lambda user: (-internals.node_number(user[0]), user[1])):
        if _is_boundary(node):
            inner, is_grouped_inside = _uses((node, output), users, (node, *path))
            is_grouped |= is_grouped_inside or (len(inner) > 1 and bool(found))
            found += inner
        else:
            found.append(_Use(node, output, path))
    return found, is_grouped


def _add_anew(edge: Edge, uses: list[_Use]) -> Iterator[Any]:
    total: list[torch.Tensor] = []

    def add(output: int, path: tuple[Any, ...], gradients: tuple[Any, ...], _: Any) -> None:
        if (gradient := gradients[output]) is not None:
            for boundary in (each for each in path if type(each).__name__ != FSDP_NODE):
                gradient = boundary.apply(gradient)[0]
            total[:] = [total[0] + gradient if total else gradient]

    def replace(number: int, gradients: tuple[Any, ...]) -> tuple[Any, ...] | None:
        return (*gradients[:number], total.pop(), *gradients[number + 1 :]) if total else None

    for use in uses:
        yield use.node.register_hook(functools.partial(add, use.output, use.path))
    yield edge[0].register_prehook(functools.partial(replace, edge[1]))
