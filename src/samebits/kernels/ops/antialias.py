"""Antialiased resizing, which PyTorch has no decomposition for: a matrix product for the width, then for the height."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from samebits.kernels.lang.memory import working_dtype
from samebits.kernels.ops.arguments import check, in_format_of
from samebits.kernels.table import composite

Filter = Callable[[Tensor], Tensor]


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(d: Tensor) -> Tensor:
    """Keys's filter with a = -1/2."""
    return torch.where(d < 1, (1.5 * d - 2.5) * d * d + 1, (((2.5 - 0.5 * d) * d - 4) * d + 2).where(d < 2, 0))


def _weights(shape: Filter, reach: int, size: int, count: int, corners: bool, factor: float | None) -> Tensor:
    """One column for each output. As in PyTorch, its window is cut at whole positions."""
    step = (size - 1) / max(count - 1, 1) * (count > 1) if corners else 1 / factor if factor else size / count
    width = max(step, 1)
    centres = (torch.arange(count, dtype=torch.float64, device="cpu") + 0.5) * step
    offsets = torch.arange(size, dtype=torch.float64, device="cpu")[:, None] + 0.5 - centres
    weights = shape((offsets / width).abs()).where(offsets.abs() <= reach * width, 0)
    totals = weights.sum(0)
    return weights / totals.where(totals != 0, 1)


def _resizing(name: str, shape: Filter, reach: int) -> None:
    @composite(name)
    def resize(x: Tensor, sizes: Sequence[int], corners: bool, *factors: float | None) -> Tensor:
        check(x.dim() == 4 and min(*x.shape[2:], *sizes) > 0, f"cannot resize {list(x.shape)} to {list(sizes)}")
        result = x.to(working_dtype(x.dtype))
        for count, factor in zip(sizes[::-1], (*factors, None, None)[1::-1], strict=True):
            if count != result.shape[-1]:
                result = result @ _weights(shape, reach, result.shape[-1], count, corners, factor).to(result.dtype)
            result = result.mT
        result = result if x.is_floating_point() else result.round().clamp(0, 255)
        return in_format_of(result.to(x.dtype, memory_format=torch.contiguous_format, copy=True), x)


_resizing("_upsample_bilinear2d_aa", _triangle, 1)
_resizing("_upsample_bicubic2d_aa", _cubic, 2)
