"""Sums without any rounding but the last.

Terms are added into a long fixed-point number that spans every exponent, held as int64 limbs with 32-bit digits
(Kulisch's accumulator). Most never get there one by one: a block of terms is first cut, with vectors, into a few
slices of 50 bits that add exactly as integers (the extraction of Rump, Ogita and Oishi).
"""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.kernels.cpu.launch import Job, ceil_div, kernel, threads
from samebits.kernels.cpu.sums import across
from samebits.kernels.cpu.target import width_of
from samebits.kernels.lang.control import Span, Variable, as_long_as, blocks, branches, loop, spans, subroutine, when
from samebits.kernels.lang.graph import I128
from samebits.kernels.lang.memory import Pointer, stack_array
from samebits.kernels.lang.values import (
    BOOL,
    F64,
    I64,
    Value,
    any_of,
    at_least,
    at_most,
    constant,
    leading_zeros,
    where,
)
from samebits.kernels.maths.basic import is_finite

_BLOCK = 1024
_SLICE_BITS = 50
_MOST_SLICES = 4
_SHORT = 32  # Rows below this length are not worth slicing.
_DIGIT = (1 << 32) - 1
_TERMS_PER_TASK = 1 << 28  # A limb has room for twice as many digits, and more, before it must carry.
#: Significant bits, and the exponent of the smallest denormal.
_FORMATS = {torch.float64: (53, -1074), torch.float32: (24, -149), torch.bfloat16: (8, -133), torch.float16: (11, -24)}


class _Range(NamedTuple):
    """Limb i counts units of 2^(lowest + 32 i). Two more count the terms that were +inf and -inf; a NaN is both."""

    lowest: int
    limbs: int


