"""Attention, a block of queries at a time, from matrix products, softmax and elementwise formulas.

The chains over the queries continue from block to block, so the size of a block changes no bit. For 16-bit operands
the weights are rounded to that dtype, and the products run on the tensor cores, but for the forward sum over the keys:
padding must not change that.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from samebits.kernels import backend
from samebits.kernels.broadcasting import Bits, Formula
from samebits.kernels.cuda import softmax
from samebits.kernels.cuda.elementwise import elementwise
from samebits.kernels.cuda.source import element_of
from samebits.kernels.lang.values import I64, Value, where
from samebits.kernels.maths.random import happens
from samebits.kernels.operands import AttentionOptions
from samebits.kernels.parts import in_whole

_MOST_SCORES = 1 << 25
_QUERIES = 64  # A block has a multiple of these, which is one step of the tensor cores.


def _added(score: Value, scale: Value, mask: Value, visible: Value) -> Value:
    return where((visible == 0) | (mask == -math.inf), -math.inf, score * scale + mask)


def _chosen(score: Value, scale: Value, mask: Value, visible: Value) -> Value:
    return where((visible == 0) | (mask == 0), -math.inf, score * scale)


def _dropped(value: Value, *dropout: Value) -> Value:
    if not dropout:
        return value
    key, row, column, kept = dropout
    return where(happens(key, (row + column).to(I64), kept), value / kept, 0)


def _reciprocal(total: Value) -> Value:
    return where(total == 0, 0, 1 / total)


def _probability(e: Value, factor: Value, *dropout: Value) -> Value:
    return _dropped(where(e == 0, 0, e * factor), *dropout)


def _to_score(e: Value, factor: Value, to_p: Value, delta: Value, *dropout: Value) -> Value:
    return where(e == 0, 0, e * factor * (_dropped(to_p, *dropout) - delta))


@functools.cache
def _rounding_to(dtype: torch.dtype) -> Formula:
    return lambda total, factor: (total * factor).to(element_of(dtype)) + 0.0


def _store(out: Tensor, sums: Tensor, factor: Any) -> Tensor:
    factor = factor.view(*out.shape[:-1], 1) if isinstance(factor, Tensor) else factor
    return elementwise(_rounding_to(out.dtype), sums.view(out.shape), factor, dtype=torch.float64, into=out)


def _heads(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])


def _sums_like(x: Tensor, *shape: int) -> Tensor:
    return x.new_zeros(shape, dtype=torch.float32 if x.dtype.itemsize == 2 else torch.float64)


def _blocks(
    q: Tensor, k: Tensor, mask: Tensor | None, options: AttentionOptions
) -> Iterator[tuple[slice, Tensor, Callable[..., Tensor]]]:
    """For each block: its queries, the reciprocals of its denominators, and a function that makes weights.

    That function gives its formula the exponentials, its other arguments, and what `_dropped` needs.
    """
    (heads, queries, _), keys = q.shape, k.shape[1]
    counting = functools.partial(torch.arange, device=q.device)
    height = max(1, _MOST_SCORES // (heads * keys * _QUERIES or 1)) * _QUERIES
    for first in range(0, queries if heads * keys else 0, height):
        rows, own = slice(first, first + height), counting(first, min(first + height, queries))[:, None]
        scores, part = backend.uncut_product(q[:, rows], k.mT), None if mask is None else mask[..., rows, :]
        shaped = scores if part is None else scores.view(part.shape)
        visible = counting(keys) <= own if options.causal else 1
        formula = _added if part is not None and part.is_floating_point() else _chosen
        elementwise(
            formula, shaped, options.scale, 1 if part is None else part, visible, dtype=scores.dtype, into=shaped
        )
        e, totals = softmax.exponentials(scores)
        dropout: tuple[Any, ...] = ()
        if options.dropout:
            starts = (in_whole(counting(heads), *options.heads)[:, None, None] * queries + own) * keys
            dropout = Bits(options.key), starts, counting(keys), 1 - options.dropout
        yield rows, elementwise(_reciprocal, totals), functools.partial(_weights, q.dtype, e, dropout)


def _weights(dtype: torch.dtype, e: Tensor, dropout: tuple[Any, ...], formula: Formula, *others: Tensor) -> Tensor:
    out = torch.empty_like(e, dtype=dtype if dtype.itemsize == 2 else torch.float64)
    return elementwise(formula, e, *others, *dropout, dtype=torch.float64, into=out)


def forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: AttentionOptions) -> Tensor:
    like_q = q.shape[-1] == v.shape[-1] and q.stride(-1) == 1
    out = torch.zeros_like(q) if like_q else q.new_zeros((*q.shape[:-1], v.shape[-1]))
    q, k, v = map(_heads, (q, k, v))
    for rows, factors, weights in _blocks(q, k, mask, options):
        sums = backend.continue_in_order(_sums_like(q, *factors.shape[:2], v.shape[-1]), weights(_dropped), v)
        _store(out[..., rows, :], sums, factors)
    return out


def backward(
    grad: Tensor, deltas: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: AttentionOptions,
    to_mask: bool,
) -> list[Tensor]:  # fmt: skip
    results = [x.new_zeros(x.shape) for x in (q, k, v)]
    if to_mask:
        results.append(q.new_zeros((*q.shape[:-1], k.shape[-2])))
    q, k, v, grad, deltas = map(_heads, (q, k, v, grad, deltas[..., None]))
    to_k, to_v = _sums_like(k, *k.shape), _sums_like(v, *v.shape)
    for rows, factors, weights in _blocks(q, k, mask, options):
        to_scores = weights(_to_score, factors, backend.uncut_product(grad[:, rows], v.mT), deltas[:, rows])
        to_q = backend.continue_chains(_sums_like(q, *q[:, rows].shape), to_scores, k)
        _store(results[0][..., rows, :], to_q, options.scale)
        backend.continue_chains(to_k, to_scores.mT, q[:, rows])
        backend.continue_chains(to_v, weights(_probability, factors).mT, grad[:, rows])
        if to_mask:
            _store(results[3][..., rows, :], to_scores, 1)
    _store(results[1], to_k, options.scale)
    _store(results[2], to_v, 1)
    return results
