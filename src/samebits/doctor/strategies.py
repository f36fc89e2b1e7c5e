"""The known ways to sum float32 on several threads, as kernels on PyTorch's thread pool. Some race on purpose."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from samebits.kernels.cpu.launch import PARALLEL_WORK, Job, ceil_div, kernel
from samebits.kernels.lang.control import Variable, blocks, loop, when
from samebits.kernels.lang.memory import Pointer
from samebits.kernels.lang.values import F32, Operand, Value, at_most, constant, integer

_BLOCK = 256
#: How many updates one entry of a buffer merges, and so how many entries each block has.
_MERGED = 32
_ENTRIES = _BLOCK // _MERGED


class _Sum:
    """What a strategy works on. Each task has one block of the terms."""

    def __init__(self, job: Job) -> None:
        self.terms, self.total, self.partials, self.counter = job.pointers(*[torch.float32] * 3, torch.int64)
        self.count, self.blocks = job.integers(2)

    def bounds(self, block: Value) -> tuple[Value, Value]:
        return block * _BLOCK, at_most((block + 1) * _BLOCK, self.count)


def _in_order(terms: Pointer, start: Operand, stop: Operand) -> Value:
    total = Variable(constant(0, F32))
    for at in loop(start, stop):
        total.add(terms[at])
    return total.get()


def _each_element(work: _Sum, block: Value) -> None:
    for at in loop(*work.bounds(block)):
        work.total.add_atomically(work.terms[at])


def _each_block(work: _Sum, block: Value) -> None:
    work.total.add_atomically(_in_order(work.terms, *work.bounds(block)))


def _keep_partial(work: _Sum, block: Value) -> None:
    work.partials[block] = _in_order(work.terms, *work.bounds(block))


def _add_partials(work: _Sum, block: Value) -> None:
    work.total[0] = _in_order(work.partials, 0, work.blocks)


def _last_one_finishes(work: _Sum, block: Value) -> None:
    _keep_partial(work, block)
    with when(work.counter.add_atomically(integer(1), "acq_rel") == work.blocks - 1):
        _add_partials(work, block)


def _buffer(work: _Sum, block: Value) -> None:
    for first, length in blocks(*work.bounds(block), _MERGED):
        work.partials[first // _MERGED] = _in_order(work.terms, first, first + length)


def _flush(work: _Sum, block: Value) -> None:
    """One entry of each block's buffer in turn."""
    for entry in loop(0, _ENTRIES):
        for owner in loop(0, work.blocks):
            work.total.add_atomically(work.partials[owner * _ENTRIES + entry])


def _loop(work: _Sum, block: Value) -> None:
    work.total[0] = _in_order(work.terms, 0, work.count)


Pass = Callable[[_Sum, Value], None]


@kernel
def _kernel(job: Job, body: Pass) -> None:
    work = _Sum(job)
    for block in job.tasks():
        body(work, block)


def _strategy(parallel: Pass | None, serial: Pass | None = None) -> Callable[[Tensor], Tensor]:
    def total(terms: Tensor) -> Tensor:
        count = ceil_div(len(terms), _BLOCK)
        out, partials, counter = torch.zeros(()), torch.zeros(count * _ENTRIES), torch.zeros((), dtype=torch.int64)
        for body, tasks in ((parallel, count), (serial, 1)):
            if body:
                _kernel(body)(tasks, PARALLEL_WORK * (tasks > 1), terms, out, partials, counter, len(terms), count)
        return out

    return total


STRATEGIES = {
    "one atomic add an element": _strategy(_each_element),
    "block sums, added atomically": _strategy(_each_block),
    "two passes, the second in order": _strategy(_keep_partial, _add_partials),
    "one pass, the last block adds in order": _strategy(_last_one_finishes),
    "buffered atomics, flushed in order": _strategy(_buffer, _flush),
    "an ordered loop": _strategy(None, _loop),
}
