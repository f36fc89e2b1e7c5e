"""The negative log-likelihood and its gradient, for input of shape (rows, classes, inner).

A sum over the targets is taken from first to last, in float64.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from samebits.kernels.cpu.launch import BAD_INDEX, Job, kernel
from samebits.kernels.lang.control import Variable, loop, when
from samebits.kernels.lang.memory import canonical
from samebits.kernels.lang.values import F64, Value, constant, where
from samebits.torch_internals import empty_like, new_empty

NONE, MEAN = 0, 1


def _counted(job: Job, dtype: torch.dtype, weighted: bool) -> Iterator[tuple[Value, Value, Value]]:
    """For each target that is not ignored: its number, the place of its class in the input, and its weight."""
    targets, weights = job.pointers(torch.int64, dtype)
    count, classes, inner, ignored = job.integers(4)
    for i in loop(0, count):
        target = targets[i]
        with when(target != ignored):
            with when((target < 0) | (target >= classes), likely=False):
                job.report(BAD_INDEX)
                job.leave()
            weight = weights[target].to(F64) if weighted else constant(1, F64)
            yield i, (i // inner * classes + target) * inner + i % inner, weight


@kernel
def _forward(job: Job, dtype: torch.dtype, weighted: bool, reduced: bool) -> None:
    x, out, total_weight = job.pointers(dtype, dtype, dtype)
    [reduction] = job.integers(1)
    loss, weights = Variable(constant(0, F64)), Variable(constant(0, F64))
    for i, place, weight in _counted(job, dtype, weighted):
        term = -x[place].to(F64) * weight
        if reduced:
            loss.add(term)
            weights.add(weight)
        else:
            out[i] = canonical(term)
    if reduced:
        out[0] = canonical(loss.get() / where(reduction == MEAN, weights.get(), 1))
    total_weight[0] = canonical(weights.get())


@kernel
def _backward(job: Job, dtype: torch.dtype, weighted: bool) -> None:
    grad, out, total_weight = job.pointers(dtype, dtype, dtype)
    [reduction] = job.integers(1)
    for i, place, weight in _counted(job, dtype, weighted):
        slope = grad[where(reduction == NONE, i, 0)].to(F64) / where(reduction == MEAN, total_weight[0].to(F64), 1)
        out[place] = canonical(-slope * weight)


def _targets(x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> tuple[Tensor | int | None, ...]:
    _, classes, *inner = x.shape if x.dim() > 1 else (1, *x.shape)
    weight = None if weight is None else weight.contiguous()
    return target.long().contiguous(), weight, target.numel(), classes, math.prod(inner), ignored


def forward(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> tuple[Tensor, Tensor]:
    """The loss and the total weight."""
    reduced, total_weight = reduction != NONE or x.dim() == 1, new_empty(x, ())
    out = empty_like(total_weight) if reduced else x.new_zeros(target.shape)
    code = _forward(x.dtype, weight is not None, reduced)
    code(1, 0, x.contiguous(), out, total_weight, reduction, *_targets(x, target, weight, ignored))
    return out, total_weight


def backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total_weight: Tensor
) -> Tensor:
    out, code = torch.zeros_like(x, memory_format=torch.contiguous_format), _backward(x.dtype, weight is not None)
    code(1, 0, grad.contiguous(), out, total_weight, reduction, *_targets(x, target, weight, ignored))
    return out
