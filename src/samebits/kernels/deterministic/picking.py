"""Ops that write or pick elements at indices. The last write wins, and ties go as in a stable sort, as on the CPU."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.kernels.deterministic.adding import added_at, widened
from samebits.kernels.ops.arguments import axis, check, check_range, in_format_of

_MAXIMUM = 2  # A mode of `EmbeddingBag`.


def _unpooled(x: Tensor, indices: Tensor, size: Sequence[int], *_: Any) -> Tensor:
    check(indices.shape == x.shape, f"indices of size {list(indices.shape)} don't fit an input of {list(x.shape)}")
    check_range(indices, 0, math.prod(size))
    planes = x.shape[: -len(size)]
    out = x.new_zeros((*planes, math.prod(size))).scatter_(-1, indices.flatten(len(planes)), x.flatten(len(planes)))
    return in_format_of(out.view(*planes, *size), x)


def put(x: Tensor, index: Tensor, source: Tensor, adding: bool = False) -> Tensor:
    """`Tensor.put_`."""
    if index.numel() != source.numel():
        raise IndexError(f"put_(): Expected {index.numel()} elements in source, but got {source.numel()}")
    return x.copy_(x.reshape(-1).index_put([index.reshape(-1)], source.reshape(-1), adding).view(x.shape))


def _median(skips_nan: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None or not (x.dim() and x.numel()):
        return NotImplemented
    values, order = x.sort(dim=dim, stable=True)  # NaN comes last.
    count = (~x.isnan()).sum(dim, keepdim=True)
    middle = (count - 1).clamp_(min=0) // 2
    at = middle if skips_nan else middle.where(count == x.shape[dim], count)
    return tuple(each.gather(dim, at) if keepdim else each.gather(dim, at).squeeze(dim) for each in (values, order))


def _scattered_product(
    x: Tensor, dim: int, index: Tensor, source: Tensor, name: str, *, include_self: bool = True
) -> Any:
    """The factors of each element are sorted side by side, and multiplied in a tree."""
    if name != "prod" or not (index.numel() and x.dim()):
        return NotImplemented
    dim = axis(dim, x)
    check(source.dtype is x.dtype, f"scatter(): expected a source of {x.dtype}, but got {source.dtype}")
    check_range(index, 0, x.shape[dim])
    places, order = (
        torch.arange(x.numel(), device=x.device).view(x.shape).gather(dim, index).flatten().sort(stable=True)
    )
    factors, shift = widened(source[tuple(map(slice, index.shape))]).flatten()[order], 1
    while (is_same := places[shift:] == places[:-shift]).any():
        factors[shift:] = factors[shift:] * factors[:-shift].where(is_same, 1)
        shift *= 2
    places, counts = places.unique_consecutive(return_counts=True)
    products, out = factors[counts.cumsum(0) - 1], x.flatten()
    return out.index_put([places], (products * out[places] if include_self else products).to(x.dtype)).view(x.shape)


def _scattered_product_in_place(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = _scattered_product(x, *args, **kwargs)
    return result if result is NotImplemented else x.copy_(result)


def _to_maxima_of_bags(
    grad: Tensor, indices: Tensor, bags: Tensor, sizes: Tensor, rows: Tensor, count: int, by_frequency: bool, mode: int,
    weights: Tensor | None, padding: int = -1,
) -> Any:  # fmt: skip
    if mode != _MAXIMUM:
        return NotImplemented
    width, counts = grad.shape[1], (sizes[: len(grad), None] > 0) & (rows >= 0) & (rows != padding)
    places = rows.long() * width + torch.arange(width, device=grad.device)
    return added_at(places[counts], grad[counts], count * width).view(count, width).to(grad.dtype)


KERNELS: dict[str, Any] = {
    "max_unpool2d": _unpooled,
    "max_unpool3d": _unpooled,
    "put_": put,
    "median": functools.partial(_median, False),
    "nanmedian": functools.partial(_median, True),
    "scatter_reduce": _scattered_product,
    "scatter_reduce_": _scattered_product_in_place,
    "_embedding_bag_dense_backward": _to_maxima_of_bags,
}
