"""Reductions and scans."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from samebits import devices
from samebits.kernels.broadcasting import as_bits
from samebits.kernels.cuda.source import function_of, raw, reader, storer, to_memory
from samebits.kernels.lang.memory import STORED_AS, widened
from samebits.kernels.lang.values import F64, I64
from samebits.kernels.monoids import ADD, Monoid
from samebits.kernels.numerics import SUM_ACCUMULATORS, SUM_BLOCK
from samebits.kernels.operands import require_float
from samebits.kernels.passes import Finish, Term, as_it_is, itself, passes

_FOLDS, _SCANS = 16, 128  # For each program.


@triton.jit(do_not_specialize=["parameter"])
def _fold(
    x: tensor, out: tensor, parameter: tl.int64, count: tensor, length: tensor, block: tensor, blocks: tensor,
    inner: tensor, term: constexpr, combine: constexpr, finish: constexpr, identity: constexpr, FOLDS: constexpr,
    WIDTH: constexpr,
) -> None:  # fmt: skip
    output, slot = tl.program_id(0).to(tl.int64) * FOLDS + tl.arange(0, FOLDS), tl.arange(0, WIDTH)[None, :]
    start = output // inner % blocks * block
    first = x + ((output // inner // blocks * length + start) * inner + output % inner)
    depth = tl.where(output < count, tl.minimum(length - start, block), 0)
    nothing = tl.full((FOLDS, WIDTH), identity, tl.int64).to(tl.float64, bitcast=True)
    accumulators = nothing
    for step in range(0, block, WIDTH):
        row = (step + slot).to(tl.int64)
        inside = row < depth[:, None]
        terms = term(tl.load(first[:, None] + row * inner, inside, 0))
        accumulators = combine(accumulators, tl.where(inside, terms, nothing))
    bits = accumulators.to(tl.int64, bitcast=True)
    total = tl.sum(tl.where(slot == 0, bits, 0), 1).to(tl.float64, bitcast=True)
    for number in tl.static_range(1, WIDTH):
        total = combine(total, tl.sum(tl.where(slot == number, bits, 0), 1).to(tl.float64, bitcast=True))
    tl.store(out + output, finish(total, tl.cast(parameter, tl.int64)), output < count)


@functools.cache
def _parts(source: torch.dtype, target: torch.dtype, monoid: Monoid, term: Term, finish: Finish) -> tuple[Any, ...]:
    return (
        function_of(lambda x: term(widened(source, x).to(F64)), STORED_AS[source]),
        function_of(monoid.combine, F64, F64),
        function_of(lambda total, bits: to_memory(target, finish(total, bits.viewed_as(F64))), F64, I64),
        as_bits(monoid.identity),
    )


def _pass(x: Tensor, out: Tensor, sizes: tuple[int, ...], parameter: float, *formulas: Any) -> Tensor:
    arguments = raw(x), raw(out), as_bits(parameter), out.numel(), *sizes, *_parts(x.dtype, out.dtype, *formulas)
    devices.launch(_fold, x.device, triton.cdiv(out.numel(), _FOLDS), *arguments, _FOLDS, SUM_ACCUMULATORS)
    return out


def reduce(
    x: Tensor, axes: tuple[int, ...], keepdim: bool, dtype: torch.dtype, monoid: Monoid, term: Term, finish: Finish,
    parameter: float,
) -> Tensor:  # fmt: skip
    """As `cpu.reduce.reduce`."""
    require_float(dtype)
    shape, found = passes(x.shape, axes, keepdim)
    for number, (outer, length, blocks, inner) in enumerate(found, 1):
        last = number == len(found)
        out = x.new_empty(shape if last else [outer * blocks * inner], dtype=dtype if last else torch.float64)
        sizes = length, min(length, SUM_BLOCK), blocks, inner
        x, term = _pass(x, out, sizes, parameter, monoid, term, finish if last else as_it_is), itself
    return x


def fold(x: Tensor, term: Term = itself) -> Tensor:
    """The float64 sums along the last dimension, which is not cut into blocks."""
    out, length = x.new_empty(x.shape[:-1], dtype=torch.float64), x.shape[-1]
    return _pass(x.contiguous(), out, (length, length, 1, 1), 0, ADD, term, as_it_is)


@triton.jit
def _scan(
    x: tensor, out: tensor, count: tensor, length: tensor, inner: tensor, read: constexpr, combine: constexpr,
    store: constexpr, identity: constexpr, ONLY_LAST: constexpr, SCANS: constexpr,
) -> None:  # fmt: skip
    scan = tl.program_id(0).to(tl.int64) * SCANS + tl.arange(0, SCANS)
    place, inside = scan // inner * length * inner + scan % inner, scan < count
    total = tl.full((SCANS,), identity, tl.int64).to(tl.float64, bitcast=True)
    for _ in range(length):
        total = combine(total, read(tl.load(x + place, inside, 0)))
        if not ONLY_LAST:
            tl.store(out + place, store(total), inside)
        place += inner
    if ONLY_LAST:
        tl.store(out + scan, store(total), inside)


def _in_order(x: Tensor, out: Tensor, dim: int, monoid: Monoid, only_last: bool) -> Tensor:
    shape = x.shape or (1,)
    inner = math.prod(shape[dim + 1 :])
    count = math.prod(shape[:dim]) * inner
    parts = reader(x.dtype, F64), function_of(monoid.combine, F64, F64), storer(out.dtype, F64)
    arguments = raw(x.contiguous()), raw(out), count, shape[dim], inner, *parts, as_bits(monoid.identity)
    devices.launch(_scan, x.device, triton.cdiv(count, _SCANS), *arguments, only_last, _SCANS)
    return out


def scan(x: Tensor, dim: int, monoid: Monoid) -> Tensor:
    """As `cpu.reduce.scan`."""
    require_float(x.dtype)
    return _in_order(x, x.new_empty(x.shape), dim, monoid, False)


def sum_in_order(x: Tensor) -> Tensor:
    """Along the first dimension, in float64."""
    return _in_order(x, x.new_empty(x.shape[1:], dtype=torch.float64), 0, ADD, True)
