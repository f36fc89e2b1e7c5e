"""Sparse linear maps along one dimension."""

from __future__ import annotations

from torch import Tensor

from samebits.kernels.cuda.runs import take_runs
from samebits.kernels.lang.memory import working_dtype
from samebits.kernels.lang.values import fma
from samebits.kernels.taps import Taps


def along(x: Tensor, dim: int, taps: Taps) -> Tensor:
    assert x.shape[dim] == taps.size
    out = x.new_empty((*x.shape[:dim], taps.count, *x.shape[dim + 1 :]), dtype=working_dtype(x.dtype))
    bounds, inputs, weights = (table.on(x.device) for table in taps.tables)
    take_runs(x, out, dim, bounds, inputs, weights, fma)
    return out
