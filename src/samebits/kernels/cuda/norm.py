"""Normalising the rows of a tensor of shape (segments, rows, length), from folds and elementwise formulas."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from samebits.kernels.cuda.elementwise import elementwise
from samebits.kernels.cuda.reduce import fold, sum_in_order
from samebits.kernels.lang.memory import working_dtype
from samebits.kernels.lang.values import Value, fma, sqrt
from samebits.kernels.maths.basic import square
from samebits.kernels.passes import Term, itself


def _total(x: Tensor, term: Term = itself) -> Tensor:
    """A column, with a float64 sum for each row."""
    sums = fold(x, term)
    return (sums[0] if len(sums) == 1 else sum_in_order(sums))[:, None]


def _rounded(formula: Any, total: Tensor, *numbers: float, dtype: torch.dtype) -> Tensor:
    return elementwise(formula, total, *numbers, dtype=torch.float64, into=total.new_empty(total.shape, dtype=dtype))


def _parameter(x: Tensor | None, by_row: bool, default: float) -> Any:
    return default if x is None else x.reshape(-1, 1) if by_row else x.reshape(-1)


def _rstd(total: Value, count: Value, eps: Value) -> Value:
    return 1 / sqrt(total / count + eps)


def _scaled(deviation: Value, rstd: Value, weight: Value, bias: Value) -> Value:
    return fma(deviation * rstd, weight, bias)


def forward(
    x: Tensor, shape: tuple[int, int, int], weight: Tensor | None, bias: Tensor | None, eps: float, by_row: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As `cpu.norm.forward`."""
    rows, count, working = x.contiguous().view(shape), shape[0] * shape[2], working_dtype(x.dtype)
    mean = _rounded(operator.truediv, _total(rows), count, dtype=working)
    deviations = elementwise(operator.sub, rows, mean, dtype=working)
    squares = _total(deviations, square)
    rstd = _rounded(_rstd, squares, count, eps, dtype=working)
    variance = _rounded(operator.truediv, squares, count, dtype=working)
    parameters, out = (_parameter(weight, by_row, 1), _parameter(bias, by_row, -0.0)), x.new_empty(x.shape)
    elementwise(_scaled, deviations, rstd, *parameters, dtype=working, into=out.view(shape))
    return out, mean.resize_(shape[1]), rstd.resize_(shape[1]), variance.resize_(shape[1])


def _normalised(x: Value, mean: Value, rstd: Value) -> Value:
    return (x - mean) * rstd


def _to_input(y: Value, slope: Value, plain: Value, aligned: Value, rstd: Value, weight: Value) -> Value:
    return fma(y, -aligned, slope - plain) * (rstd * weight)


def backward(
    grad: Tensor, x: Tensor, shape: tuple[int, int, int], weight: Tensor | None, mean: Tensor, rstd: Tensor,
    by_row: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """As `cpu.norm.backward`."""
    grad, count, working = grad.contiguous(), shape[0] * shape[2], working_dtype(x.dtype)
    rstd, slope, factor = rstd.reshape(-1, 1), grad.view(shape), _parameter(weight, by_row, 1)
    y = elementwise(_normalised, x.contiguous().view(shape), mean.reshape(-1, 1), rstd, dtype=working)
    if weight is not None and not by_row:
        slope, factor = elementwise(operator.mul, slope, factor, dtype=working), 1
    sums, out = (_total(slope), _total(elementwise(operator.mul, slope, y, dtype=working))), x.new_empty(x.shape)
    means = (_rounded(operator.truediv, each, count, dtype=working) for each in sums)
    elementwise(_to_input, y, slope, *means, rstd, factor, dtype=working, into=out.view(shape))
    if not by_row:
        return out, elementwise(operator.mul, grad.view(shape), y, dtype=working).resize_(x.shape), grad
    to_bias, to_weight = (_rounded(itself, each, dtype=working).resize_(shape[1]) for each in sums)
    return out, to_weight, to_bias