def _range(dtype: torch.dtype, factors: int) -> _Range:
    low, high = (-1074, 1024) if dtype is torch.float64 else (-149 - 52, 128)
    return _Range(low * factors, (high - low) * factors // 32 + 7)


def _parts(x: Value) -> tuple[Value, Value]:
    """The signed integer and the exponent of a finite float64."""
    field = (x.bits() >> 52) & 0x7FF
    whole = (x.bits() & (1 << 52) - 1) | where(field == 0, 0, 1 << 52)
    return where(x.bits() < 0, -whole, whole), at_least(field, 1) - 1075


def _deposit(limbs: Pointer, whole: Value, position: Value) -> None:
    """Add whole * 2^position, for any int64."""
    shifted, first = whole.to(I128) << (position & 31).to(I128), position >> 5
    for digit in range(3):
        part = (shifted >> (32 * digit)).to(I64)
        limbs[first + digit] = limbs[first + digit] + (part if digit == 2 else part & _DIGIT)


def _count_special(limbs: Pointer, x: Value, span: _Range) -> None:
    limbs[span.limbs] = limbs[span.limbs] + (~(x < 0)).to(I64)
    limbs[span.limbs + 1] = limbs[span.limbs + 1] + (~(x > 0)).to(I64)


def _add(limbs: Pointer, x: Value, span: _Range) -> None:
    with when(x != 0):
        for finite in branches(is_finite(x)):
            if finite:
                whole, exponent = _parts(x)
                _deposit(limbs, whole, exponent - span.lowest)
            else:
                _count_special(limbs, x, span)


def _add_product(limbs: Pointer, a: Value, b: Value, span: _Range) -> None:
    for finite in branches(is_finite(a) & is_finite(b)):
        if finite:
            (x, x_exponent), (y, y_exponent) = _parts(a), _parts(b)
            product, position = x.to(I128) * y.to(I128), x_exponent + y_exponent - span.lowest
            _deposit(limbs, product.to(I64) & (1 << 53) - 1, position)
            _deposit(limbs, (product >> 53).to(I64), position + 53)
        else:
            _count_special(limbs, a * b, span)


def _add_block(limbs: Pointer, factors: list[Pointer], count: Value, span: _Range) -> None:
    width = 4 * width_of(torch.float64)
    rest, top = stack_array(torch.float64, _BLOCK), Variable(constant(0, F64, width))
    for part in spans(count, width):
        value = rest[Span(part.start, width)] = _term(factors, part)
        top.set(at_least(abs(value), top.get()))  # A NaN may be lost here, but it remains after every slice.
    exponent = Variable((across(top.get(), at_least).bits() >> 52) & 0x7FF)
    slices, remains, width = Variable(0), Variable(constant(1, BOOL)), width // 2
    with as_long_as(lambda: remains.get() & (slices.get() < _MOST_SLICES) & (exponent.get() < 2000)):
        field = at_least(exponent.get() + (53 - _SLICE_BITS), max(1, 1075 + span.lowest))
        shifter = ((field << 52) | (1 << 51)).viewed_as(F64)
        total, left = (Variable(constant(0, I64, width)) for _ in range(2))
        for start in loop(0, count, width):
            for each in factors:
                each.prefetch(start + _BLOCK)
            value = rest[Span(start, width)]
            shifted = value + shifter
            total.add(shifted.bits() - shifter.bits())
            rest[Span(start, width)] = value = value - (shifted - shifter)
            left.set(left.get() | value.bits())
        _deposit(limbs, across(total.get(), operator.add), field - (1075 + span.lowest))
        remains.set(any_of((left.get() << 1) != 0))
        slices.add(1)
        exponent.add(-_SLICE_BITS)
    with when(remains.get()):
        for i in loop(0, count):
            _add(limbs, rest[i], span)


def _term(factors: list[Pointer], part: Span) -> Value:
    """The product of two narrower floats is exact in float64."""
    return functools.reduce(operator.mul, [each[part].to(F64) for each in factors])


@subroutine
def _carry(limbs: Pointer, sign: Value, *, count: int) -> None:
    """Multiply by `sign`, and leave every limb but the last a digit."""
    carry = Variable(0)
    for i in loop(0, count - 1):
        value = limbs[i] * sign + carry.get()
        limbs[i] = value & _DIGIT
        carry.set(value >> 32)
    limbs[count - 1] = limbs[count - 1] * sign + carry.get()


def _rounded(limbs: Pointer, span: _Range, dtype: torch.dtype) -> Value:
    """To nearest, ties to even. The float64 that it returns is a number of the dtype, or overflows it."""
    precision, smallest = _FORMATS[dtype]
    _carry(limbs, 1, count=span.limbs)
    negative = limbs[span.limbs - 1] < 0
    with when(negative):
        _carry(limbs, -1, count=span.limbs)
    top, sticky = Variable(span.limbs - 1), Variable(0)
    with as_long_as(lambda: (top.get() > 2) & (limbs[top.get()] == 0)):
        top.add(-1)
    first = top.get() - 2
    for i in loop(0, first):
        sticky.set(sticky.get() | limbs[i])
    window = (sticky.get() != 0).to(I128)
    for digit in range(3):
        window = window | (limbs[first + digit].to(I128) << (32 * digit + 1))
    unit = first * 32 + (span.lowest - 1)
    length = 128 - leading_zeros(window).to(I64)
    exponent = at_least(unit + length - precision, smallest)
    dropped = at_most(exponent - unit, 120).to(I128)
    whole = (window + ((window.like(1) << (dropped - 1)) - 1) + ((window >> dropped) & 1)) >> dropped
    exponent = at_most(exponent, 1024)
    scales = [((half + 1023) << 52).viewed_as(F64) for half in (exponent >> 1, exponent - (exponent >> 1))]
    result = whole.to(I64).to(F64) * scales[0] * scales[1]
    up, down = limbs[span.limbs] != 0, limbs[span.limbs + 1] != 0
    return where(
        up, where(down, math.nan, result.like(math.inf)), where(down, -math.inf, where(negative, -result, result))
    )


def _clear(limbs: Pointer, span: _Range) -> None:
    for i in loop(0, span.limbs + 2):
        limbs[i] = 0


@kernel
def _sum(job: Job, dtype: torch.dtype, factors: int, in_parts: bool) -> None:
    """A task adds one range of terms. It rounds the result or, for part of a sum, leaves the limbs."""
    span = _range(dtype, factors)
    x, y, bounds, out = job.pointers(dtype, dtype, torch.int64, torch.int64 if in_parts else dtype)
    length, ranges = job.integers(2)
    limbs = stack_array(torch.int64, span.limbs + 2)
    for task in job.tasks():
        first, last = (task // ranges * length + bounds[task % ranges + end] for end in (0, 1))
        _clear(limbs, span)
        for start, count in blocks(first, last, _BLOCK):
            own = [x + start, y + start][:factors]
            if factors == 2 and dtype is torch.float64:
                for i in loop(start, start + count):
                    _add_product(limbs, x[i], y[i], span)
            else:
                for short in branches(count < _SHORT):
                    if short:
                        for i in loop(0, count):
                            _add(limbs, _term(own, Span(i, 1)), span)
                    else:
                        _add_block(limbs, own, count, span)
            with when((start - first + count) % _TERMS_PER_TASK == 0):
                _carry(limbs, 1, count=span.limbs)
        if in_parts:
            _carry(limbs, 1, count=span.limbs)
            for i in loop(0, span.limbs + 2):
                out[task * (span.limbs + 2) + i] = limbs[i]
        else:
            out[task] = _rounded(limbs, span, dtype)


@kernel
def _join(job: Job, dtype: torch.dtype, factors: int) -> None:
    span = _range(dtype, factors)
    parts, out = job.pointers(torch.int64, dtype)
    [count] = job.integers(1)
    limbs = stack_array(torch.int64, span.limbs + 2)
    for row in job.tasks():
        _clear(limbs, span)
        for part in loop(row * count, (row + 1) * count):
            for i in loop(0, span.limbs + 2):
                limbs[i] = limbs[i] + parts[part * (span.limbs + 2) + i]
        out[row] = _rounded(limbs, span, dtype)


def range_sums(x: Tensor, bounds: Tensor) -> Tensor:
    """For each row of a contiguous matrix, the sums between neighbouring bounds."""
    out = x.new_empty((len(x), len(bounds) - 1))
    _sum(x.dtype, 1, False)(out.numel(), x.numel() + 64 * out.numel(), x, None, bounds, out, x.shape[1], out.shape[1])
    return out


def row_sums(x: Tensor, y: Tensor | None = None) -> Tensor:
    """The sum of each row of a contiguous matrix, or of its products with another."""
    (rows, length), factors = x.shape, 1 if y is None else 2
    parts = max(1, min(ceil_div(threads(), max(rows, 1)), length // (16 * _BLOCK)))
    bounds = torch.tensor([length * part // parts for part in range(parts + 1)], device=x.device)
    out = x.new_empty(rows)
    limbs = out if parts == 1 else bounds.new_empty((rows, parts, _range(x.dtype, factors).limbs + 2))
    _sum(x.dtype, factors, parts > 1)(rows * parts, x.numel() + 64 * rows, x, y, bounds, limbs, length, parts)
    if parts > 1:
        _join(x.dtype, factors)(rows, 0, limbs, out, parts)
    return out
