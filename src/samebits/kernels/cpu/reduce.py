"""Reductions, in the order that `passes` gives, and scans."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.kernels.cpu.launch import Job, ceil_div, kernel
from samebits.kernels.cpu.sums import fold
from samebits.kernels.cpu.target import width_of
from samebits.kernels.lang.control import Span, Variable, branches, loop, spans
from samebits.kernels.lang.memory import canonical, stack_array
from samebits.kernels.lang.values import F64, at_most, constant
from samebits.kernels.monoids import Monoid
from samebits.kernels.numerics import SUM_ACCUMULATORS, SUM_BLOCK
from samebits.kernels.operands import require_float
from samebits.kernels.passes import Finish, Term, as_it_is, itself, passes
from samebits.torch_internals import new_empty

#: A kernel, the arguments of `new_empty` for its result, and that dtype.
_Step = tuple[Callable[..., None], Sequence[Any], torch.dtype]
_COLUMNS = 256
_TERMS = 4  # That an accumulator in memory takes at one visit.


@kernel
def _rows(job: Job, source: torch.dtype, target: torch.dtype, monoid: Monoid, term: Term, finish: Finish) -> None:
    x, out = job.pointers(source, target)
    parameter, (length, blocks, _, _) = job.real(), job.integers(4)
    for task in job.tasks():
        start = task % blocks * SUM_BLOCK
        row = x + (task // blocks * length + start)
        total = fold(at_most(length - start, SUM_BLOCK), lambda span: term(row[span].to(F64)), monoid)
        out[task] = canonical(finish(total, parameter))


@kernel
def _columns(job: Job, source: torch.dtype, target: torch.dtype, monoid: Monoid, term: Term, finish: Finish) -> None:
    """The same order as `_rows`, with the vectors across outputs."""
    x, out = job.pointers(source, target)
    parameter, (length, blocks, inner, strips) = job.real(), job.integers(4)
    width = width_of(torch.float32)
    accumulators = stack_array(torch.float64, SUM_ACCUMULATORS * _COLUMNS)
    for task in job.tasks():
        column, place = task % strips * _COLUMNS, task // strips
        start, count = place % blocks * SUM_BLOCK, at_most(inner - column, _COLUMNS)
        depth = at_most(length - start, SUM_BLOCK)
        block, used = x + ((place // blocks * length + start) * inner + column), at_most(depth, SUM_ACCUMULATORS)
        for number in loop(0, used):
            for j in loop(0, count, width):
                accumulators[Span(number * _COLUMNS + j, width)] = monoid.identity
        bulk = depth - depth % (_TERMS * SUM_ACCUMULATORS)
        for first, last, terms in ((0, bulk, _TERMS), (bulk, depth, 1)):
            for top in loop(first, last, terms * SUM_ACCUMULATORS):
                for number in loop(0, at_most(last - top, SUM_ACCUMULATORS)):
                    rows = [block + (top + number + SUM_ACCUMULATORS * each) * inner for each in range(terms)]
                    for span in spans(count, width):
                        own, values = Span(number * _COLUMNS + span.start, width), (row[span].to(F64) for row in rows)
                        accumulators[own] = functools.reduce(monoid.combine, map(term, values), accumulators[own])
        for span in spans(count, width):
            total = Variable(constant(monoid.identity, F64, width))
            for number in loop(0, used):
                total.set(monoid.combine(total.get(), accumulators[Span(number * _COLUMNS + span.start, width)]))
            (out + (place * inner + column))[span] = canonical(finish(total.get(), parameter.spread(width)))


def reduce(
    x: Tensor, axes: tuple[int, ...], keepdim: bool, dtype: torch.dtype, monoid: Monoid, term: Term, finish: Finish,
    parameter: float,
) -> Tensor:  # fmt: skip
    """`x` is contiguous, and the axes are sorted."""
    for run, shape, step_dtype in _steps(x.shape, axes, keepdim, x.dtype, dtype, monoid, term, finish):
        out = new_empty(x, *shape, dtype=step_dtype)
        run(x.data_ptr(), out.data_ptr(), parameter)
        x = out
    return x


def reducer_of_totals(tensors: Sequence[Tensor], monoid: Monoid, term: Term, finish: Finish) -> Callable[..., Tensor]:
    """For contiguous tensors of these shapes and one dtype: it reduces each whole, and then the results likewise."""
    dtype, itemsize = tensors[0].dtype, tensors[0].itemsize
    #: Each pass, the tensor that it reads or else None, and the offsets in scratch space that it reads and writes.
    launches: list[tuple[Callable[..., None], int | None, int, int]] = []
    room = results = 8 * len(tensors)
    for at, shape in enumerate([*(x.shape for x in tensors), (len(tensors),)]):
        *earlier, last = _steps(shape, tuple(range(len(shape))), False, dtype, dtype, monoid, term, finish)
        starts = [*itertools.accumulate((8 * count for _, (count,), _ in earlier), initial=results)]
        room, targets = max(room, starts[-1]), [*starts[:-1], at * itemsize]
        for number, (run, _, _) in enumerate([*earlier, last]):
            launches.append(
                (run, at if at < len(tensors) and not number else None, [0, *starts][number], targets[number])
            )
    *launches, (final, _, before, _) = launches

    def reduce_all(given: Sequence[Tensor]) -> Tensor:
        out, scratch = new_empty(given[0], ()), new_empty(given[0], room // itemsize)
        start = scratch.data_ptr()
        for run, at, source, target in launches:
            run(start + source if at is None else given[at].data_ptr(), start + target, 0.0)
        final(start + before, out.data_ptr(), 0.0)
        return out

    return reduce_all


@functools.lru_cache(maxsize=4096)
def _steps(
    sizes: Sequence[int], axes: tuple[int, ...], keepdim: bool, source: torch.dtype, dtype: torch.dtype, monoid: Monoid,
    term: Term, finish: Finish,
) -> list[_Step]:  # fmt: skip
    require_float(dtype)
    shape, found = passes(sizes, axes, keepdim)
    steps: list[_Step] = []
    for number, (outer, length, blocks, inner) in enumerate(found, 1):
        last = number == len(found)
        target, strips, work = dtype if last else torch.float64, ceil_div(inner, _COLUMNS), outer * length * inner
        code = (_rows if inner == 1 else _columns)(source, target, monoid, term, finish if last else as_it_is)
        run = code.bound(outer * blocks * strips, work, length, blocks, inner, strips)
        steps.append((run, (shape or ((),)) if last else (outer * blocks * inner,), target))
        source, term = target, itself
    return steps


@kernel
def _scan(job: Job, dtype: torch.dtype, monoid: Monoid) -> None:
    x, out = job.pointers(dtype, dtype)
    length, inner, strips = job.integers(3)
    width = width_of(torch.float32)
    for task in job.tasks():
        column = task % strips * width
        for wide in branches(inner > 1):
            span = Span(column, width, at_most(inner - column, width)) if wide else Span(0, 1)
            total = Variable(constant(monoid.identity, F64, span.width))
            for row in loop(0, length):
                start = (task // strips * length + row) * inner
                total.set(monoid.combine(total.get(), (x + start)[span].to(F64)))
                (out + start)[span] = canonical(total.get())


def scan(x: Tensor, dim: int, monoid: Monoid) -> Tensor:
    """A running result in float64, from first to last."""
    require_float(x.dtype)
    shape = x.shape or (1,)
    outer, inner = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
    strips = ceil_div(inner, width_of(torch.float32))
    out = new_empty(x, x.shape)
    _scan(x.dtype, monoid)(outer * strips, 4 * x.numel(), x.contiguous(), out, shape[dim], inner, strips)
    return out
