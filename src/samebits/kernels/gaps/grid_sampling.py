"""`grid_sample` in terms of indexing, whose gradient is deterministic."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from samebits import torch_internals
from samebits.kernels.gaps.adding import widened

_LINEAR, _NEAREST, _BICUBIC = range(3)  # As PyTorch numbers the options.
_ZEROS, _BORDER, _REFLECTION = range(3)


def in_two_dimensions(x: Tensor, grid: Tensor, interpolation: int, padding: int, corners: bool) -> Any:
    """Its gradient has no decomposition, so autograd differentiates that of the op."""
    if grid.requires_grad and padding != _ZEROS and interpolation != _BICUBIC:
        edges = grid.new_tensor(
            [1 if corners else 1 - 1 / size for size in (x.shape[-1], x.shape[-2])], dtype=torch.float64
        )
        grid = grid.where(grid.abs() != edges, grid.detach())  # On the edge itself, the kernel takes the slope outside.
    out = torch_internals.decomposition("aten::grid_sampler_2d")(x, grid, interpolation, padding, corners)
    if grid.requires_grad and interpolation == _NEAREST:  # The kernel gives the grid zeros, rather than no gradient.
        return out.where(torch.ones((), dtype=torch.bool, device=x.device), grid[:, None, :, :, 0])
    return out


def _pixels(place: Tensor, size: int, padding: int, corners: bool) -> Tensor:
    place = (place + 1) / 2 * (size - 1) if corners else ((place + 1) * size - 1) / 2
    if padding == _REFLECTION and size > 1:
        low, span = (0, size - 1) if corners else (-0.5, size)
        place = span - ((place - low).remainder(2 * span) - span).abs() + low
    if padding == _ZEROS:
        return place
    return place.where((place > 0) & (place < size - 1), place.detach().clamp(0, size - 1))


def _in_three_dimensions(x: Tensor, grid: Tensor, interpolation: int, padding: int, corners: bool) -> Tensor:
    choices = []
    for place, size in zip(grid.unbind(-1)[::-1], x.shape[2:], strict=True):
        place = _pixels(place, size, padding, corners)
        low = place.round() if interpolation == _NEAREST else place.floor()
        taps = [(low, 1 + 0 * low)] if interpolation == _NEAREST else [(low, low + 1 - place), (low + 1, place - low)]
        inside = [(at >= 0) & (at < size) for at, _ in taps]
        choices.append(
            [(at.where(ok, 0).long(), share.where(ok, 0)) for (at, share), ok in zip(taps, inside, strict=True)]
        )
    samples, total = torch.arange(len(x), device=x.device).view(-1, 1, 1, 1), x.new_zeros(())
    for (d, a), (h, b), (w, c) in itertools.product(*choices):
        total = total + x[samples, :, d, h, w] * (a * b * c)[..., None]
    return total.movedim(-1, 1).contiguous()


def differentiable(x: Tensor, grid: Tensor, interpolation: int, padding: int, corners: bool) -> Any:
    fits = x.dim() == grid.dim() == grid.shape[-1] + 2 and len(x) == len(grid) and x.dtype is grid.dtype
    is_known = x.dim() == 4 or (x.dim() == 5 and interpolation != _BICUBIC)
    if not (torch.is_grad_enabled() and (x.requires_grad or grid.requires_grad) and fits and is_known and x.numel()):
        return NotImplemented
    sample = in_two_dimensions if x.dim() == 4 else _in_three_dimensions
    with torch_internals.no_autocast():
        return sample(widened(x), widened(grid), interpolation, padding, corners).to(x.dtype)
