"""Tables that list where the elements of a strided block lie."""

from __future__ import annotations

import functools

import numpy as np
import numpy.typing as npt


class Offsets:
    """The offsets in row-major order. A kernel takes this where it takes a tensor."""

    def __init__(self, array: npt.NDArray[np.int64]) -> None:
        self._array, self._address = array, int(array.ctypes.data)

    def data_ptr(self) -> int:
        return self._address


@functools.lru_cache(maxsize=256)
def offsets(sizes: tuple[int, ...], strides: tuple[int, ...], start: int = 0) -> Offsets:
    table = np.full(1, start, np.int64)
    for size, stride in zip(sizes, strides, strict=True):
        table = (table[:, None] + np.arange(size, dtype=np.int64) * stride).ravel()
    return Offsets(table)
