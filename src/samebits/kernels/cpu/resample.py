"""Sparse linear maps along one dimension, for pooling and interpolation.

An output starts at +0, and takes its taps in order by fused multiply-add, in float64.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from samebits.kernels.cpu.launch import Job, kernel
from samebits.kernels.cpu.target import width_of
from samebits.kernels.lang.control import Variable, loop, spans
from samebits.kernels.lang.memory import canonical, working_dtype
from samebits.kernels.lang.values import F64, constant, fma
from samebits.kernels.taps import Taps
from samebits.torch_internals import new_empty


@kernel
def _kernel(job: Job, source: torch.dtype, target: torch.dtype, width: int) -> None:
    x, out, bounds, inputs, weights = job.pointers(source, target, torch.int64, torch.int64, torch.float64)
    size, count, inner, share, parts = job.integers(5)
    for task in job.tasks():
        outer, first = task // parts, task % parts * share
        for output in loop(first, first + share):
            for span in spans(inner if width > 1 else 1, width):
                step, total = inner if width > 1 else 1, Variable(constant(0, F64, width))
                for tap in loop(bounds[output], bounds[output + 1]):
                    total.set(fma(weights[tap], (x + (outer * size + inputs[tap]) * step)[span].to(F64), total.get()))
                (out + (outer * count + output) * step)[span] = canonical(total.get())


def along(x: Tensor, dim: int, taps: Taps) -> Tensor:
    """Apply the map along `dim`. The result stays in the working precision."""
    assert x.shape[dim] == taps.size
    outer, inner = math.prod(x.shape[:dim]), math.prod(x.shape[dim + 1 :])
    out = new_empty(x, (*x.shape[:dim], taps.count, *x.shape[dim + 1 :]), dtype=working_dtype(x.dtype))
    share, parts = (taps.count, 1) if inner == 1 else (1, taps.count)
    code = _kernel(x.dtype, out.dtype, 1 if inner == 1 else width_of(torch.float32))
    code(
        outer * parts,
        x.numel() + out.numel(),
        x.contiguous(),
        out,
        *taps.tables,
        taps.size,
        taps.count,
        inner,
        share,
        parts,
    )
    return out
