"""Softmax and log-softmax along the last dimension.

With e = exp(x - max(x)), the denominator is the fixed-point sum of e (see `sums`), so it does not matter where masked
positions stand. softmax = e / denominator, and log-softmax = (x - max(x)) - log(denominator). The backward pass scales
its terms by a power of two, and adds them in the same way.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from samebits.kernels.cpu.launch import Job, kernel
from samebits.kernels.cpu.sums import FixedPointSum, largest, padded
from samebits.kernels.cpu.target import width_of
from samebits.kernels.lang.control import Span, spans
from samebits.kernels.lang.memory import Pointer, canonical, working_dtype
from samebits.kernels.lang.values import F64, Type, Value, fma, where
from samebits.kernels.maths.exponential import exp, log
from samebits.kernels.maths.fixed_point import scale_for

_WORK_PER_ELEMENT = 8


def exponentiate(x: Pointer, e: Pointer | None, length: Value) -> tuple[Value, Value]:
    """Returns the maximum and the float64 denominator, which is 0 if all is masked. `e` is written in whole vectors."""
    width = width_of(x.dtype)
    top = largest(length, x.__getitem__, x.element, width)
    top = where(top == -math.inf, 0, top)
    denominator = FixedPointSum(x.element, width)
    for span in spans(length, width):
        value = padded(exp(x[span] - top), span, 0)
        denominator.add(value)
        if e is not None:
            e[Span(span.start, width)] = value
    return top, denominator.total()


def _unordered_sum(length: Value, term: Callable[[Span], Value], element: Type, width: int) -> Value:
    scale = scale_for(largest(length, lambda span: abs(term(span)), element, width))
    total = FixedPointSum(element, width)
    for span in spans(length, width):
        total.add(term(span) * scale)
    return (total.total() / scale.to(F64)).to(element)


@kernel
def _forward(job: Job, dtype: torch.dtype, logarithm: bool) -> None:
    xs, outs = job.pointers(dtype, dtype)
    [length] = job.integers(1)
    width = width_of(dtype)
    e = None if logarithm else job.scratch(working_dtype(dtype), length + width)
    for row in job.tasks():
        x, out = xs + row * length, outs + row * length
        top, denominator = exponentiate(x, e, length)
        by = (log(denominator) if logarithm else denominator).to(x.element)
        for span in spans(length, width):
            out[span] = canonical((x[span] - top) - by if e is None else e[Span(span.start, width)] / by)


@kernel
def _backward(job: Job, grad_dtype: torch.dtype, dtype: torch.dtype, logarithm: bool) -> None:
    grads, ys, outs = job.pointers(grad_dtype, dtype, grad_dtype)
    [length] = job.integers(1)
    width = width_of(dtype)
    for row in job.tasks():
        grad, y, out = (each + row * length for each in (grads, ys, outs))

        def term(span: Span) -> Value:
            return grad[span] if logarithm else grad[span] * y[span]

        total = _unordered_sum(length, term, y.element, width)
        for span in spans(length, width):
            value = fma(-exp(y[span]), total, grad[span]) if logarithm else y[span] * (grad[span] - total)
            out[span] = canonical(value)


def forward(x: Tensor, logarithm: bool) -> Tensor:
    """`x` is contiguous and not empty, here and in `backward`."""
    out, length = torch.empty_like(x), x.shape[-1]
    _forward(x.dtype, logarithm)(x.numel() // length, x.numel() * _WORK_PER_ELEMENT, x, out, length)
    return out


def backward(grad: Tensor, y: Tensor, logarithm: bool) -> Tensor:
    """The gradient of the input, from that of the result `y`."""
    out, length = torch.empty_like(grad), y.shape[-1]
    _backward(grad.dtype, y.dtype, logarithm)(y.numel() // length, y.numel() * _WORK_PER_ELEMENT, grad, y, out, length)
    return out
