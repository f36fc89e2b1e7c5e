"""Sorting and selecting. Among equal values the lowest index comes first, which the C++ library does not promise."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from samebits.kernels import table
from samebits.kernels.deterministic.counting import histc
from samebits.kernels.ops.arguments import axis
from samebits.kernels.table import decomposed


@decomposed("sort")
def sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    return NotImplemented if stable else tuple(torch.sort(x, stable=True, dim=dim, descending=descending))


@decomposed("topk")
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, ordered: bool = True) -> Any:
    if not x.dim() or not 0 < k <= x.shape[axis(dim, x)]:
        return NotImplemented
    values, indices = table.stock("aten::topk", x)(x, min(k + 1, x.shape[dim]), dim, largest, True)
    rows = values.movedim(dim, 0)
    if not ((rows[:-1] > rows[1:]) if largest else (rows[:-1] < rows[1:])).all():
        values, indices = torch.sort(x, stable=True, dim=dim, descending=largest)
    return values.narrow(dim, 0, k).clone(), indices.narrow(dim, 0, k).clone()


def _picked(x: Tensor, dim: int, keepdim: bool, position: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    index = order.gather(dim, position)
    return (x.gather(dim, index), index) if keepdim else (x.gather(dim, index).squeeze(dim), index.squeeze(dim))


@decomposed("kthvalue")
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    if not x.dim() or not 0 < k <= x.shape[axis(dim, x)]:
        return NotImplemented
    order = x.argsort(stable=True, dim=dim)
    return _picked(x, dim, keepdim, torch.full_like(order.narrow(dim, 0, 1), k - 1), order)


@decomposed("mode")
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Any:
    """The index is that of the value's last occurrence."""
    if not x.dim() or not x.numel():
        return NotImplemented
    ordered, order = torch.sort(x, stable=True, dim=dim)
    common = table.stock("aten::mode", x)(x, dim, True)[0]
    return _picked(x, dim, keepdim, ((ordered <= common) | common.isnan()).sum(dim, True) - 1, order)


decomposed("histc")(histc)
