"""Reductions, window sums and scans along dimensions of a tensor.

A reduction takes the dimensions one at a time, the last first, and keeps float64 in between. Along one dimension it
folds each block of 4,096 terms (see `sums.fold`), and then reduces the blocks' results in the same way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from samebits.kernels.cpu.elementwise import require_float
from samebits.kernels.cpu.launch import Job, ceil_div, kernel
from samebits.kernels.cpu.sums import ADD, Monoid, fold
from samebits.kernels.cpu.target import lanes
from samebits.kernels.lang.control import Span, Variable, branches, loop, spans
from samebits.kernels.lang.memory import canonical, stack_array
from samebits.kernels.lang.values import F64, Value, at_most, constant
from samebits.kernels.numerics import SUM_ACCUMULATORS, SUM_BLOCK

Term = Callable[[Value], Value]
_COLUMNS = 256


def itself(x: Value) -> Value:
    return x


@kernel
def _rows(job: Job, source: torch.dtype, target: torch.dtype, monoid: Monoid, term: Term) -> None:
    x, out = job.pointers(source, target)
    length, blocks = job.integers(2)
    for task in job.tasks():
        start = task % blocks * SUM_BLOCK
        row = x + (task // blocks * length + start)
        total = fold(at_most(length - start, SUM_BLOCK), lambda span, row=row: term(row[span].to(F64)), monoid)
        out[task] = canonical(total)


@kernel
def _columns(job: Job, source: torch.dtype, target: torch.dtype, monoid: Monoid, term: Term) -> None:
    """The same order as `_rows`, with the vectors across outputs and one accumulator after another."""
    x, out = job.pointers(source, target)
    length, blocks, inner, strips = job.integers(4)
    width = lanes(torch.float32)
    totals, accumulator = (stack_array(torch.float64, _COLUMNS) for _ in range(2))
    for task in job.tasks():
        column, place = task % strips * _COLUMNS, task // strips
        start, count = place % blocks * SUM_BLOCK, at_most(inner - column, _COLUMNS)
        depth = at_most(length - start, SUM_BLOCK)
        block = x + ((place // blocks * length + start) * inner + column)
        for j in loop(0, count, width):
            totals[Span(j, width)] = accumulator[Span(j, width)] = monoid.identity
        for first in loop(0, at_most(depth, SUM_ACCUMULATORS)):
            for row in loop(first, depth, SUM_ACCUMULATORS):
                for span in spans(count, width):
                    whole = Span(span.start, width)
                    accumulator[whole] = monoid.combine(accumulator[whole], term((block + row * inner)[span].to(F64)))
            for j in loop(0, count, width):
                whole = Span(j, width)
                totals[whole], accumulator[whole] = monoid.combine(totals[whole], accumulator[whole]), monoid.identity
        for span in spans(count, width):
            (out + (place * inner + column))[span] = canonical(totals[Span(span.start, width)])


def reduce(x: Tensor, dims: Sequence[int], dtype: torch.dtype, monoid: Monoid = ADD, term: Term = itself) -> Tensor:
    """Combine `term(x)` over `dims`, which are distinct and not negative. They stay, with size 1."""
    require_float(dtype)
    order = None
    if not x.is_contiguous():
        order = sorted(range(x.dim()), key=lambda axis: -x.stride(axis))
        x = x.permute(order).contiguous()
    axes = sorted(dims, reverse=True) if order is None else [order.index(dim) for dim in sorted(dims, reverse=True)]
    shape = list(x.shape)
    steps = []
    for axis in axes:
        while shape[axis] != 1:
            length, shape[axis] = shape[axis], max(1, ceil_div(shape[axis], SUM_BLOCK))
            steps.append((math.prod(shape[:axis]), length, shape[axis], math.prod(shape[axis + 1 :])))
    steps = steps or [(1, 1, 1, x.numel())]
    for number, (outer, length, blocks, inner) in enumerate(steps, 1):
        last = number == len(steps)
        out = x.new_empty(shape if last else outer * blocks * inner, dtype=dtype if last else torch.float64)
        constants, work = (x.dtype, out.dtype, monoid, term), outer * length * inner
        if inner == 1:
            _rows(*constants)(outer * blocks, work, x, out, length, blocks)
        else:
            strips = ceil_div(inner, _COLUMNS)
            _columns(*constants)(outer * blocks * strips, work, x, out, length, blocks, inner, strips)
        x, term = out, itself
    return x if order is None else x.permute([order.index(axis) for axis in range(len(order))]).contiguous()


@kernel
def _windows(job: Job, source: torch.dtype, target: torch.dtype, monoid: Monoid, width: int) -> None:
    x, out, starts, stops = job.pointers(source, target, torch.int64, torch.int64)
    length, count, inner = job.integers(3)
    for task in job.tasks():
        outer, window = task // count, task % count
        for span in spans(inner, width):
            total = Variable(constant(monoid.identity, F64, width))
            for row in loop(starts[window], stops[window]):
                total.set(monoid.combine(total.get(), (x + (outer * length + row) * inner)[span].to(F64)))
            (out + task * inner)[span] = canonical(total.get())


def windows(x: Tensor, dim: int, starts: Tensor, stops: Tensor, dtype: torch.dtype, monoid: Monoid = ADD) -> Tensor:
    """Combine each range [start, stop) of a dimension, from first to last in float64. The ranges must lie within it."""
    require_float(x.dtype, dtype)
    outer, inner, count = math.prod(x.shape[:dim]), math.prod(x.shape[dim + 1 :]), len(starts)
    out = x.new_empty((*x.shape[:dim], count, *x.shape[dim + 1 :]), dtype=dtype)
    code = _windows(x.dtype, dtype, monoid, 1 if inner < 3 else lanes(torch.float32))
    code(
        outer * count,
        x.numel(),
        x.contiguous(),
        out,
        starts.contiguous(),
        stops.contiguous(),
        x.shape[dim],
        count,
        inner,
    )
    return out


@kernel
def _scan(job: Job, dtype: torch.dtype, monoid: Monoid) -> None:
    x, out = job.pointers(dtype, dtype)
    length, inner, strips = job.integers(3)
    width = lanes(torch.float32)
    for task in job.tasks():
        column = task % strips * width
        for wide in branches(inner > 1):
            span = Span(column, width, at_most(inner - column, width)) if wide else Span(0, 1)
            total = Variable(constant(monoid.identity, F64, span.lanes))
            for row in loop(0, length):
                start = (task // strips * length + row) * inner
                total.set(monoid.combine(total.get(), (x + start)[span].to(F64)))
                (out + start)[span] = canonical(total.get())


def scan(x: Tensor, dim: int, monoid: Monoid) -> Tensor:
    """A running result in float64, from first to last."""
    require_float(x.dtype)
    shape = x.shape or (1,)
    outer, inner = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
    strips = ceil_div(inner, lanes(torch.float32))
    out = x.new_empty(x.shape)
    _scan(x.dtype, monoid)(outer * strips, 4 * x.numel(), x.contiguous(), out, shape[dim], inner, strips)
    return out
