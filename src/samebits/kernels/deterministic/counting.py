"""Histograms, and the sum of the two-dimensional negative log-likelihood."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from samebits.kernels.deterministic.adding import added_at, widened
from samebits.kernels.ops.arguments import check


def histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Any:
    """`torch.histc`, by counting integers."""
    if not x.is_floating_point() or bins <= 0:
        return NotImplemented
    if not x.numel():
        return x.new_zeros(bins)
    values = widened(x)
    if low == high:
        low, high = float(x.min()), float(x.max())
        margin = max(1, abs(low) * torch.finfo(values.dtype).eps) if low == high else 0
        low, high = low - margin, high + margin
    check(math.isfinite(low) and math.isfinite(high), f"torch.histc: range of [{low}, {high}] is not finite")
    check(low < high, "torch.histc: max must be larger than min")
    # PyTorch's steps in PyTorch's precision, so that a value on an edge falls into the same bin.
    first, last = values.new_tensor([low, high])
    places = (values[(values >= first) & (values <= last)] - first) * bins / (last - first)
    return torch.bincount(places.nan_to_num(0).clamp(0, bins).long().clamp_(max=bins - 1), minlength=bins).to(x.dtype)


def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    """`torch.bincount`, which needs our help only with weights."""
    if weights is None:
        return NotImplemented
    counts = torch.bincount(x, minlength=minlength)  # It also checks the input.
    check(weights.shape == x.shape, "weights should be 1-d and have the same length as input")
    if not len(x):
        return counts
    return added_at(x.long(), weights if weights.dtype is torch.float32 else weights.double(), len(counts))


def _nll_loss2d(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    if not reduction:
        return NotImplemented
    total = widened(torch.ops.aten.nll_loss2d_forward(x, target, weight, 0, ignored)[0]).sum()
    counts = target != ignored
    weights = (counts if weight is None else widened(weight)[target.where(counts, 0)].where(counts, 0)).sum()
    return (total / weights if reduction == 1 else total).to(x.dtype), weights.to(x.dtype)


KERNELS: dict[str, Any] = {"histc": histc, "bincount": bincount, "nll_loss2d_forward": _nll_loss2d}
