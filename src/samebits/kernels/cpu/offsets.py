"""Tables that list where the elements of a strided block lie."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import numpy.typing as npt

_LARGEST_KEPT = 1 << 16


class Table:
    """A contiguous array, which a kernel takes where it takes a tensor."""

    def __init__(self, array: npt.NDArray[Any]) -> None:
        self._array, self._address = array, int(array.ctypes.data)

    def data_ptr(self) -> int:
        return self._address


def offsets(sizes: tuple[int, ...], strides: tuple[int, ...], start: int = 0) -> Table:
    """In row-major order."""
    return (_remembered if math.prod(sizes) <= _LARGEST_KEPT else _listed)(sizes, strides, start)


def _listed(sizes: tuple[int, ...], strides: tuple[int, ...], start: int) -> Table:
    table = np.full(1, start, np.int64)
    for size, stride in zip(sizes, strides, strict=True):
        table = (table[:, None] + np.arange(size, dtype=np.int64) * stride).ravel()
    return Table(table)


_remembered = functools.lru_cache(maxsize=256)(_listed)
