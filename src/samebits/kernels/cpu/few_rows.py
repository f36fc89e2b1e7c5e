"""The matrix product of `gemm` for a few rows, as in decoding. It reads the right-hand operand once, without packing."""

from __future__ import annotations

import torch
from torch import Tensor

from samebits.kernels.cpu.launch import Job, ceil_div, kernel, threads
from samebits.kernels.cpu.target import lanes
from samebits.kernels.cpu.tiles import transposed
from samebits.kernels.lang.control import Span, Variable, blocks, loop, spans
from samebits.kernels.lang.memory import Pointer, canonical, stack_array, working_dtype
from samebits.kernels.lang.values import Value, at_most, constant, fma
from samebits.kernels.numerics import CHAIN

MOST = 4  # Rows.
SMALLEST = 4096  # Elements of the right-hand operand, below which another kernel is not worth compiling.
_COLUMNS = 1024


def _by_columns(totals: list[Pointer], a: list[Pointer], b: Pointer, stride: Value, k: Value, width: Value) -> None:
    """For a transposed weight. Blocks are transposed in registers, so that each lane follows one column."""
    count = lanes(totals[0].dtype)
    for j in loop(0, width, count):
        columns = [b + at_most(j + lane, width - 1) * stride for lane in range(count)]
        for p0, depth in blocks(0, k, CHAIN):
            chains = [Variable(constant(0, b.element, count)) for _ in a]

            def take(p: Value, vector: Value, chains: list[Variable] = chains) -> None:
                for chain, row in zip(chains, a, strict=True):
                    chain.set(fma(row[p], vector, chain.get()))

            line = 64 // b.dtype.itemsize
            whole = p0 + (depth & -line)
            for p in loop(p0, whole, line):
                for column in columns:
                    column.prefetch(p + count * stride)
                for start in range(0, line, 4):
                    for step, vector in enumerate(transposed([each[Span(p + start, 4)] for each in columns])):
                        take(p + (start + step), vector)
            for p in loop(whole, p0 + depth):
                take(p, (b + p).gather([at_most(j + lane, width - 1) * stride for lane in range(count)]))
            for total, chain in zip(totals, chains, strict=True):
                total[Span(j, count)] = total[Span(j, count)] + chain.get()


def _by_rows(totals: list[Pointer], a: list[Pointer], b: Pointer, stride: Value, k: Value, width: Value) -> None:
    """The chains of a row of outputs stay in memory, and take several terms at each visit."""
    count = lanes(totals[0].dtype)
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
    totals, count = [stack_array(working, _COLUMNS) for _ in range(m)], lanes(working)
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


def multiply(a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None, b_runs: str) -> None:
    """`a` has contiguous rows, and `b` is contiguous along the index that `b_runs` names."""
    *batch, m, k = a.shape
    count, n, workers = batch[0] if batch else 1, b.shape[-1], threads()
    if a.element_size() == 2:
        a = a.float()
    columns = ceil_div(n, ceil_div(n, _COLUMNS * workers) * workers * 16) * 16
    strips = ceil_div(n, columns)
    strides = a.stride(-2), b.stride(-2 if b_runs == "j" else -1), a.stride(0), b.stride(0)
    code = _kernel(b.dtype, m, b_runs, bias is not None)
    code(count * strips, count * n * k, a, b, out, bias, n, k, *strides, columns, strips)
