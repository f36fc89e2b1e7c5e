"""Evenly spaced numbers. Each is computed from its position, in float64."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from samebits.kernels.backend import elementwise
from samebits.kernels.broadcasting import POSITION, Formula
from samebits.kernels.lang.values import F64, Value, fma, where
from samebits.kernels.maths.exponential import power
from samebits.kernels.operands import FLOATS, require_float
from samebits.kernels.ops.arguments import check, is_integral
from samebits.kernels.table import op


def _spaced(formula: Formula, count: int, dtype: torch.dtype, *numbers: Any) -> Tensor:
    check(count >= 0, "number of steps must be non-negative")
    if not is_integral(dtype):
        require_float(dtype)
    out = torch.empty(count, dtype=dtype if dtype in FLOATS else torch.float64, device="cpu")
    return elementwise(formula, POSITION, *numbers, dtype=torch.float64, into=out).to(dtype)


def _stepped(position: Value, start: Value, step: Value) -> Value:
    return fma(position.to(F64), step, start)


def _is_range(start: float, end: float, step: float) -> bool:
    return math.isfinite(end - start) and step != 0 and (end >= start if step > 0 else end <= start)


@op("arange", needs_dtype=True)
def arange(start: float, end: float, step: float = 1, *, dtype: torch.dtype) -> Any:
    if is_integral(dtype) or not _is_range(start, end, step):
        return NotImplemented
    return _spaced(_stepped, math.ceil((end - start) / step), dtype, start, step)


def _between(position: Value, start: Value, end: Value, last: Value) -> Value:
    """From the nearer end, so that both ends are exact."""
    i, step = position.to(F64), where(last == 0, 0, (end - start) / last)
    return where(2 * i <= last, fma(i, step, start), fma(i - last, step, end))


@op("linspace", needs_dtype=True)
def linspace(start: float, end: float, count: int, *, dtype: torch.dtype) -> Tensor:
    ends = (int(start), int(end)) if is_integral(dtype) else (start, end)
    return _spaced(_between, count, dtype, *ends, count - 1)


def _powers(position: Value, start: Value, end: Value, last: Value, base: Value) -> Value:
    return power(base, _between(position, start, end, last))


@op("logspace", needs_dtype=True)
def logspace(start: float, end: float, count: int, base: float = 10.0, *, dtype: torch.dtype) -> Tensor:
    return _spaced(_powers, count, dtype, start, end, count - 1, base)
