"""`grid_sample` and its gradients, in terms of indexing. Images are held as one row of channels a pixel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.kernels.deterministic.adding import widened
from samebits.kernels.deterministic.grids import BICUBIC, LINEAR, NEAREST, ZEROS, Tap, taps
from samebits.kernels.ops.arguments import check


def _rows(x: Tensor) -> Tensor:
    return widened(x).movedim(1, -1).flatten(0, -2)


def _images(rows: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return rows.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1).contiguous().to(dtype)


def _taps(x: Tensor, grid: Tensor, *settings: Any) -> list[list[Tap]]:
    coordinates = widened(grid).flatten(0, -2).split(1, 1)[::-1]
    return [taps(each, size, *settings) for each, size in zip(coordinates, x.shape[2:], strict=True)]


def _nearest_taps(x: Tensor, grid: Tensor, *settings: Any) -> list[list[Tap]]:
    """Devices break ties differently, so the forward op samples the pixels' own numbers. They count from 1."""
    grid = widened(grid)
    ramps = [torch.arange(1, size + 1, device=x.device).to(grid.dtype) for size in x.shape[2:]]
    numbers = torch.stack(torch.meshgrid(ramps, indexing="ij"))
    forward = torch.grid_sampler_2d if x.dim() == 4 else torch.grid_sampler_3d
    picked = _rows(forward(numbers.expand(len(x), *numbers.shape), grid, *settings))
    return [[Tap(each - 1, 1, 0)] for each in picked.split(1, 1)]


def _corners(x: Tensor, grid: Tensor, along: list[list[Tap]]) -> Iterator[tuple[Tensor, Tensor, Sequence[Tap]]]:
    """For each choice of a tap in every dimension: the rows that it reads, which of them exist, and the taps."""
    samples = torch.arange(len(x), device=x.device)[:, None].expand(-1, math.prod(grid.shape[1:-1])).reshape(-1, 1)
    for chosen in itertools.product(*along):
        index, inside = samples, torch.ones_like(samples, dtype=torch.bool)
        for tap, size in zip(chosen, x.shape[2:], strict=True):
            inside = inside & (tap.pixel >= 0) & (tap.pixel < size)
            index = index * size + tap.pixel.where(inside, 0).long()
        yield index.flatten(), inside, chosen


def sampled(x: Tensor, grid: Tensor, interpolation: int, padding: int, corners: bool) -> Any:
    """The forward op, in two or three dimensions."""
    fits = x.dim() == grid.dim() == grid.shape[-1] + 2 and len(x) == len(grid) and all(x.shape[2:])
    if not (fits and x.dtype is grid.dtype and x.is_floating_point()):
        return NotImplemented  # It raises.
    check(interpolation != BICUBIC or x.dim() == 4, "grid_sampler(): bicubic interpolation only supports 4D input")
    rows = _rows(x)
    total = rows.new_zeros(())
    for index, inside, chosen in _corners(x, grid, _taps(x, grid, interpolation, padding, corners)):
        total = total + rows.index_select(0, index).where(inside, 0) * math.prod(tap.weight for tap in chosen)
    return _images(total, (*x.shape[:2], *grid.shape[1:-1]), x.dtype)


def gradients(
    grad: Tensor, x: Tensor, grid: Tensor, interpolation: int, padding: int, corners: bool, needed: Sequence[bool]
) -> tuple[Tensor | None, Tensor]:
    """Those of the image and of the grid, as far as they are `needed`."""
    along = (_nearest_taps if interpolation == NEAREST else _taps)(x, grid, interpolation, padding, corners)
    rows, upstream = _rows(x), _rows(grad)
    to_rows, to_grid = rows.new_zeros(rows.shape), rows.new_zeros((len(upstream), len(along)))
    for index, inside, chosen in _corners(x, grid, along):
        weights = [tap.weight for tap in chosen]
        if needed[0]:
            to_rows.index_add_(0, index, (upstream * math.prod(weights)).where(inside, 0))
        if needed[1] and interpolation != NEAREST:
            effect = (rows.index_select(0, index) * upstream).sum(1, keepdim=True)
            slopes = [math.prod([*weights[:dim], tap.slope, *weights[dim + 1 :]]) for dim, tap in enumerate(chosen)]
            to_grid += torch.cat([effect * slope for slope in slopes[::-1]], 1).where(inside, 0)
    return _images(to_rows, x.shape, x.dtype) if needed[0] else None, to_grid.view(grid.shape).to(grid.dtype)


KERNELS: dict[str, Any] = {
    "grid_sampler_2d_backward": gradients,
    "grid_sampler_3d_backward": gradients,
    "cudnn_grid_sampler_backward": lambda x, grid, grad: gradients(grad, x, grid, LINEAR, ZEROS, True, (True, True)),
}
