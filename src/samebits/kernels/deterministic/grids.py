"""Along one dimension, the pixels that a coordinate of `grid_sample` reads, and their weights."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

LINEAR, NEAREST, BICUBIC = range(3)  # As PyTorch numbers the options.
ZEROS, BORDER, REFLECTION = range(3)
_KEYS = -0.75


class Tap(NamedTuple):
    #: A whole number, or NaN. It may lie outside the image.
    pixel: Tensor
    weight: Tensor | float
    #: The derivative of the weight by the coordinate.
    slope: Tensor | float


def _padded(place: Tensor, size: int, padding: int, corners: bool) -> tuple[Tensor, Tensor]:
    """The place, moved into the image, and its derivative. On the edge itself that is 0, as in PyTorch."""
    slope = torch.ones_like(place)
    if padding == ZEROS:
        return place, slope
    if padding == REFLECTION and size > 1:
        low, span = (0, size - 1) if corners else (-0.5, size)
        rest = (place - low).abs().fmod(2 * span)
        slope = slope.where((place < low) == (rest > span), -1)
        place = rest.minimum(2 * span - rest) + low
    return place.clamp(0, size - 1), slope.where((place > 0) & (place < size - 1), 0)


def _cubic(distance: Tensor, is_near: bool) -> tuple[Tensor, Tensor]:
    """Keys's filter, and its derivative."""
    a, d = _KEYS, distance
    if is_near:
        return ((a + 2) * d - (a + 3)) * d * d + 1, (3 * (a + 2) * d - 2 * (a + 3)) * d
    return (((d - 5) * d + 8) * d - 4) * a, ((3 * d - 10) * d + 8) * a


def taps(coordinate: Tensor, size: int, interpolation: int, padding: int, corners: bool) -> list[Tap]:
    """The coordinate runs from -1 to 1 across `size` pixels."""
    scale = (size - corners) / 2
    # In float32 the product and the difference round once, as where PyTorch's compiler fuses them. It decides ties.
    place = ((coordinate + 1).double() * scale - (0 if corners else 0.5)).to(coordinate.dtype)
    if interpolation == BICUBIC:
        low, found = place.floor(), []
        for offset in range(-1, 3):
            weight, slope = _cubic((place - low - offset).abs(), offset in (0, 1))
            pixel, _ = _padded(low + offset, size, padding, corners)
            found.append(Tap(pixel, weight, slope * (-scale if offset > 0 else scale)))
        return found
    place, slope = _padded(place, size, padding, corners)
    if interpolation == NEAREST:
        return [Tap(place.round(), 1, 0)]
    low = place.floor()
    return [Tap(low, low + 1 - place, slope * -scale), Tap(low + 1, place - low, slope * scale)]
