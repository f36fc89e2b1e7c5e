"""The terms of the negative log-likelihood, and its gradient, for input of shape (rows, classes, inner)."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from samebits.kernels.cpu.launch import BAD_INDEX, Job, kernel
from samebits.kernels.lang.control import branches, when
from samebits.kernels.lang.memory import canonical, working_dtype


@kernel
def _kernel(job: Job, dtype: torch.dtype, weighted: bool, backward: bool) -> None:
    working = working_dtype(dtype)
    x, targets, weights, terms = job.pointers(dtype, torch.int64, dtype, working)
    count, classes, inner, ignored, step = job.integers(5)
    for i in job.tasks():
        target = targets[i]
        for counts in branches(target != ignored):
            if counts:
                with when((target < 0) | (target >= classes), likely=False):
                    job.report(BAD_INDEX)
                    job.leave()
                place, weight = (
                    (i // inner * classes + target) * inner + i % inner,
                    weights[target] if weighted else 1.0,
                )
                if backward:
                    x[place] = canonical(-terms[i * step] * weight)
                else:
                    terms[i], terms[count + i] = canonical(-x[place] * weight), weight
            elif not backward:
                terms[i] = terms[count + i] = 0


def _run(x: Tensor, target: Tensor, weight: Tensor | None, terms: Tensor, ignored: int, backward: bool) -> None:
    count, inputs = target.numel(), (target.long().contiguous(), None if weight is None else weight.contiguous())
    sizes = (x.shape[1], math.prod(x.shape[2:])) if x.dim() > 1 else (len(x), 1)
    code = _kernel(x.dtype, weight is not None, backward)
    code(count, 4 * count, x, *inputs, terms, count, *sizes, ignored, terms.numel() > 1)


def forward(x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> Tensor:
    """Two rows: each target's loss, and its weight."""
    terms = x.new_empty((2, target.numel()), dtype=working_dtype(x.dtype))
    _run(x.contiguous(), target, weight, terms, ignored, False)
    return terms


def backward(slopes: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> Tensor:
    """`slopes` holds one number for all targets, or one for each."""
    out = x.new_zeros(x.shape)
    _run(out, target, weight, slopes.to(working_dtype(x.dtype)).contiguous(), ignored, True)
    return out
