"""Accumulating rows at indices, without atomics.

Each destination takes its terms in the order of the index, starting from its own value, in float32 or float64. Every
thread reads the whole index and takes the destinations in its own range.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from samebits.kernels.cpu.launch import BAD_INDEX, Job, ceil_div, kernel, threads
from samebits.kernels.cpu.target import width_of
from samebits.kernels.lang.control import loop, spans, when
from samebits.kernels.lang.memory import canonical
from samebits.kernels.monoids import Monoid


@kernel
def _kernel(job: Job, dtype: torch.dtype, source_dtype: torch.dtype, monoid: Monoid, width: int) -> None:
    out, source, index = job.pointers(dtype, source_dtype, torch.int64)
    size, count, inner, parts, share = job.integers(5)
    for task in job.tasks():
        outer, first = task // parts, task % parts * share
        for i in loop(0, count):
            place = index[i]
            with when((place < 0) | (place >= size), likely=False):
                job.report(BAD_INDEX)
                job.leave()
            with when((place >= first) & (place < first + share)):
                target, row = out + (outer * size + place) * inner, source + (outer * count + i) * inner
                for span in spans(inner, width):
                    target[span] = canonical(monoid.combine(target[span], row[span].to(target.element)))


def accumulate(out: Tensor, dim: int, index: Tensor, source: Tensor, monoid: Monoid) -> None:
    """In place. `out` is contiguous, and `source` has its shape but for `dim`, where it has the index's length."""
    size, outer, inner = out.shape[dim], math.prod(out.shape[:dim]), math.prod(out.shape[dim + 1 :])
    parts = 1 if inner < 8 else threads() // math.gcd(outer, threads())  # Scanning would cost more than it saves.
    code = _kernel(out.dtype, source.dtype, monoid, 1 if inner < 8 else width_of(out.dtype))
    inputs = source.contiguous(), index.long().contiguous()
    code(outer * parts, source.numel(), out, *inputs, size, index.numel(), inner, parts, ceil_div(size, parts))
