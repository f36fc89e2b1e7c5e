"""Sparse linear maps along one dimension, for pooling and interpolation.

An output starts at +0, and takes its taps in order by fused multiply-add, in float64.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits.kernels.cpu.launch import Job, kernel
from samebits.kernels.cpu.offsets import Table
from samebits.kernels.cpu.target import lanes
from samebits.kernels.lang.control import Variable, loop, spans
from samebits.kernels.lang.memory import canonical, working_dtype
from samebits.kernels.lang.values import F64, constant, fma


class Taps:
    """Output `outputs[t]` takes input `inputs[t]` with `weights[t]`. The inputs must lie below `size`."""

    def __init__(self, count: int, size: int, outputs: Any, inputs: Any, weights: Any) -> None:
        self.count, self.size, self._given = count, size, (outputs, inputs, weights)
        order = np.argsort(outputs, kind="stable")
        bounds = np.searchsorted(outputs[order], np.arange(count + 1))
        self.tables = (
            Table(bounds.astype(np.int64)),
            Table(inputs[order].astype(np.int64)),
            Table(weights[order].astype(float)),
        )

    @classmethod
    def of_windows(cls, size: int, starts: Any, stops: Any, weight: Any = None) -> Taps:
        """Each output takes a range of inputs. `weight(outputs, inputs)` defaults to 1."""
        lengths = np.maximum(stops - starts, 0)
        outputs = np.repeat(np.arange(len(starts)), lengths)
        inputs = np.arange(len(outputs)) + (starts - (np.cumsum(lengths) - lengths))[outputs]
        return cls(len(starts), size, outputs, inputs, weight(outputs, inputs) if weight else np.ones(len(inputs)))

    @functools.cached_property
    def transposed(self) -> Taps:
        outputs, inputs, weights = self._given
        return Taps(self.size, self.count, inputs, outputs, weights)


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


def _along(x: Tensor, dim: int, taps: Taps) -> Tensor:
    assert x.shape[dim] == taps.size
    outer, inner = math.prod(x.shape[:dim]), math.prod(x.shape[dim + 1 :])
    out = x.new_empty((*x.shape[:dim], taps.count, *x.shape[dim + 1 :]), dtype=working_dtype(x.dtype))
    share, parts = (taps.count, 1) if inner == 1 else (1, taps.count)
    code = _kernel(x.dtype, out.dtype, 1 if inner == 1 else lanes(torch.float32))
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


def forward(x: Tensor, maps: Sequence[Taps]) -> Tensor:
    """One map for each of the last dimensions, applied last first. Each result is rounded to the working precision."""
    for dim, taps in reversed(list(enumerate(maps, x.dim() - len(maps)))):
        x = _along(x, dim, taps)
    return x


def backward(grad: Tensor, maps: Sequence[Taps]) -> Tensor:
    for dim, taps in enumerate(maps, grad.dim() - len(maps)):
        grad = _along(grad, dim, taps.transposed)
    return grad
