"""The steps of an LSTM layer in one launch, with the very operations that PyTorch's cell makes as separate ops.

Rows of the batch do not meet, so a task takes some of them through all steps. The weight is packed once for all.
"""

from __future__ import annotations

import torch
from torch import Tensor

from samebits.kernels.cpu.elementwise import elementwise
from samebits.kernels.cpu.gemm import strip
from samebits.kernels.cpu.launch import Job, ceil_div, kernel, threads
from samebits.kernels.cpu.target import width_of
from samebits.kernels.cpu.tiles import ROWS, Matrix, pack, run_chains, tile_spans, tile_width
from samebits.kernels.lang.control import Variable, blocks, cases, loop, spans, subroutine
from samebits.kernels.lang.memory import Pointer, canonical
from samebits.kernels.lang.values import Value, at_least, at_most, constant, integer
from samebits.kernels.maths.exponential import sigmoid, sigmoid_backward, tanh, tanh_backward
from samebits.kernels.numerics import CHAIN
from samebits.kernels.passes import itself
from samebits.torch_internals import empty_like, new_empty

_COLUMNS = 128  # Of the weight, which stay in the cache for all rows of a task.
_TERMS = 128  # Of the weight's gradient, likewise.


def _in_tiles(n: Value, dtype: torch.dtype) -> Value:
    return (n + (tile_width(dtype) - 1)) // tile_width(dtype) * tile_width(dtype)


@kernel
def _pack(job: Job, dtype: torch.dtype, runs: str) -> None:
    packed, data = job.pointers(dtype, dtype)
    k, n, row, column, parts = job.integers(5)
    for task in job.tasks():
        p0, j0 = task // parts * CHAIN, task % parts * _COLUMNS
        depth, matrix = at_most(k - p0, CHAIN), Matrix(data, row, column, runs)
        pack(packed + (p0 * _in_tiles(n, dtype) + j0 * depth), matrix, p0, depth, j0, at_most(n - j0, _COLUMNS))


def _packed(b: Tensor) -> Tensor:
    """A contiguous matrix or its transpose, chain by chain."""
    (k, n), tile = b.shape, tile_width(b.dtype)
    packed, parts = new_empty(b, k * ceil_div(n, tile) * tile), ceil_div(n, _COLUMNS)
    code = _pack(b.dtype, "j" if b.is_contiguous() else "p")
    code(ceil_div(k, CHAIN) * parts, b.numel(), packed, b, k, n, *b.stride(), parts)
    return packed


