"""The negative log-likelihood and its gradient, from gathers and elementwise formulas."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import Tensor

from samebits.kernels import table
from samebits.kernels.cpu.pick import MEAN, NONE
from samebits.kernels.cuda.elementwise import elementwise
from samebits.kernels.cuda.reduce import sum_in_order
from samebits.kernels.lang.values import Value, where
from samebits.kernels.passes import itself


def _targets(x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> tuple[list[int], Tensor, Tensor, Any]:
    """The input's shape as (rows, classes, inner), and for each target its class, whether it counts, and its weight."""
    rows, classes, *inner = x.shape if x.dim() > 1 else (1, *x.shape)
    target = target.long().reshape(rows, 1, math.prod(inner))
    counts = target != ignored
    if (counts & ((target < 0) | (target >= classes))).any():
        raise IndexError("index out of range")
    target = target.where(counts, 0)
    return [rows, classes, math.prod(inner)], target, counts, 1 if weight is None else weight[target]


def _in_double(formula: Any, *operands: Any, into: Tensor) -> Tensor:
    return elementwise(formula, *operands, dtype=torch.float64, into=into)


def _term(counts: Value, x: Value, weight: Value) -> Value:
    return where(counts != 0, -x * weight, 0)


def forward(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> tuple[Tensor, Tensor]:
    shape, classes, counts, weights = _targets(x, target, weight, ignored)
    picked = x.reshape(shape).gather(1, classes)
    if reduction == NONE and x.dim() > 1:
        losses = _in_double(_term, counts, picked, weights, into=x.new_empty(classes.shape))
        return losses.resize_(target.shape), x.new_zeros(())
    terms = x.new_empty((*classes.shape, 2), dtype=torch.float64)
    _in_double(_term, counts, picked, weights, into=terms[..., 0])
    _in_double(_term, counts, -1, weights, into=terms[..., 1])
    loss, total = sum_in_order(terms.view(-1, 2))
    loss = _in_double(operator.truediv, loss, total if reduction == MEAN else 1, into=x.new_empty(()))
    return loss, _in_double(itself, total, into=x.new_empty(()))


def _slope(counts: Value, grad: Value, total: Value, weight: Value) -> Value:
    return _term(counts, grad / total, weight)


def backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total_weight: Tensor
) -> Tensor:
    shape, classes, counts, weights = _targets(x, target, weight, ignored)
    grad, total = grad.reshape(classes.shape if reduction == NONE else ()), total_weight.reshape(())
    slopes = _in_double(
        _slope, counts, grad, total if reduction == MEAN else 1, weights, into=x.new_empty(classes.shape)
    )
    out = x.new_zeros(x.shape)
    table.stock("aten::scatter_.src", x)(out.view(shape), 1, classes, slopes)
    return out
