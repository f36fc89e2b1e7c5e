"""The matrix product.

An output starts at +0. Its terms are cut into chains of 256. Each chain starts at +0, takes its terms in order by fused
multiply-add, and is added to the output. The bias is added last, and the result is then rounded to its dtype. All of
this is in float32, or in float64 for that dtype.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.kernels.cpu import few_rows
from samebits.kernels.cpu.few_rows import Product
from samebits.kernels.cpu.launch import PARALLEL_WORK, Job, ceil_div, kernel, threads
from samebits.kernels.cpu.target import width_of
from samebits.kernels.cpu.tiles import ROWS, Matrix, pack, run_chains, tile_spans, tile_width
from samebits.kernels.lang.control import Span, Variable, blocks, branches, cases, loop, spans, subroutine, when
from samebits.kernels.lang.memory import Pointer, canonical, stack_array, working_dtype
from samebits.kernels.lang.values import Value, at_least, at_most, constant
from samebits.kernels.numerics import CHAIN
from samebits.kernels.offsets import Table, TableProduct
from samebits.torch_internals import empty_like, new_empty

_PANEL_BYTES = 1024  # Of a row of the packed block, which then fills half of a small L2 cache.
_BLOCK_ROWS = 8 * ROWS
_WIDE = 1024  # Columns of output, from which prefetching gains more than it costs.
_WORK_PER_PRODUCT = 1 / 8


@subroutine
def strip(
    c: Pointer, c_stride: Value, a: Pointer, a_row: Value, a_step: Value, packed: Pointer, depth: Value, width: Value,
    adding: Value, *, rows: int, resumes: bool,
) -> None:  # fmt: skip
    """One chain for each output in a few rows. One that `resumes` starts from the output, and takes its place."""
    vectors, tile = tile_spans(c.dtype), tile_width(c.dtype)
    edge = stack_array(c.dtype, ROWS * tile)
    for j, count in blocks(0, width, tile):
        sums = [[Variable(constant(0, c.element, span.width)) for span in vectors] for _ in range(rows)]
        panel = packed + j * depth
        for whole in branches(count == tile) if resumes else ():
            if not whole:
                for r in loop(0, rows):
                    for column in loop(0, tile):
                        edge[r * tile + column] = c[r * c_stride + j + at_most(column, count - 1)]
            for i, row in enumerate(sums):
                for span, total in zip(vectors, row, strict=True):
                    total.set((c + (c_stride * i + j) if whole else edge + i * tile)[span])
        with when(c_stride >= _WIDE):  # This tile's outputs, and a little of the next rows of a.
            for i, line in itertools.product(range(rows), range(0, tile, 64 // c.dtype.itemsize)):
                c.prefetch(c_stride * i + j + line)
                a.prefetch(a_row * (ROWS + i) + j + line)
        run_chains(
            sums,
            depth,
            lambda i, p: (a + a_row * i)[p * a_step],
            lambda p: [(panel + p * tile)[s] for s in vectors],
        )
        for whole in branches(count == tile):
            for add in branches(adding) if whole else [False]:
                for i, row in enumerate(sums):
                    target = c + (c_stride * i + j) if whole else edge + i * tile
                    for span, total in zip(vectors, row, strict=True):
                        target[span] = total.get() + (target[span] if add else 0.0)
            if not whole:
                for r in loop(0, rows):
                    for column in loop(0, count):
                        for add in branches(adding):
                            place = r * c_stride + j + column
                            c[place] = edge[r * tile + column] + (c[place] if add else 0.0)


@subroutine
def _copy(target: Pointer, target_stride: Value, x: Pointer, stride: Value, rows: Value, length: Value) -> None:
    for i in loop(0, rows):
        for span in spans(length, width_of(target.dtype)):
            (target + i * target_stride)[Span(span.start, span.width)] = (x + i * stride)[span]


@subroutine
def _pack(
    packed: Pointer, data: Pointer, rows: Value | Pointer, columns: Value | Pointer, *block: Value, runs: str
) -> None:
    pack(packed, Matrix(data, rows, columns, runs), *block)


class Form(NamedTuple):
    dtype: torch.dtype
    a_runs: str  # "p" if a's rows are contiguous, "i" if its columns are.
    b_runs: str
    tables: bool  # Whether b is addressed through tables of offsets.
    bias: str  # One value for each "i" (and each inner batch), for each "j", or "".
    chain: int = CHAIN
    starts: str = ""  # What the output holds already: "sums" of chains, the start of one "chain", or nothing.


@kernel
def _kernel(job: Job, form: Form) -> None:
    working = working_dtype(form.dtype)
    a, b, out, c, bias = job.pointers(form.dtype, form.dtype, form.dtype, working, form.dtype)
    b_rows, b_columns = job.pointers(torch.int64, torch.int64) if form.tables else job.integers(2)
    m, n, k, a_stride, inner, a_outer, a_inner, b_outer, b_inner = job.integers(9)
    task_m, task_n, tasks_m, tasks_n, panel = job.integers(5)
    in_place = form.a_runs == "p" and form.dtype is working
    packed = job.scratch(working, at_most(k, form.chain) * panel)
    left = a if in_place else job.scratch(working, form.chain * _BLOCK_ROWS + 16)
    for task in job.tasks():
        first_j, first_i, batch = (
            task % tasks_n * task_n,
            task // tasks_n % tasks_m * task_m,
            task // (tasks_n * tasks_m),
        )
        this_a = a + (batch // inner * a_outer + batch % inner * a_inner)
        this_b = b + (batch // inner * b_outer + batch % inner * b_inner)
        for j0, width in blocks(first_j, at_most(first_j + task_n, n), panel):
            for p0 in loop(0, at_least(k, 1), form.chain):
                depth = at_most(k - p0, form.chain)
                _pack(packed, this_b, b_rows, b_columns, p0, depth, j0, width, runs=form.b_runs)
                for i0, height in blocks(first_i, at_most(first_i + task_m, m), _BLOCK_ROWS):
                    a_row: Value | int
                    if in_place:
                        block, a_row, a_step = this_a + (i0 * a_stride + p0), a_stride, 1
                    elif form.a_runs == "p":
                        block, a_row, a_step = left, form.chain, 1
                        _copy(left, form.chain, this_a + (i0 * a_stride + p0), a_stride, height, depth)
                    else:
                        block, a_row, a_step = left, 1, _BLOCK_ROWS
                        _copy(left, _BLOCK_ROWS, this_a + (p0 * a_stride + i0), a_stride, depth, height)
                    for i, rows in blocks(0, height, ROWS):
                        corner = (batch * m + i0 + i) * n + j0
                        for count in cases(rows, 1, ROWS):
                            strip(
                                c + corner,
                                n,
                                block + i * a_row,
                                a_row,
                                a_step,
                                packed,
                                depth,
                                width,
                                p0 >= {"": 1, "sums": 0, "chain": form.chain}[form.starts],
                                rows=count,
                                resumes=form.starts == "chain",
                            )
                        if form.starts:
                            continue
                        with when(p0 + form.chain >= k):
                            own_bias = bias + (j0 if form.bias == "j" else batch % inner * m + i0 + i)
                            _finish(out + corner, c + corner, n, own_bias, rows, width, kind=form.bias)


@subroutine
def _finish(out: Pointer, c: Pointer, stride: Value, bias: Pointer, rows: Value, width: Value, *, kind: str) -> None:
    for i in loop(0, rows):
        for span in spans(width, width_of(c.dtype)):
            value = (c + i * stride)[span]
            (out + i * stride)[span] = canonical(value + bias[span if kind == "j" else i] if kind else value)


@functools.lru_cache(maxsize=4096)
def _partition(dtype: torch.dtype, batch: int, m: int, n: int, b_runs: str, workers: int) -> tuple[int, ...]:
    """The rows and columns of a task, how many tasks that makes each way, and the columns to pack at once."""
    tile, best = tile_width(dtype), (float("inf"), 0, 0)
    for parts_m in range(1, workers + 1):
        for parts_n in range(1, workers // parts_m + 1):
            rows, columns = ceil_div(m, parts_m * ROWS) * ROWS, ceil_div(n, parts_n * tile) * tile
            rounds = ceil_div(batch * ceil_div(m, rows) * ceil_div(n, columns), workers)
            best = min(best, (rounds * (rows + 16) * (columns + 8), rows, columns))  # Each part packs for itself.
    _, rows, columns = best
    panel = ceil_div(columns, ceil_div(columns * dtype.itemsize, _PANEL_BYTES) * tile) * tile
    if m <= 3 * ROWS and b_runs == "p":
        panel = tile  # It stays in the L1 cache.
    return rows, columns, ceil_div(m, rows), ceil_div(n, columns), panel


def planned(
    form: Form, shape: Sequence[int], sizes: tuple[int, int, int], a_stride: int, batches: tuple[int, int],
    batch_strides: tuple[int, int, int, int], workers: int,
) -> Callable[..., Tensor]:  # fmt: skip
    """A function of a, b, the bias, b's two strides or the addresses of its tables, and any output that is begun.

    The batch has an outer and an inner dimension. Their strides are a's and then b's.
    """
    (m, n, k), batch, working = sizes, batches[0] * batches[1], working_dtype(form.dtype)
    if not batch * m * n:
        return lambda a, *_: new_empty(a, shape)
    work = int(batch * max(m, 8) * n * k * _WORK_PER_PRODUCT)
    partition = _partition(working, batch, m, n, form.b_runs, workers if work >= PARALLEL_WORK else 1)
    tasks = batch * partition[2] * partition[3]
    code = _kernel(form).bound(tasks, work, m, n, k, a_stride, batches[1], *batch_strides, *partition)

    def run(a: Tensor, b: Tensor, bias: Tensor | None, rows: int, columns: int, begun: Tensor | None = None) -> Tensor:
        out = new_empty(a, *shape) if begun is None else begun
        sums = out if out.dtype is working else empty_like(out, dtype=working)
        code(
            a.data_ptr(),
            b.data_ptr(),
            out.data_ptr(),
            sums.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            rows,
            columns,
        )
        return out

    return run


def table_product(
    a: Tensor, b: Tensor, bias: Tensor | None, rows: Table, columns: Table, layout: TableProduct
) -> Tensor:
    """A batch of products whose right-hand operand is read through two tables of offsets."""
    form = Form(a.dtype, "p", layout.b_runs, True, "" if bias is None else "i", layout.chain)
    return planned(form, *layout[:5], threads())(a, b, bias, rows.data_ptr(), columns.data_ptr())


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Two matrices or two batches of them, of one float dtype, with a contiguous bias for each column."""
    return _planned(a.dtype, a.shape, a.stride(), b.shape[-1], b.stride(), bias is not None, threads())(a, b, bias)


