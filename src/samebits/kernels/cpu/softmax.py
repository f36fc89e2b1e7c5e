"""Softmax and log-softmax along the last dimension.

With e = exp(x - max(x)), the denominator is the fixed-point sum of e (see `sums`), so it does not matter where masked
positions stand. softmax = e / denominator, and log-softmax = (x - max(x)) - log(denominator). The backward pass scales
its terms by a power of two, and adds them in the same way.
"""

from __future__ import annotations

import torch
from torch import Tensor

from samebits.kernels.cpu.launch import Job, kernel
from samebits.kernels.cpu.sums import FixedPointSum, largest, padded
from samebits.kernels.cpu.target import width_of
from samebits.kernels.lang.control import Span, spans
from samebits.kernels.lang.memory import Pointer, canonical, working_dtype
from samebits.kernels.lang.values import Value
from samebits.kernels.maths.softmax import BACKWARD, LOG_BACKWARD, LOG_SOFTMAX, SOFTMAX, Recipe
from samebits.torch_internals import empty_like

_WORK_PER_ELEMENT = 8


def row_total(recipe: Recipe, x: Pointer, y: Pointer, terms: Pointer | None, length: Value) -> tuple[Value, Value]:
    """The reference, and the float64 sum of the terms. Those are written in whole vectors."""
    width = width_of(x.dtype)
    by = recipe.reference(largest(length, lambda span: recipe.size(x[span], y[span]), x.element, width))
    total = FixedPointSum(x.element, width)
    for span in spans(length, width):
        term = padded(recipe.term(x[span], y[span], by), span, 0)
        total.add(term)
        if terms is not None:
            terms[Span(span.start, width)] = term
    return by, total.total()


@kernel
def _kernel(job: Job, recipe: Recipe, dtype: torch.dtype) -> None:
    xs, ys, outs = job.pointers(dtype, dtype, dtype)
    [length] = job.integers(1)
    width = width_of(dtype)
    kept = job.scratch(working_dtype(dtype), length + width) if recipe is SOFTMAX else None  # Only it needs them again.
    for row in job.tasks():
        x, y, out = (each + row * length for each in (xs, ys, outs))
        by, total = row_total(recipe, x, y, kept, length)
        summary = recipe.summary(total, by)
        for span in spans(length, width):
            term = None if kept is None else kept[Span(span.start, width)]
            out[span] = canonical(recipe.result(x[span], y[span], term, by, summary))


def _rows(recipe: Recipe, x: Tensor, y: Tensor) -> Tensor:
    out, length, count = empty_like(x), x.shape[-1], x.numel()
    _kernel(recipe, x.dtype)(count // length, count * _WORK_PER_ELEMENT, x, y, out, length)
    return out


def forward(x: Tensor, logarithm: bool) -> Tensor:
    """`x` is contiguous and not empty, here and in `backward`."""
    return _rows(LOG_SOFTMAX if logarithm else SOFTMAX, x, x)


def backward(grad: Tensor, y: Tensor, logarithm: bool) -> Tensor:
    """The gradient of the input, from that of the result `y`."""
    return _rows(LOG_BACKWARD if logarithm else BACKWARD, grad, y)
