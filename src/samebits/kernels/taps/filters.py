"""The filters of nearest, linear, cubic and antialiased resizing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from samebits.kernels.ops.arguments import check
from samebits.kernels.taps import Taps

Sizes = Sequence[int]

#: By op, the filter and the number of dimensions.
OPS = {
    **{f"upsample_nearest{dims}d": ("nearest", dims) for dims in (1, 2, 3)},
    **{f"_upsample_nearest_exact{dims}d": ("nearest-exact", dims) for dims in (1, 2, 3)},
    "upsample_linear1d": ("linear", 1),
    "upsample_bilinear2d": ("linear", 2),
    "upsample_trilinear3d": ("linear", 3),
    "upsample_bicubic2d": ("cubic", 2),
    "_upsample_bilinear2d_aa": ("linear-aa", 2),
    "_upsample_bicubic2d_aa": ("cubic-aa", 2),
}


def _triangle(distance: Any) -> Any:
    return np.maximum(1 - distance, 0)


def _cubic(d: Any, a: float) -> Any:
    """Keys's filter."""
    return np.where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, np.where(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0))


@functools.lru_cache(maxsize=256)
def _taps(mode: str, size: int, count: int, corners: bool, factor: float | None) -> Taps:
    step = (size - 1) / max(count - 1, 1) * (count > 1) if corners else 1 / factor if factor else size / count
    outputs, reach = np.arange(count), 2 if "cubic" in mode else 1
    if mode.startswith("nearest"):  # PyTorch picks in float32, and ignores the factor at one or two times the size.
        step = size / count if mode == "nearest" and count in (size, 2 * size) else step
        picks = ((outputs + 0.5 * (mode != "nearest")) * float(np.float32(step))).astype(np.float32)
        return Taps(count, size, outputs, np.minimum(picks.astype(int), size - 1), np.ones(count))
    shape = functools.partial(_cubic, a=-0.5 if "aa" in mode else -0.75) if reach == 2 else _triangle
    if "aa" in mode:
        width, centres = max(step, 1), (outputs + 0.5) * step
        starts, stops = (np.clip((centres + side * reach * width + 0.5).astype(int), 0, size) for side in (-1, 1))

        def weight(rows: Any, inputs: Any) -> Any:
            raw = shape(np.abs((inputs + 0.5 - centres[rows]) / width))
            totals = np.bincount(rows, raw, count)[rows]
            return raw / np.where(totals == 0, 1, totals)

        return Taps.of_windows(size, starts, stops, weight)
    if mode == "linear" and count == size and not factor:
        return Taps(count, size, outputs, outputs, np.ones(count))
    places = outputs * step if corners else (outputs + 0.5) * step - 0.5
    places = np.maximum(places, 0) if mode == "linear" else places
    inputs = np.floor(places)[:, None] + np.arange(1 - reach, reach + 1)
    weights = shape(np.abs(inputs - places[:, None]))
    return Taps(
        count, size, np.repeat(outputs, 2 * reach), np.clip(inputs, 0, size - 1).ravel().astype(int), weights.ravel()
    )


def maps(
    name: str, shape: Sizes, sizes: Sizes, settings: tuple[Any, ...], is_copied: Callable[[int], bool] | None = None
) -> list[Taps]:
    """`is_copied` says whether a dimension that keeps its size ignores its factor. On the CPU, linear ones do."""
    mode, dims = OPS[name]
    fits = len(shape) == dims + 2 and len(sizes) == dims and min(*shape[1:], *sizes) > 0
    check(fits, f"{name} cannot resize {list(shape)} to {list(sizes)}")
    corners, *factors = (False, *settings) if mode.startswith("nearest") else settings
    factors = [each if each and each > 0 else None for each in (*factors, *[None] * dims)]
    for dim in range(dims):
        is_open = shape[2 + dim] == sizes[dim] and factors[dim] is not None
        if is_open and (corners or factors[dim] == 1 or (is_copied(dim) if is_copied else mode == "linear")):
            factors[dim] = None
    return [
        _taps(mode, size, count, corners, factor)
        for size, count, factor in zip(shape[2:], sizes, factors, strict=False)
    ]
