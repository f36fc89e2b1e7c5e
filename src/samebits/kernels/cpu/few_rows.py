"""The matrix product of `gemm` for a few rows, as in decoding. It reads the right-hand operand once, unpacked."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from samebits.kernels.cpu.launch import Job, ceil_div, kernel
from samebits.kernels.cpu.target import width_of
from samebits.kernels.cpu.tiles import transposed
from samebits.kernels.lang.control import Span, Variable, blocks, loop, spans
from samebits.kernels.lang.memory import Pointer, canonical, stack_array, working_dtype
from samebits.kernels.lang.values import Value, at_most, constant, fma, integer
from samebits.kernels.numerics import CHAIN
from samebits.torch_internals import new_empty

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]

MOST = 4  # Rows.
SMALLEST = 4096  # Elements of the right-hand operand, below which another kernel is not worth compiling.
_COLUMNS = 1024


def _by_columns(totals: list[Pointer], a: list[Pointer], b: Pointer, stride: Value, k: Value, width: Value) -> None:
    """For a transposed weight. Blocks are transposed in registers, so that each element of a vector follows one column.

    Each term of a chain waits for the one before, so a single row runs several of its chains side by side.
    """
    count, most = width_of(totals[0].dtype), max(1, 4 - len(a))
    line = 64 // b.dtype.itemsize
    for j in loop(0, width, count):
        columns = [at_most(j + position, width - 1) * stride for position in range(count)]

        def run(p0: Value, depth: Value, together: int) -> None:
            chains = [[Variable(constant(0, b.element, count)) for _ in a] for _ in range(together)]

            def take(own: list[Variable], p: Value, vector: Value) -> None:
                for chain, row in zip(own, a, strict=True):
                    chain.set(fma(row[p], vector, chain.get()))

            whole = p0 + (depth & -4)
            for p in loop(p0, whole, 4):
                for ahead in range(0, 4 * count * together, line):  # The next columns, in the order of memory.
                    (b + (j + count) * stride).prefetch((p0 + (p - p0) * together) * count + ahead)
                for number, own in enumerate(chains):
                    first = p + number * CHAIN
                    for step, vector in enumerate(transposed([(b + column)[Span(first, 4)] for column in columns])):
                        take(own, first + step, vector)
            for p in loop(whole, p0 + depth):
                take(chains[0], p, (b + p).gather(columns))
            for own in chains:
                for total, chain in zip(totals, own, strict=True):
                    total[Span(j, count)] = total[Span(j, count)] + chain.get()

        done = integer(0)
        for together in range(most, 1, -1):
            until = k - (k - done) % (together * CHAIN)
            for p0 in loop(done, until, together * CHAIN):
                run(p0, integer(CHAIN), together)
            done = until
        for p0, depth in blocks(done, k, CHAIN):
            run(p0, depth, 1)


def _by_rows(totals: list[Pointer], a: list[Pointer], b: Pointer, stride: Value, k: Value, width: Value) -> None:
    """The chains of a row of outputs stay in memory, and take several terms at each visit."""
    count = width_of(totals[0].dtype)
    chains = [stack_array(totals[0].dtype, _COLUMNS) for _ in a]
    at_once = 8 // len(a)
    for p0, depth in blocks(0, k, CHAIN):
        for j in loop(0, width, count):
            for chain in chains:
                chain[Span(j, count)] = 0
        whole = p0 + depth - depth % at_once
        for first, last, terms in ((p0, whole, at_once), (whole, p0 + depth, 1)):
            for p in loop(first, last, terms):
                factors = [[row[p + step] for step in range(terms)] for row in a]
                for span in spans(width, count):
                    vectors = [(b + (p + step) * stride)[span] for step in range(terms)]
                    for chain, own in zip(chains, factors, strict=True):
                        value = chain[Span(span.start, count)]
                        for factor, vector in zip(own, vectors, strict=True):
                            value = fma(factor, vector, value)
                        chain[Span(span.start, count)] = value
        for j in loop(0, width, count):
            for total, chain in zip(totals, chains, strict=True):
                total[Span(j, count)] = total[Span(j, count)] + chain[Span(j, count)]


@kernel
def _kernel(job: Job, dtype: torch.dtype, m: int, b_runs: str, biased: bool) -> None:
    working = working_dtype(dtype)
    a, b, out, bias = job.pointers(working, dtype, dtype, dtype)
    n, k, a_stride, b_stride, a_batch, b_batch, columns, strips = job.integers(8)
    totals, count = [stack_array(working, _COLUMNS) for _ in range(m)], width_of(working)
    for task in job.tasks():
        batch, j0 = task // strips, task % strips * columns
        width = at_most(n - j0, columns)
        for j in loop(0, width, count):
            for total in totals:
                total[Span(j, count)] = 0
        rows = [a + (batch * a_batch + a_stride * i) for i in range(m)]
        if b_runs == "p":
            _by_columns(totals, rows, b + (batch * b_batch + j0 * b_stride), b_stride, k, width)
        else:
            _by_rows(totals, rows, b + (batch * b_batch + j0), b_stride, k, width)
        for span in spans(width, count):
            for i, total in enumerate(totals):
                value = total[Span(span.start, count)]
                (out + ((batch * m + i) * n + j0))[span] = canonical(value + (bias + j0)[span] if biased else value)


def planned(
    dtype: torch.dtype, shape: Sequence[int], k: int, strides: Sequence[int], b_runs: str, biased: bool, workers: int
) -> Product:
    """The strides are those between a's rows, between b's runs, and between the matrices of a and of b."""
    *batch, m, n = shape
    count, narrow = math.prod(batch), dtype.itemsize == 2
    columns = ceil_div(n, ceil_div(n, _COLUMNS * workers) * workers * 16) * 16
    strips, strides = ceil_div(n, columns), (k, strides[1], m * k, strides[3]) if narrow else strides
    code = _kernel(dtype, m, b_runs, biased).bound(count * strips, count * n * k, n, k, *strides, columns, strips)

    def run(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        a, out = a.float().contiguous() if narrow else a, new_empty(b, *shape)
        code(a.data_ptr(), b.data_ptr(), out.data_ptr(), 0 if bias is None else bias.data_ptr())
        return out

    return run