def go_on(sums: Tensor, a: Tensor, b: Tensor, in_chain: bool) -> None:
    """Add the chains of a product to contiguous `sums` in the working precision.

    With `in_chain` those are the start of a chain instead, which takes the terms. It must have room for them.
    """
    a = a if 1 in a.stride()[-2:] else a.contiguous()
    (*batch, m, k), (*a_batch, a_row, a_step), (*b_batch, b_step, b_column) = a.shape, a.stride(), b.stride()
    b_runs = "j" if b_column == 1 and b.shape[-1] > 1 else "p" if b_step == 1 else ""
    form = Form(a.dtype, "p" if a_step == 1 else "i", b_runs, False, "", starts="chain" if in_chain else "sums")
    count, strides = (batch[0], (a_batch[0], 0, b_batch[0], 0)) if batch else (1, (0, 0, 0, 0))
    sizes, a_stride = (m, b.shape[-1], k), a_row if a_step == 1 else a_step
    planned(form, sums.shape, sizes, a_stride, (count, 1), strides, threads())(a, b, None, b_step, b_column, sums)


def uncut_product(a: Tensor, b: Tensor) -> Tensor:
    """This and the next two are the products inside a GPU's attention, for its self-check. They take one chain."""
    return continue_chains(a.new_zeros((*a.shape[:-1], b.shape[-1])), a, b)


