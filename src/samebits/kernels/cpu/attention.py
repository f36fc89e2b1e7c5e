"""Fused attention, in memory linear in length.

A score is one chain of fused multiply-adds over the head dimension, times the scale, plus the mask. The weights e and
their denominator are those of `softmax`. An output is one uncut float64 chain of e times v over the keys, divided by
the denominator. A masked key adds an exact zero to both, so neither its position nor the other queries can change a
bit. The gradients of q, k and v are uncut float64 chains too.

Dropout keeps the weight at row-major position i of (batch, query, key) if `happens(key, i, 1 - p)`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samebits.kernels.cpu.launch import Job, ceil_div, kernel, threads
from samebits.kernels.cpu.softmax import row_total
from samebits.kernels.cpu.target import width_of
from samebits.kernels.cpu.tiles import ROWS, Matrix, pack, run_chains, tile_spans, tile_width
from samebits.kernels.lang.control import Span, Variable, blocks, cases, loop, spans, subroutine, when
from samebits.kernels.lang.memory import Pointer, canonical
from samebits.kernels.lang.values import F64, Value, any_of, at_most, constant, integer, vector_positions, where
from samebits.kernels.maths.random import happens
from samebits.kernels.maths.softmax import SOFTMAX
from samebits.kernels.offsets import Table, offsets
from samebits.kernels.operands import AttentionOptions
from samebits.kernels.parts import in_whole
from samebits.torch_internals import empty_like, new_empty

_QUERIES = 4 * ROWS  # Whose scores are held at once.
_KEYS = 256  # Whose values stay in the cache for those queries.


class _Form(NamedTuple):
    dtype: torch.dtype
    mask: torch.dtype | None
    dropout: bool
    careful: bool  # Whether to skip weights of zero, which matters only if they meet an infinity or a NaN.


@subroutine
def _pack_transposed(packed: Pointer, x: Pointer, stride: Value, depth: Value, count: Value) -> None:
    pack(packed, Matrix(x, integer(1), stride, "p"), integer(0), depth, integer(0), count)


@subroutine
def _products(
    out: Pointer,
    out_stride: Value,
    x: Pointer,
    stride: Value,
    packed: Pointer,
    depth: Value,
    height: Value,
    count: Value,
) -> None:
    """Rows of `x` against packed columns. It writes whole tiles."""
    vectors, tile = tile_spans(out.dtype), tile_width(out.dtype)
    for j in loop(0, count, tile):
        for i, remaining in blocks(0, height, ROWS):
            for rows in cases(remaining, 1, ROWS):
                sums = [[Variable(constant(0, out.element, span.width)) for span in vectors] for _ in range(rows)]
                block, panel = x + i * stride, packed + j * depth
                run_chains(
                    sums,
                    depth,
                    lambda r, p: (block + stride * r)[p],
                    lambda p: [(panel + p * tile)[s] for s in vectors],
                )
                for r, row in enumerate(sums):
                    for span, total in zip(vectors, row, strict=True):
                        (out + ((i + r) * out_stride + j))[span] = total.get()


@subroutine
def _continue_chains(
    out: Pointer, width: Value, weights: Pointer, row_step: Value, term_step: Value, x: Pointer, stride: Value,
    height: Value, depth: Value, *, careful: bool,
) -> None:  # fmt: skip
    """out += weights @ x, in float64. `width` is a multiple of the tile's."""
    vectors = tile_spans(torch.float64)
    for p0, terms in blocks(0, depth, _KEYS):
        for i, remaining in blocks(0, height, ROWS):
            for rows in cases(remaining, 1, ROWS):
                for j in loop(0, width, tile_width(torch.float64)):
                    targets = [out + ((i + r) * width + j) for r in range(rows)]
                    sums = [[Variable(target[span]) for span in vectors] for target in targets]
                    left, right = weights + (i * row_step + p0 * term_step), x + (p0 * stride + j)
                    run_chains(
                        sums,
                        terms,
                        lambda r, p: (left + row_step * r)[p * term_step],
                        lambda p: [(right + p * stride)[span].to(F64) for span in vectors],
                        careful,
                    )
                    for target, row in zip(targets, sums, strict=True):
                        for span, total in zip(vectors, row, strict=True):
                            target[span] = total.get()


class _Heads:
    """A batch of matrices with contiguous rows."""

    def __init__(self, job: Job, dtype: torch.dtype) -> None:
        self._data, self._starts = job.pointers(dtype, torch.int64)
        [self.stride] = job.integers(1)

    def row(self, head: Value, index: Value | int = 0) -> Pointer:
        return self._data + (self._starts[head] + self.stride * index)


def _heads(x: Tensor) -> tuple[Any, ...]:
    return x, offsets(tuple(x.shape[:-2]), x.stride()[:-2]), x.stride(-2)


