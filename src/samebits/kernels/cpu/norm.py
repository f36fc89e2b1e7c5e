"""Normalising the rows of a tensor of shape (segments, rows, length), over its first and last dimension.

Each sum folds the segments one by one (see `sums.fold`) and adds their results in order, in float64. The mean is
rounded to float32, and the variance is taken around that. y = fma((x - mean) * rstd, weight, bias), where weight and
bias belong to the row (batch norm) or to the position (layer norm).
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from samebits.kernels.cpu.launch import Job, kernel
from samebits.kernels.cpu.sums import fold
from samebits.kernels.cpu.target import width_of
from samebits.kernels.lang.control import Span, Variable, loop, spans
from samebits.kernels.lang.memory import canonical, working_dtype
from samebits.kernels.lang.values import F64, Value, constant, fma, sqrt
from samebits.torch_internals import empty_like, new_empty

_WORK_PER_ELEMENT = 4


class _Layout:
    def __init__(self, job: Job) -> None:
        self.segments, self.rows, self.length = job.integers(3)
        self.count = (self.segments * self.length).to(F64)

    def start(self, segment: Value, row: Value) -> Value:
        return (segment * self.rows + row) * self.length

    def total(self, row: Value, term: Callable[[Value, Span], Value]) -> Value:
        total = Variable(constant(0, F64))
        for segment in loop(0, self.segments):
            start = self.start(segment, row)
            total.add(fold(self.length, lambda span: term(start, span)))
        return total.get()


@kernel
def _forward(job: Job, dtype: torch.dtype, by_row: bool, weighted: bool, biased: bool) -> None:
    working = working_dtype(dtype)
    x, weight, bias, out, means, rstds, variances = job.pointers(dtype, working, working, dtype, *[working] * 3)
    layout, eps = _Layout(job), job.real()
    for row in job.tasks():
        mean = (layout.total(row, lambda start, span: (x + start)[span]) / layout.count).to(x.element)

        def square(start: Value, span: Span) -> Value:
            deviation = ((x + start)[span] - mean).to(F64)
            return deviation * deviation

        variance = layout.total(row, square) / layout.count
        rstd = (1 / sqrt(variance + eps)).to(x.element)
        means[row], rstds[row], variances[row] = canonical(mean), canonical(rstd), canonical(variance)
        for segment in loop(0, layout.segments):
            start = layout.start(segment, row)
            for span in spans(layout.length, width_of(dtype)):
                own, y = row if by_row else span, ((x + start)[span] - mean) * rstd
                (out + start)[span] = canonical(fma(y, weight[own] if weighted else 1, bias[own] if biased else -0.0))


@kernel
def _backward(job: Job, dtype: torch.dtype, by_row: bool, weighted: bool) -> None:
    working = working_dtype(dtype)
    grad, x, weight, means, rstds, out, to_weight, to_bias = job.pointers(
        dtype, dtype, *[working] * 3, dtype, working, working
    )
    layout = _Layout(job)
    for row in job.tasks():
        mean, rstd = means[row], rstds[row]

        def normalised(start: Value, span: Span) -> Value:
            return ((x + start)[span] - mean) * rstd

        def slope(start: Value, span: Span) -> Value:
            return (grad + start)[span] * weight[span] if weighted and not by_row else (grad + start)[span]

        plain = layout.total(row, slope)
        aligned = layout.total(row, lambda start, span: slope(start, span) * normalised(start, span))
        if by_row:
            to_weight[row], to_bias[row] = canonical(aligned), canonical(plain)
        plain, aligned = ((each / layout.count).to(x.element) for each in (plain, aligned))
        factor = rstd * weight[row] if weighted and by_row else rstd
        for segment in loop(0, layout.segments):
            start = layout.start(segment, row)
            for span in spans(layout.length, width_of(dtype)):
                y = normalised(start, span)
                (out + start)[span] = canonical(fma(y, -aligned, slope(start, span) - plain) * factor)
                if not by_row:
                    (to_weight + start)[span] = (grad + start)[span] * y


def _parameter(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if x is None else x.to(working_dtype(dtype)).contiguous()


def forward(
    x: Tensor, shape: tuple[int, int, int], weight: Tensor | None, bias: Tensor | None, eps: float, by_row: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The contiguous result, and each row's mean, rstd and variance."""
    out = new_empty(x, x.shape)
    mean, rstd, variance = (new_empty(x, shape[1], dtype=working_dtype(x.dtype)) for _ in range(3))
    code = _forward(x.dtype, by_row, weight is not None, bias is not None)
    inputs = x.contiguous(), _parameter(weight, x.dtype), _parameter(bias, x.dtype)
    code(shape[1], x.numel() * _WORK_PER_ELEMENT, *inputs, out, mean, rstd, variance, *shape, eps)
    return out, mean, rstd, variance


def backward(
    grad: Tensor,
    x: Tensor,
    shape: tuple[int, int, int],
    weight: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    by_row: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, weight and bias. For parameters by position, the last two are still to be summed."""
    out, grad, working = new_empty(x, x.shape), grad.contiguous(), working_dtype(x.dtype)
    to_weight = new_empty(x, shape[1] if by_row else x.shape, dtype=working)
    to_bias = empty_like(to_weight) if by_row else grad
    inputs = grad, x.contiguous(), *(_parameter(each, x.dtype) for each in (weight, mean, rstd))
    code = _backward(x.dtype, by_row, weight is not None)
    code(shape[1], x.numel() * _WORK_PER_ELEMENT, *inputs, out, to_weight, to_bias, *shape)
    return out, to_weight, to_bias
