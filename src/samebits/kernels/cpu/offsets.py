"""Tables that list where the elements of a strided block lie."""

from __future__ import annotations

import functools
import math

import numpy as np
import numpy.typing as npt

_LARGEST_KEPT = 1 << 16


class Offsets:
    """The offsets in row-major order. A kernel takes this where it takes a tensor."""

    def __init__(self, array: npt.NDArray[np.int64]) -> None:
        self._array, self._address = array, int(array.ctypes.data)

    def data_ptr(self) -> int:
        return self._address


def offsets(sizes: tuple[int, ...], strides: tuple[int, ...], start: int = 0) -> Offsets:
    return (_remembered if math.prod(sizes) <= _LARGEST_KEPT else _listed)(sizes, strides, start)


def _listed(sizes: tuple[int, ...], strides: tuple[int, ...], start: int) -> Offsets:
    table = np.full(1, start, np.int64)
    for size, stride in zip(sizes, strides, strict=True):
        table = (table[:, None] + np.arange(size, dtype=np.int64) * stride).ravel()
    return Offsets(table)


_remembered = functools.lru_cache(maxsize=256)(_listed)
