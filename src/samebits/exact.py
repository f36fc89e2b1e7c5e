"""Sums that are correctly rounded: the exact result, rounded once to the dtype. So no order of the terms changes them.

They take CPU tensors of float64, float32, bfloat16 and float16, in or outside `portable()`, and have gradients.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.kernels.context import require_llvmlite

require_llvmlite()

from samebits.kernels.cpu import superaccumulator  # noqa: E402
from samebits.kernels.operands import FLOATS  # noqa: E402
from samebits.kernels.ops.arguments import axes, axis, check_range  # noqa: E402

__all__ = ["dot", "index_add", "sum"]


def sum(input: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    """Like `torch.sum`."""
    _check(input=input)
    dims = axes(dim, input)
    kept = [each for each in range(input.dim()) if each not in dims]
    sizes = [math.prod(input.shape[each] for each in group) for group in (kept, dims)]
    totals: Tensor = _RowSums.apply(input.permute(kept + dims).reshape(sizes), None)  # type: ignore[no-untyped-call]
    return totals.view([1 if i in dims else size for i, size in enumerate(input.shape) if keepdim or i not in dims])


def dot(input: Tensor, other: Tensor) -> Tensor:
    """Like `torch.dot`. The products are not rounded either."""
    _check(input=input, other=other)
    if input.dim() != 1 or input.shape != other.shape:
        raise ValueError(
            f"dot takes two vectors of one length, but got sizes {list(input.shape)} and {list(other.shape)}"
        )
    totals: Tensor = _RowSums.apply(input[None], other[None])  # type: ignore[no-untyped-call]
    return totals[0]


def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Like `torch.index_add`. The value in `input` is one of the terms."""
    _check(input=input, source=source)
    if not isinstance(index, Tensor) or index.dim() != 1 or index.dtype not in (torch.int64, torch.int32):
        raise TypeError("index must be a vector of int64 or int32")
    dim = axis(dim, input)
    shape = [*input.shape[:dim], len(index), *input.shape[dim + 1 :]]
    if not input.dim() or list(source.shape) != shape:
        raise ValueError(
            f"for input of size {list(input.shape)}, source must have size {shape}, not {list(source.shape)}"
        )
    check_range(index, 0, input.shape[dim])
    places = torch.cat([torch.arange(input.shape[dim], device="cpu"), index])
    terms = torch.cat([input, source], dim).movedim(dim, -1)
    totals: Tensor = _SumsByPlace.apply(terms.reshape(math.prod(terms.shape[:-1]), len(places)), places)  # type: ignore[no-untyped-call]
    return totals.view(*terms.shape[:-1], input.shape[dim]).movedim(-1, dim).contiguous()


def _check(**tensors: Any) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, but is a {type(x).__name__}")
        if x.dtype not in FLOATS or not x.is_cpu or x.layout != torch.strided:
            raise TypeError(
                f"{name} must be a dense CPU tensor of real floats, but is {x.layout} {x.dtype} on {x.device}"
            )
    if len(dtypes := {str(x.dtype) for x in tensors.values()}) > 1:
        raise TypeError(f"{' and '.join(tensors)} must have the same dtype, but have {' and '.join(sorted(dtypes))}")


class _RowSums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor | None) -> Tensor:
        ctx.shape = x.shape
        ctx.save_for_backward(*(() if y is None else (y, x)))
        return superaccumulator.row_sums(*(each.resolve_neg().contiguous() for each in (x, y) if each is not None))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(grad[:, None] * other for other in ctx.saved_tensors) or (grad[:, None].expand(ctx.shape), None)


class _SumsByPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, terms: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        bounds = torch.cat([places.new_zeros(1), torch.bincount(places).cumsum(0)])
        return superaccumulator.range_sums(terms.index_select(1, places.argsort()).contiguous(), bounds)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.index_select(1, ctx.saved_tensors[0]), None