class _Weights:
    """The part that both passes share: from a block of queries to their weights."""

    def __init__(self, job: Job, form: _Form) -> None:
        self.form, self.width = form, width_of(form.dtype)
        self.has_nan = job.pointer(torch.int64)
        self.q, self.k, self.v = (_Heads(job, form.dtype) for _ in range(3))
        self.mask = None if form.mask is None else _Heads(job, form.mask)
        self.queries, self.keys, self.depth, self.v_depth, self.causal, self.key = job.integers(6)
        self.cut = job.integers(3)
        self.scale, self.kept = job.real(), job.real()
        tile = tile_width(form.dtype)
        self.stride = (self.keys // tile + 1) * tile
        self.packed_k = job.scratch(form.dtype, self.stride * self.depth)
        self.e = job.scratch(form.dtype, self.stride * _QUERIES)

    def visible(self, queries: Value) -> Value:
        """How many keys the queries below this one can see."""
        return where(self.causal != 0, at_most(queries, self.keys), self.keys)

    def pack_keys(self, head: Value, count: Value) -> None:
        _pack_transposed(self.packed_k, self.k.row(head), self.k.stride, self.depth, count)

    def score(self, head: Value, first: Value, height: Value) -> Value:
        count = self.visible(first + height)
        _products(self.e, self.stride, self.q.row(head, first), self.q.stride, self.packed_k, self.depth, height, count)
        return count

    def exponentiate(self, head: Value, query: Value, row: Pointer, count: Value) -> Value:
        """Turns a row of scores into weights, and returns what to multiply them by."""
        own = self.visible(query + 1)
        for span in spans(own, self.width):
            whole = Span(span.start, self.width)
            score = row[whole] * self.scale.to(row.element)
            if self.mask is not None:
                mask = self.mask.row(head, query)[span]
                score = (
                    where(mask == -math.inf, mask, score + mask)
                    if mask.is_float
                    else where(mask != 0, score, -math.inf)
                )
            row[whole] = score
        denominator = row_total(SOFTMAX, row, row, row, own)[1]
        for j in loop((own + (self.width - 1)) & -self.width, count, self.width):
            row[Span(j, self.width)] = 0
        return where(denominator == 0, 0, 1 / denominator)

    def store(self, out: Pointer, sums: Pointer, count: Value, factor: Value | float) -> None:
        for span in spans(count, width_of(out.dtype)):
            value = (sums[span] * factor).to(out.element) + 0.0
            out[span] = canonical(value)
            with when(any_of(value != value), likely=False):
                self.has_nan[0] = 1

    def dropped(self, value: Value, head: Value, query: Value, j: Value) -> Value:
        if not self.form.dropout:
            return value
        position = vector_positions(self.width) + ((in_whole(head, *self.cut) * self.queries + query) * self.keys + j)
        return where(happens(self.key, position, self.kept), value / self.kept, 0)


def _clear(x: Pointer, count: Value) -> None:
    for span in spans(count, width_of(x.dtype)):
        x[span] = 0


@kernel
def _forward(job: Job, form: _Form) -> None:
    w = _Weights(job, form)
    out = _Heads(job, form.dtype)
    [parts] = job.integers(1)
    wide, sums = job.scratch(torch.float64, w.stride * _QUERIES), job.scratch(torch.float64, w.v_depth * _QUERIES)
    factors = job.scratch(torch.float64, _QUERIES)
    for task in job.tasks():
        head = task // parts
        w.pack_keys(head, w.visible(w.queries))
        for first in loop(task % parts * _QUERIES, w.queries, parts * _QUERIES):
            height = at_most(w.queries - first, _QUERIES)
            count = w.score(head, first, height)
            for i in loop(0, height):
                factors[i] = w.exponentiate(head, first + i, w.e + i * w.stride, count)
                for j in loop(0, count, w.width):
                    span = Span(i * w.stride + j, w.width)
                    wide[span] = w.dropped(w.e[span].to(F64), head, first + i, j)
            _clear(sums, height * w.v_depth)
            _continue_chains(
                sums, w.v_depth, wide, w.stride, 1, w.v.row(head), w.v.stride, height, count, careful=form.careful
            )
            for i in loop(0, height):
                w.store(out.row(head, first + i), sums + i * w.v_depth, w.v_depth, factors[i])


@kernel
def _backward(job: Job, form: _Form, to_scores: bool) -> None:
    w = _Weights(job, form)
    grad = _Heads(job, form.dtype)
    deltas, to_q, to_k, to_v, to_s = job.pointers(torch.float64, *[form.dtype] * 4)
    packed_v, to_p = job.scratch(form.dtype, w.stride * w.v_depth), job.scratch(form.dtype, w.stride * _QUERIES)
    wide_p, wide_s = (job.scratch(torch.float64, w.stride * _QUERIES) for _ in range(2))
    sizes = (_QUERIES * w.depth, w.keys * w.depth, w.keys * w.v_depth)
    q_sums, k_sums, v_sums = (job.scratch(torch.float64, size) for size in sizes)
    for head in job.tasks():
        w.pack_keys(head, w.visible(w.queries))
        _pack_transposed(packed_v, w.v.row(head), w.v.stride, w.v_depth, w.visible(w.queries))
        _clear(k_sums, sizes[1])
        _clear(v_sums, sizes[2])
        for first, height in blocks(0, w.queries, _QUERIES):
            count, rows = w.score(head, first, height), head * w.queries + first
            _products(to_p, w.stride, grad.row(head, first), grad.stride, packed_v, w.v_depth, height, count)
            for i in loop(0, height):
                factor = w.exponentiate(head, first + i, w.e + i * w.stride, count)
                for j in loop(0, count, w.width):
                    span = Span(i * w.stride + j, w.width)
                    e = w.e[span].to(F64)
                    p = where(e == 0, 0, e * factor)
                    slope = w.dropped(to_p[span].to(F64), head, first + i, j) - deltas[rows + i]
                    wide_p[span], wide_s[span] = w.dropped(p, head, first + i, j), where(e == 0, 0, p * slope)
                if to_scores:
                    w.store(to_s + (rows + i) * w.keys, wide_s + i * w.stride, count, 1.0)
            _clear(q_sums, height * w.depth)
            for sums, width, weights, steps, x, start, shape in (
                (q_sums, w.depth, wide_s, (w.stride, 1), w.k, 0, (height, count)),
                (k_sums, w.depth, wide_s, (1, w.stride), w.q, first, (count, height)),
                (v_sums, w.v_depth, wide_p, (1, w.stride), grad, first, (count, height)),
            ):
                _continue_chains(
                    sums, width, weights, *steps, x.row(head, start), x.stride, *shape, careful=form.careful
                )
            w.store(to_q + rows * w.depth, q_sums, height * w.depth, w.scale)
        w.store(to_k + head * sizes[1], k_sums, sizes[1], w.scale)
        w.store(to_v + head * sizes[2], v_sums, sizes[2], 1.0)


def _in_whole_tiles(x: Tensor) -> Tensor:
    missing = -x.shape[-1] % tile_width(torch.float64)
    x = torch.constant_pad_nd(x, (0, missing)) if missing else x
    return x if x.stride(-1) == 1 else x.contiguous()


def _arguments(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: AttentionOptions) -> list[Any]:
    if mask is not None and mask.stride(-1) != 1 and mask.shape[-1] > 1:
        own = tuple(slice(None if step else 1) for step in mask.stride()[:-1])
        mask = mask[own].contiguous().expand(mask.shape)
    heads = [part for x in (q, k, v, mask) if x is not None for part in _heads(x)]
    sizes = q.shape[-2], k.shape[-2], q.shape[-1], v.shape[-1]
    return [*heads, *sizes, options.causal, options.key, *options.heads, options.scale, 1 - options.dropout]


def _forms(q: Tensor, mask: Tensor | None, options: AttentionOptions) -> Iterator[tuple[_Form, Table]]:
    """The quick form, and then the careful one if that has flagged a NaN. Where the first gives none, the two agree."""
    has_nan = np.zeros(1, np.int64)
    for is_careful in (False, True):
        if has_nan[0] or not is_careful:
            yield _Form(q.dtype, None if mask is None else mask.dtype, options.dropout > 0, is_careful), Table(has_nan)


def forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: AttentionOptions) -> Tensor:
    """All have the same batch dimensions. q, k and v are float32 or float64, and the mask is that or bool."""
    v_depth, heads, queries = v.shape[-1], math.prod(q.shape[:-2]), q.shape[-2]
    q, k, v = map(_in_whole_tiles, (q, k, v))
    out = empty_like(q)  # Like stock's, the result has the layout of the queries.
    if out.stride(-1) != 1 or q.shape[-1] != v.shape[-1]:
        out = new_empty(q, (*q.shape[:-1], v.shape[-1]))
    parts = min(ceil_div(queries, _QUERIES), threads() // math.gcd(heads, threads()))
    arguments, work = _arguments(q, k, v, mask, options), heads * max(queries, 8) * k.shape[-2] * q.shape[-1] // 4
    for form, has_nan in _forms(q, mask, options):
        _forward(form)(heads * parts, work, has_nan, *arguments, *_heads(out), parts)
    return out if v_depth == v.shape[-1] else out[..., :v_depth].contiguous()


def backward(
    grad: Tensor,
    deltas: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: AttentionOptions,
    to_mask: bool,
) -> list[Tensor]:
    """The gradients of q, k, v and, if asked, the mask. `deltas` holds each query's sum of grad * output."""
    depths, heads = (q.shape[-1], k.shape[-1], v.shape[-1]), math.prod(q.shape[:-2])
    q, k, v, grad = map(_in_whole_tiles, (q, k, v, grad))
    results = [new_empty(x, x.shape) for x in (q, k, v)]
    to_scores = q.new_zeros((*q.shape[:-1], k.shape[-2])) if to_mask else None
    arguments = *_arguments(q, k, v, mask, options), *_heads(grad), deltas.contiguous(), *results, to_scores
    for form, has_nan in _forms(q, mask, options):
        _backward(form, to_mask)(heads, q.numel() * k.shape[-2], has_nan, *arguments)
    results = [each[..., :depth].contiguous() for each, depth in zip(results, depths, strict=True)]
    return results if to_scores is None else [*results, to_scores]