@subroutine
def _product(out: Pointer, a: Pointer, packed: Pointer, m: Value, n: Value, k: Value) -> None:
    parts = (m + (ROWS - 1)) // ROWS
    for p0, depth in blocks(0, k, CHAIN):
        for j0, width in blocks(0, n, _COLUMNS):
            panel = packed + (p0 * _in_tiles(n, out.dtype) + j0 * depth)
            for i, height in blocks(0, m, (m + parts - 1) // parts):
                for rows in cases(height, 1, ROWS):
                    corner, left = out + (i * n + j0), a + (i * k + p0)
                    strip(corner, n, left, k, 1, panel, depth, width, p0 > 0, rows=rows, resumes=False)


@kernel
def _forward(job: Job, dtype: torch.dtype, biased: bool) -> None:
    inputs, packed, bias, hidden, cells, gates, squashed = job.pointers(*[dtype] * 7)
    steps, batch, size, share = job.integers(4)
    for task in job.tasks():
        count = at_most(batch - task * share, share)
        for first in loop(task * share, steps * batch, batch):
            _product(gates + first * 4 * size, hidden + first * size, packed, count, 4 * size, size)
            for row in loop(first, first + count):
                for span in spans(size, width_of(dtype)):
                    opened = []
                    for number, function in enumerate((sigmoid, sigmoid, tanh, sigmoid)):
                        place = (4 * row + number) * size
                        total = (gates + place)[span] + ((bias + size * number)[span] if biased else -0.0)
                        opened.append(function(total + (inputs + place)[span]))
                        (gates + place)[span] = opened[-1]
                    enter, forget, candidate, leave = opened
                    cell = forget * (cells + row * size)[span] + enter * candidate
                    (cells + (row + batch) * size)[span] = canonical(cell)
                    (squashed + row * size)[span] = shown = tanh(cell)
                    (hidden + (row + batch) * size)[span] = canonical(leave * shown)


@kernel
def _backward(job: Job, dtype: torch.dtype) -> None:
    grad, packed, cells, gates, squashed, to_gates, to_hidden, to_cell = job.pointers(*[dtype] * 8)
    steps, batch, size, share = job.integers(4)
    for task in job.tasks():
        count = at_most(batch - task * share, share)
        for done in loop(0, steps):
            first = (steps - 1 - done) * batch + task * share
            for i in loop(0, count):
                row, own = first + i, (task * share + i) * size
                for span in spans(size, width_of(dtype)):
                    enter, forget, candidate, leave = ((gates + (4 * row + at) * size)[span] for at in range(4))
                    shown, of_hidden = (
                        (squashed + row * size)[span],
                        (grad + row * size)[span] + (to_hidden + own)[span],
                    )
                    of_cell = tanh_backward(of_hidden * leave, shown) + (to_cell + own)[span]
                    (to_cell + own)[span] = canonical(of_cell * forget)
                    slopes = (
                        sigmoid_backward(of_cell * candidate, enter),
                        sigmoid_backward(of_cell * (cells + row * size)[span], forget),
                        tanh_backward(of_cell * enter, candidate),
                        sigmoid_backward(of_hidden * shown, leave),
                    )
                    for number, slope in enumerate(slopes):
                        (to_gates + (4 * row + number) * size)[span] = canonical(slope)
            _product(to_hidden + task * share * size, to_gates + first * 4 * size, packed, count, size, 4 * size)


@kernel
def _to_weight(job: Job, dtype: torch.dtype) -> None:
    """It reads up to `ROWS` numbers beyond the gradients of the gates, and writes as many rows beyond the result."""
    to_gates, hidden, out = job.pointers(dtype, dtype, dtype)
    steps, batch, size, parts = job.integers(4)
    tile, vectors, together = tile_width(dtype), tile_spans(dtype), at_least(integer(_TERMS) // batch, 1)
    packed, share = job.scratch(dtype, together * batch * tile), (4 * size // (parts * ROWS) + 1) * ROWS
    for task in job.tasks():
        j0, first = task // parts * tile, task % parts * share
        for done, count in blocks(0, steps, together):
            p0 = (steps - done - count) * batch
            pack(packed, Matrix(hidden, size, integer(1), "j"), p0, count * batch, j0, at_most(size - j0, tile))
            for i in loop(first, at_most(first + share, 4 * size), ROWS):
                for step in loop(0, count):
                    start = (count - 1 - step) * batch
                    left, right = to_gates + (p0 + start) * 4 * size, packed + start * tile
                    chains = [[Variable(constant(0, out.element, span.width)) for span in vectors] for _ in range(ROWS)]
                    run_chains(
                        chains,
                        batch,
                        lambda r, p: (left + i + p * 4 * size)[r],
                        lambda p: [(right + p * tile)[span] for span in vectors],
                    )
                    for r, row in enumerate(chains):
                        target = out + ((i + r) * _in_tiles(size, dtype) + j0)
                        for span, chain in zip(vectors, row, strict=True):
                            target[span] = target[span] + chain.get()


def _sizes(gates: Tensor) -> tuple[int, int, tuple[int, ...]]:
    """The tasks, the work, and the last arguments of a kernel."""
    steps, batch, size = *gates.shape[:2], gates.shape[2] // 4
    share = ceil_div(batch, threads())
    return ceil_div(batch, share), gates.numel() * size // 8, (steps, batch, size, share)


def forward(inputs: Tensor, h: Tensor, c: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    """`inputs` has each step's product with the other weight. Gives all h and c, from the given ones on, the gates, and
    tanh(c).
    """
    hidden, cells = (new_empty(h, (len(inputs) + 1, *h.shape)) for _ in range(2))
    hidden[0], cells[0] = h, c
    results = [hidden, cells, new_empty(h, inputs.shape), empty_like(hidden[1:])]
    (tasks, work, sizes), bias = _sizes(inputs), None if bias is None else bias.contiguous()
    operands = inputs.contiguous(), _packed(weight.contiguous().T), bias
    _forward(h.dtype, bias is not None)(tasks, work, *operands, *results, *sizes)
    return results


def backward(
    grads: list[Tensor | None], weight: Tensor, cells: Tensor, gates: Tensor, squashed: Tensor
) -> list[Tensor]:
    """From the gradients of each step's h, the last h and the last c, those of the inputs and the first h and c."""
    to_hidden, to_cell = (cells.new_full(cells.shape[1:], -0.0) for _ in range(2))  # Adding it changes nothing.
    for total, grad in zip((to_hidden, to_cell), grads[1:], strict=True):
        if grad is not None:
            total.copy_(grad)
    grad = torch.full_like(squashed, -0.0) if grads[0] is None else grads[0].contiguous()
    results, (tasks, work, sizes) = (
        [new_empty(gates, gates.numel() + ROWS).resize_(gates.shape), to_hidden, to_cell],
        _sizes(gates),
    )
    _backward(gates.dtype)(tasks, work, grad, _packed(weight.contiguous()), cells, gates, squashed, *results, *sizes)
    return results


def to_weight(to_gates: Tensor, hidden: Tensor) -> Tensor:
    """The products of the steps, each one chain over the batch, added from the last step to the first.

    `to_gates` must be what `backward` has returned.
    """
    _, work, (steps, batch, size, _) = _sizes(to_gates)
    tiles = ceil_div(size, tile_width(hidden.dtype))
    out, parts = hidden.new_zeros((4 * size + ROWS, tiles * tile_width(hidden.dtype))), threads()
    _to_weight(hidden.dtype)(tiles * parts, work, to_gates, hidden, out, steps, batch, size, parts)
    return elementwise(itself, out[: 4 * size, :size], into=new_empty(out, (4 * size, size)))
