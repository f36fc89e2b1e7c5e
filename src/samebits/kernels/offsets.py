"""Tables that list where the elements of a strided block lie."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

_LARGEST_KEPT = 1 << 16


class Table:
    """A contiguous array, which a kernel takes where it takes a tensor."""

    def __init__(self, array: npt.NDArray[Any]) -> None:
        self._array, self._address = array, int(array.ctypes.data)
        self._copies: dict[torch.device, torch.Tensor] = {}

    def on(self, device: torch.device) -> torch.Tensor:
        if device not in self._copies:
            self._copies[device] = torch.from_numpy(self._array).to(device)
        return self._copies[device]

    def data_ptr(self) -> int:
        return self._address


class TableProduct(NamedTuple):
    """A batch of matrix products, in which b[p, j] lies at the sum of entry p of one table and entry j of another.

    The batch has an outer and an inner dimension. A bias has one value for each inner batch and row.
    """

    shape: Sequence[int]
    #: m, n and k.
    sizes: tuple[int, int, int]
    a_stride: int
    batches: tuple[int, int]
    #: Those of a, and then those of b.
    batch_strides: tuple[int, int, int, int]
    #: Whether b mostly lies in the order of "p" or of "j".
    b_runs: str
    chain: int


def offsets(sizes: tuple[int, ...], strides: tuple[int, ...], start: int = 0) -> Table:
    """In row-major order."""
    return (_remembered if math.prod(sizes) <= _LARGEST_KEPT else _listed)(sizes, strides, start)


def _listed(sizes: tuple[int, ...], strides: tuple[int, ...], start: int) -> Table:
    table = np.full(1, start, np.int64)
    for size, stride in zip(sizes, strides, strict=True):
        table = (table[:, None] + np.arange(size, dtype=np.int64) * stride).ravel()
    return Table(table)


_remembered = functools.lru_cache(maxsize=256)(_listed)
