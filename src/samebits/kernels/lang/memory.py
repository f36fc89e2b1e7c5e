"""Reading and writing tensors. The 16-bit floats are converted with integer code, which every target has."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from llvmlite import ir

from samebits.kernels.lang.control import Span, loop
from samebits.kernels.lang.values import (
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    Operand,
    Type,
    Value,
    at_least,
    at_most,
    call,
    constant,
    emit,
    integer,
    joined,
    mask_below,
    shaped,
    suffix,
    where,
)

STORED_AS: dict[torch.dtype, Type] = {
    torch.float64: F64,
    torch.float32: F32,
    torch.bfloat16: I16,
    torch.float16: I16,
    torch.int64: I64,
    torch.int32: I32,
    torch.int16: I16,
    torch.int8: I8,
    torch.uint8: I8,
    torch.bool: I8,
}


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The precision in which values of this dtype are computed."""
    return dtype if dtype is torch.float64 else torch.float32


class Pointer:
    """`pointer[i]` is an element and `pointer[span]` a vector, whose missing elements read as zero."""

    def __init__(self, address: Any, dtype: torch.dtype) -> None:
        self.ir, self.dtype, self._stored = address, dtype, STORED_AS[dtype]
        self.element: Type = STORED_AS[working_dtype(dtype)] if dtype.is_floating_point else self._stored

    def at(self, address: Any) -> Pointer:
        return Pointer(address, self.dtype)

    def __add__(self, offset: Operand) -> Pointer:
        return self.at(emit().gep(self.ir, [integer(offset).ir], source_etype=self._stored))

    def __getitem__(self, place: Span | Operand) -> Value:
        return widened(self.dtype, self._load(place if isinstance(place, Span) else Span(place, 1)))

    def __setitem__(self, place: Span | Operand, value: Operand) -> None:
        span = place if isinstance(place, Span) else Span(place, 1)
        value = value if isinstance(value, Value) else constant(value, self.element)
        raw, address = narrowed(self.dtype, value.spread(span.width).to(self.element)).ir, (self + span.start).ir
        if span.count is None:
            emit().store(raw, address, align=self.dtype.itemsize)
        else:
            name, mask = f"llvm.masked.store.{suffix(raw.type)}.p0", mask_below(span.count, span.width)
            call(name, ir.VoidType(), raw, address, I32(self.dtype.itemsize), mask.ir)

    def gather(self, offsets: Sequence[Operand]) -> Value:
        return widened(self.dtype, joined([self._load(Span(offset, 1)) for offset in offsets]))

    def strided(self, span: Span, stride: Value) -> Value:
        positions = [integer(i) if span.count is None else at_most(span.count - 1, i) for i in range(span.width)]
        return (self + span.start * stride).gather([position * stride for position in positions])

    def scatter(self, span: Span, stride: Value, value: Value) -> None:
        for position in loop(0, span.width if span.count is None else span.count):
            self[(span.start + position) * stride] = value.at(position)

    def prefetch(self, offset: Operand) -> None:
        call("llvm.prefetch.p0", ir.VoidType(), (self + offset).ir, I32(0), I32(3), I32(1))

    def _load(self, span: Span) -> Value:
        kind, address = shaped(self._stored, span.width), (self + span.start).ir
        if span.count is None:
            return Value(emit().load(address, typ=kind, align=self.dtype.itemsize))
        name, mask = f"llvm.masked.load.{suffix(kind)}.p0", mask_below(span.count, span.width)
        return Value(call(name, kind, address, I32(self.dtype.itemsize), mask.ir, kind(None)))


def widened(dtype: torch.dtype, raw: Value) -> Value:
    if dtype is torch.bfloat16:
        return (raw.unsigned_to(I32) << 16).viewed_as(F32)
    if dtype is torch.float16:
        bits = raw.unsigned_to(I32)
        moved = (bits & 0x7FFF) << 13
        magnitude = where(moved >= 0x7C00 << 13, moved | 0x7F800000, (moved.viewed_as(F32) * 2.0**112).bits())
        return (magnitude | ((bits & 0x8000) << 16)).viewed_as(F32)
    return raw.unsigned_to(I16) if dtype is torch.uint8 else raw


def narrowed(dtype: torch.dtype, value: Value) -> Value:
    if dtype is torch.bfloat16:
        bits = value.bits()
        return where(value != value, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(I16)
    if dtype is torch.float16:
        magnitude = at_most(abs(value), 65536.0)
        shifter = at_least((magnitude.bits() & 0x7F800000).viewed_as(F32), 2.0**-14) * 2.0**13
        bits = (((magnitude + shifter) - shifter) * 2.0**-112).bits() >> 13
        return where(value != value, 0x7E00, bits | ((value.bits() >> 16) & 0x8000)).to(I16)
    return value


def canonical(x: Value) -> Value:
    """Processors make NaNs with different signs and payloads. Results hold only one NaN.

    The test is on the bits: LLVM takes all NaNs for one, and drops a test of `x != x` after a square root.
    """
    if not x.is_float:
        return x
    magnitude = x.bits() & (2 ** (x.bit_width - 1) - 1)
    return where(magnitude > x.like(math.inf).bits(), x.like(math.nan).bits(), x.bits()).viewed_as(x.element)


def stack_array(dtype: torch.dtype, count: int) -> Pointer:
    return Pointer(emit().on_stack(STORED_AS[dtype], count), dtype)