def continue_chains(sums: Tensor, weights: Tensor, x: Tensor) -> Tensor:
    go_on(sums, weights.to(sums.dtype), x.to(sums.dtype), in_chain=True)
    return sums


def continue_in_order(sums: Tensor, weights: Tensor, x: Tensor) -> Tensor:
    return continue_chains(sums, weights, x)


@functools.lru_cache(maxsize=4096)
def _planned(
    dtype: torch.dtype, a_shape: Sequence[int], a_strides: Sequence[int], n: int, b_strides: Sequence[int],
    biased: bool, workers: int,
) -> Product:  # fmt: skip
    (*batch, m, k), (*a_batch, a_row, a_step), (*b_batch, b_step, b_column) = a_shape, a_strides, b_strides
    shape, along_rows = (*batch, m, n), a_step == 1 or k <= 1
    if n == 1 and m > 1 and not biased:  # The same bits, with the vectors along the longer side.
        return lambda a, b, _: product(b.mT, a.mT).resize_(shape)
    if not along_rows and (a_row != 1 or m <= few_rows.MOST):
        return lambda a, b, bias: product(a.clone(memory_format=torch.contiguous_format), b, bias)
    b_runs = "j" if b_column == 1 and n > 1 else "p" if b_step == 1 else ""
    count, a_between, b_between = (batch[0], a_batch[0], b_batch[0]) if batch else (1, 0, 0)
    if 0 < m <= few_rows.MOST and b_runs and n * k >= few_rows.SMALLEST:
        strides = a_row, b_step if b_runs == "j" else b_column, a_between, b_between
        return few_rows.planned(dtype, shape, k, strides, b_runs, biased, workers)
    form = Form(dtype, "p" if along_rows else "i", b_runs, False, "j" if biased else "")
    strides = (a_between, 0, b_between, 0)
    run = planned(form, shape, (m, n, k), a_row if along_rows else a_step, (count, 1), strides, workers)
    return lambda a, b, bias: run(a, b, bias, b_step, b_column)
