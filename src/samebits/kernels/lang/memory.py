"""Reading and writing tensors. The 16-bit floats are converted with integer code, which every target has."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from samebits.kernels.lang.control import Span, loop
from samebits.kernels.lang.graph import ADDRESS, F32, F64, I8, I16, I32, I64, Term, Type, compute, do
from samebits.kernels.lang.values import (
    Operand,
    Value,
    at_least,
    at_most,
    constant,
    integer,
    joined,
    mask_below,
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

    def __init__(self, address: Term, dtype: torch.dtype) -> None:
        self.term, self.dtype, self._stored = address, dtype, STORED_AS[dtype]
        self.element: Type = STORED_AS[working_dtype(dtype)] if dtype.is_floating_point else self._stored

    def at(self, address: Term) -> Pointer:
        return Pointer(address, self.dtype)

    def __add__(self, offset: Operand) -> Pointer:
        return self.at(compute("offset", ADDRESS, self.term, integer(offset).term, detail=self._stored))

    def __getitem__(self, place: Span | Operand) -> Value:
        return widened(self.dtype, self._load(place if isinstance(place, Span) else Span(place, 1)))

    def __setitem__(self, place: Span | Operand, value: Operand) -> None:
        span = place if isinstance(place, Span) else Span(place, 1)
        value = value if isinstance(value, Value) else constant(value, self.element)
        raw = narrowed(self.dtype, value.spread(span.width).to(self.element))
        do("store", raw.term, *self._place(span))

    def gather(self, offsets: Sequence[Operand]) -> Value:
        return widened(self.dtype, joined([self._load(Span(offset, 1)) for offset in offsets]))

    def strided(self, span: Span, stride: Value) -> Value:
        positions = [integer(i) if span.count is None else at_most(span.count - 1, i) for i in range(span.width)]
        return (self + span.start * stride).gather([position * stride for position in positions])

    def scatter(self, span: Span, stride: Value, value: Value) -> None:
        for position in loop(0, span.width if span.count is None else span.count):
            self[(span.start + position) * stride] = value.at(position)

    def prefetch(self, offset: Operand) -> None:
        do("prefetch", (self + offset).term)

    def add_atomically(self, value: Value, ordering: str = "monotonic") -> Value:
        """To the first element. Returns what that was."""
        return Value(compute("atomic add", value.term.type, self.term, value.term, detail=ordering))

    def _place(self, span: Span) -> list[Term]:
        return [(self + span.start).term, *([] if span.count is None else [mask_below(span.count, span.width).term])]

    def _load(self, span: Span) -> Value:
        return Value(compute("load", self._stored.shaped(span.width), *self._place(span)))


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


def rounded(dtype: torch.dtype, x: Value) -> Value:
    """What would be read back from a tensor of this float dtype."""
    return widened(dtype, narrowed(dtype, x.to(STORED_AS[working_dtype(dtype)])))


def canonical(x: Value) -> Value:
    """Processors make NaNs with different signs and payloads. Results hold only one NaN.

    The test is on the bits: LLVM takes all NaNs for one, and drops a test of `x != x` after a square root.
    """
    if not x.is_float:
        return x
    magnitude = x.bits() & (2 ** (x.bit_width - 1) - 1)
    return where(magnitude > x.like(math.inf).bits(), x.like(math.nan).bits(), x.bits()).viewed_as(x.element)


def stack_array(dtype: torch.dtype, count: int) -> Pointer:
    return Pointer(compute("variable", ADDRESS, detail=(STORED_AS[dtype], count)), dtype)
