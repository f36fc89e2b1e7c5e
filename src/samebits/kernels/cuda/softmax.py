"""Softmax and its gradient. A maximum and a fixed-point sum have no order, so Triton may reduce them as it likes."""

from __future__ import annotations

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from samebits import devices
from samebits.kernels.cuda.source import element_of, function_of, raw, reader, to_memory
from samebits.kernels.lang.values import BOOL, F64, Value, constant, where
from samebits.kernels.maths.fixed_point import in_bins
from samebits.kernels.maths.softmax import BACKWARD, EXPONENTIALS, LOG_BACKWARD, LOG_SOFTMAX, SOFTMAX, Recipe

_TILE = 1024
_MOST_BINS = 4


@triton.jit
def _kernel(
    xs: tensor, ys: tensor, outs: tensor, totals: tensor, rows: tensor, length: tensor, read: constexpr,
    size: constexpr, reference: constexpr, bins: constexpr, summary: constexpr, result: constexpr, ROWS: constexpr,
    COLUMNS: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    start, limit = row * length + column, tl.where(row < rows, length, 0)
    largest = tl.full((ROWS, COLUMNS), float("-inf"), read(tl.zeros((1,), xs.dtype.element_ty)).dtype)
    for j in range(0, length, COLUMNS):
        inside = j + column < limit
        sizes = size(read(tl.load(xs + start + j, inside, 0)), read(tl.load(ys + start + j, inside, 0)))
        largest = tl.where(inside & (sizes > largest), sizes, largest)
    by = reference(tl.max(largest, 1)[:, None])
    a = tl.zeros((ROWS, COLUMNS), tl.float64)
    b, c, d = a, a, a
    for j in range(0, length, COLUMNS):
        inside = j + column < limit
        parts = bins(read(tl.load(xs + start + j, inside, 0)), read(tl.load(ys + start + j, inside, 0)), by, inside)
        a, b, c, d = a + parts[0], b + parts[1], c + parts[2], d + parts[3]
    total = (((tl.sum(d, 1) + tl.sum(c, 1)) + tl.sum(b, 1)) + tl.sum(a, 1))[:, None]
    tl.store(totals + row, total, row < rows)
    rounded = summary(total, by)
    for j in range(0, length, COLUMNS):
        inside = j + column < limit
        x, y = read(tl.load(xs + start + j, inside, 0)), read(tl.load(ys + start + j, inside, 0))
        tl.store(outs + start + j, result(x, y, by, rounded), inside)


@functools.cache
def _parts(recipe: Recipe, dtype: torch.dtype) -> tuple[Any, ...]:
    def bins(x: Value, y: Value, by: Value, inside: Value) -> tuple[Value, ...]:
        return (*in_bins(where(inside, recipe.term(x, y, by), 0)), *[constant(0, F64)] * _MOST_BINS)[:_MOST_BINS]

    def result(x: Value, y: Value, by: Value, total: Value) -> Value:
        return to_memory(dtype, recipe.result(x, y, recipe.term(x, y, by), by, total))

    own = element_of(dtype)
    return (
        reader(dtype, own),
        function_of(recipe.size, own, own),
        function_of(recipe.reference, own),
        function_of(bins, own, own, own, BOOL),
        function_of(recipe.summary, F64, own),
        function_of(result, own, own, own, own),
    )


def _rows(recipe: Recipe, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    out, totals, length = torch.empty_like(x), x.new_empty((*x.shape[:-1], 1), dtype=torch.float64), x.shape[-1]
    columns = 64 if length <= 128 else _TILE
    arguments = raw(x), raw(y), raw(out), totals, totals.numel(), length, *_parts(recipe, x.dtype)
    programs = triton.cdiv(totals.numel(), _TILE // columns)
    devices.launch(_kernel, x.device, programs, *arguments, _TILE // columns, columns)
    return out, totals


def forward(x: Tensor, logarithm: bool) -> Tensor:
    return _rows(LOG_SOFTMAX if logarithm else SOFTMAX, x, x)[0]


def backward(grad: Tensor, y: Tensor, logarithm: bool) -> Tensor:
    return _rows(LOG_BACKWARD if logarithm else BACKWARD, grad, y)[0]


def exponentials(x: Tensor) -> tuple[Tensor, Tensor]:
    """exp(x - max(x)), and its float64 sums."""
    return _rows(EXPONENTIALS, x, x)
