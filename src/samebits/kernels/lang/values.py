"""Scalars and vectors, and the arithmetic on them."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from samebits.kernels.lang.graph import BOOL as BOOL
from samebits.kernels.lang.graph import F32 as F32
from samebits.kernels.lang.graph import F64 as F64
from samebits.kernels.lang.graph import I32 as I32
from samebits.kernels.lang.graph import I64 as I64
from samebits.kernels.lang.graph import Constant, ElementOp, Graph, Term, compute, traced
from samebits.kernels.lang.graph import Type as Type

Operand: TypeAlias = "Value | float"


def _binary(op: ElementOp, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        left, right = matched(other, self) if reflected else matched(self, other)
        return Value(compute(op, left.term.type, left.term, right.term))

    return method


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        left, right = matched(self, other)
        return Value(compute("compare", BOOL.shaped(left.width), left.term, right.term, detail=symbol))

    return method


class Value:
    """A number or a vector of them in the kernel being written. Integers are signed, and wrap."""

    def __init__(self, term: Term) -> None:
        self.term, self.width, self.element = term, term.type.width, term.type.shaped(1)

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __floordiv__ = _binary("div")  # Integer division and remainder are for indices, which are not negative.
    __mod__ = _binary("rem")  # For floats this is C's fmod, which is exact.
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__, unsigned_shift = _binary("shl"), _binary("ashr"), _binary("lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__ = _comparison("==")  # type: ignore[assignment]
    __ne__ = _comparison("!=")  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only when the kernel runs: use where() or when()")

    def __neg__(self) -> Value:
        return Value(compute("neg", self.term.type, self.term)) if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return intrinsic("fabs", self) if self.is_float else where(self < 0, -self, self)

    @property
    def is_float(self) -> bool:
        return self.element.kind == "float"

    @property
    def bit_width(self) -> int:
        """The bits of one element."""
        return self.element.bits

    def like(self, number: float) -> Value:
        return constant(number, self.element, self.width)

    def to(self, element: Type) -> Value:
        """The same number in another type. A float must be within the range of an integer type."""
        return self if element == self.element else Value(compute("convert", element.shaped(self.width), self.term))

    def unsigned_to(self, element: Type) -> Value:
        return Value(compute("extend", element.shaped(self.width), self.term))

    def viewed_as(self, element: Type) -> Value:
        return self if element == self.element else Value(compute("view", element.shaped(self.width), self.term))

    def bits(self) -> Value:
        return self.viewed_as(Type("int", self.bit_width))

    def spread(self, width: int) -> Value:
        if width == self.width:
            return self
        first = _inserted(constant(0, self.element, width), self, 0)
        return shuffle(first, first, [0] * width)

    def at(self, index: Operand) -> Value:
        """One element of a vector."""
        return self if self.width == 1 else Value(compute("extract", self.element, self.term, integer(index).term))


@functools.cache
def graph_of(formula: Callable[..., Any], *types: Type) -> Graph:
    """The formula takes values of these types, and returns one value or several."""

    def on_terms(*terms: Term) -> list[Term]:
        results = formula(*map(Value, terms))
        return [each.term for each in ([results] if isinstance(results, Value) else results)]

    return traced(on_terms, types)


def _bits(number: float, element: Type) -> int:
    if element == F32:
        fits = abs(number) < 2.0**128 - 2.0**103 or number != number
        return int(struct.unpack("i", struct.pack("f", number if fits else number * math.inf))[0])
    if element == F64:
        return int(struct.unpack("q", struct.pack("d", number))[0])
    half = 0 if element == BOOL else 1 << element.bits - 1
    return (int(number) + half) % (1 << element.bits) - half


def constant(number: float, element: Type, width: int = 1) -> Value:
    return Value(Constant(element.shaped(width), (_bits(number, element),) * width))


def integer(operand: Operand) -> Value:
    return operand if isinstance(operand, Value) else constant(operand, I64)


def matched(*operands: Operand) -> list[Value]:
    """The operands in one type: Python numbers become constants, and scalars are spread over a vector."""
    values = [each for each in operands if isinstance(each, Value)]
    element, width = values[0].element if values else I64, max((each.width for each in values), default=1)
    if any(each.element != element for each in values):
        raise TypeError(f"operands of different types: {[str(each.element) for each in values]}")
    return [each.spread(width) if isinstance(each, Value) else constant(each, element, width) for each in operands]


def intrinsic(name: str, *operands: Operand) -> Value:
    terms = [each.term for each in matched(*operands)]
    return Value(compute("intrinsic", terms[0].type, *terms, detail=name))


def leading_zeros(x: Value) -> Value:
    return Value(compute("intrinsic", x.term.type, x.term, constant(0, BOOL).term, detail="ctlz"))


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """a * b + c, rounded once. A processor without the instruction calls the C library, which rounds alike."""
    return intrinsic("fma", a, b, c)


def sqrt(x: Value) -> Value:
    return intrinsic("sqrt", x)


def rint(x: Value) -> Value:
    return intrinsic("rint", x)


def floor(x: Value) -> Value:
    return intrinsic("floor", x)


def trunc(x: Value) -> Value:
    return intrinsic("trunc", x)


def copysign(magnitude: Operand, sign: Value) -> Value:
    return intrinsic("copysign", magnitude, sign)


def where(condition: Value, then: Operand, otherwise: Operand) -> Value:
    a, b = matched(then, otherwise)
    width = max(a.width, condition.width)
    return Value(compute("select", a.element.shaped(width), condition.term, a.spread(width).term, b.spread(width).term))


def at_most(x: Value, limit: Operand) -> Value:
    """A NaN in `x` stays, and one in `limit` is ignored."""
    return where(x > limit, limit, x)


def at_least(x: Value, limit: Operand) -> Value:
    return where(x < limit, limit, x)


def any_of(condition: Value) -> Value:
    """Whether it holds at any position."""
    return Value(compute("any", BOOL, condition.term))


def looked_up(name: str, numbers: Sequence[float], index: Value) -> Value:
    """From constant float64 data. The index must lie within it."""
    return Value(compute("look up", F64.shaped(index.width), index.term, detail=(name, tuple(numbers))))


def shuffle(a: Value, b: Value, picks: Sequence[int]) -> Value:
    mask = Constant(I32.shaped(len(picks)), tuple(picks))
    return Value(compute("shuffle", a.element.shaped(len(picks)), a.term, b.term, mask))


def _inserted(vector: Value, element: Value, index: int) -> Value:
    return Value(compute("insert", vector.term.type, vector.term, element.term, integer(index).term))


def joined(parts: Sequence[Value]) -> Value:
    """Scalars, or a power of two of equal vectors, end to end."""
    if len(parts) == 1:
        return parts[0]
    if parts[0].width == 1:
        vector = constant(0, parts[0].element, len(parts))
        for index, part in enumerate(parts):
            vector = _inserted(vector, part, index)
        return vector
    low, high = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return shuffle(low, high, range(2 * low.width))


def vector_positions(width: int, element: Type = I64) -> Value:
    """The vector 0, 1, 2 and so on."""
    return Value(Constant(element.shaped(width), tuple(range(width))))


def mask_below(count: Value, width: int) -> Value:
    """True at the first `count` positions."""
    return vector_positions(width, I32) < count.to(I32)
