"""Scalars and vectors, and the arithmetic on them."""

from __future__ import annotations

import math
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir

Type: TypeAlias = Any
Operand: TypeAlias = "Value | float"

BOOL, I8, I16, I32, I64, I128 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64, 128))
F32, F64 = ir.FloatType(), ir.DoubleType()

#: The builders of the functions being written, innermost last. Only the thread that holds the lock may write.
builders: list[Any] = []
writing = threading.Lock()


def emit() -> Any:
    return builders[-1]


def shaped(element: Type, width: int) -> Type:
    return element if width == 1 else ir.VectorType(element, width)


def bits_of(element: Type) -> int:
    return 32 if element == F32 else 64 if element == F64 else int(element.width)


def _binary(for_floats: str, for_integers: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        left, right = matched(other, self) if reflected else matched(self, other)
        return Value(getattr(emit(), for_floats if self.is_float else for_integers)(left.ir, right.ir))

    return method


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        left, right = matched(self, other)
        for_floats = emit().fcmp_unordered if symbol == "!=" else emit().fcmp_ordered
        return Value((for_floats if self.is_float else emit().icmp_signed)(symbol, left.ir, right.ir))

    return method


class Value:
    """A number or a vector of them in the kernel being written. Integers are signed, and wrap."""

    def __init__(self, instruction: Any) -> None:
        self.ir = instruction
        vector = isinstance(instruction.type, ir.VectorType)
        self.width: int = instruction.type.count if vector else 1
        self.element: Type = instruction.type.element if vector else instruction.type
        self.is_float = self.element in (F32, F64)

    __add__ = __radd__ = _binary("fadd", "add")
    __mul__ = __rmul__ = _binary("fmul", "mul")
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", True)
    __truediv__, __rtruediv__ = _binary("fdiv", ""), _binary("fdiv", "", True)
    __floordiv__ = _binary("", "udiv")  # Integer division and remainder are for indices, which are not negative.
    __mod__ = _binary("frem", "urem")  # For floats this is C's fmod, which is exact.
    __and__, __or__, __xor__ = _binary("", "and_"), _binary("", "or_"), _binary("", "xor")
    __lshift__, __rshift__, unsigned_shift = _binary("", "shl"), _binary("", "ashr"), _binary("", "lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__ = _comparison("==")  # type: ignore[assignment]
    __ne__ = _comparison("!=")  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only when the kernel runs: use where() or when()")

    def __neg__(self) -> Value:
        return Value(emit().fneg(self.ir)) if self.is_float else Value(emit().sub(self.like(0).ir, self.ir))

    def __invert__(self) -> Value:
        return Value(emit().not_(self.ir))

    def __abs__(self) -> Value:
        return intrinsic("fabs", self) if self.is_float else where(self < 0, -self, self)

    @property
    def bit_width(self) -> int:
        """The bits of one element."""
        return bits_of(self.element)

    def like(self, number: float) -> Value:
        return constant(number, self.element, self.width)

    def to(self, element: Type) -> Value:
        """The same number in another type. A float must be within the range of an integer type."""
        if element == self.element:
            return self
        wider, to_float = bits_of(element) > self.bit_width, element in (F32, F64)
        if self.is_float:
            name = ("fpext" if wider else "fptrunc") if to_float else "fptosi"
        elif self.element == BOOL:
            name = "uitofp" if to_float else "zext"
        else:
            name = "sitofp" if to_float else "sext" if wider else "trunc"
        return Value(getattr(emit(), name)(self.ir, shaped(element, self.width)))

    def unsigned_to(self, element: Type) -> Value:
        return Value(emit().zext(self.ir, shaped(element, self.width)))

    def viewed_as(self, element: Type) -> Value:
        return Value(emit().bitcast(self.ir, shaped(element, self.width)))

    def bits(self) -> Value:
        return self.viewed_as(ir.IntType(self.bit_width))

    def spread(self, width: int) -> Value:
        if width == self.width:
            return self
        first = Value(emit().insert_element(shaped(self.element, width)(ir.Undefined), self.ir, I32(0)))
        return shuffle(first, first, [0] * width)

    def at(self, index: Operand) -> Value:
        """One element of a vector."""
        return self if self.width == 1 else Value(emit().extract_element(self.ir, integer(index).ir))


def constant(number: float, element: Type, width: int = 1) -> Value:
    if element == F32:  # llvmlite cannot print a number that overflows.
        number = struct.unpack("f", struct.pack("f", number))[0] if abs(number) < 3.5e38 else number * math.inf
    scalar = element(float(number) if element in (F32, F64) else int(number))
    return Value(scalar if width == 1 else shaped(element, width)([scalar] * width))


def integer(operand: Operand) -> Value:
    return operand if isinstance(operand, Value) else constant(operand, I64)


def matched(*operands: Operand) -> list[Value]:
    """The operands in one type: Python numbers become constants, and scalars are spread over a vector."""
    values = [each for each in operands if isinstance(each, Value)]
    element, width = values[0].element if values else I64, max((each.width for each in values), default=1)
    if any(each.element != element for each in values):
        raise TypeError(f"operands of different types: {[str(each.element) for each in values]}")
    return [each.spread(width) if isinstance(each, Value) else constant(each, element, width) for each in operands]


def call(name: str, result: Type, *arguments: Any) -> Any:
    """Call a function of LLVM or of the C library, on raw IR values."""
    module = emit().module
    signature = ir.FunctionType(result, [each.type for each in arguments])
    return emit().call(module.globals.get(name) or ir.Function(module, signature, name), arguments)


def suffix(kind: Type) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{suffix(kind.element)}"
    return f"{'f' if kind in (F32, F64) else 'i'}{bits_of(kind)}"


def intrinsic(name: str, *operands: Operand) -> Value:
    return Value(emit().intrinsic(name, *(each.ir for each in matched(*operands))))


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
    return Value(emit().select(condition.ir, a.spread(width).ir, b.spread(width).ir))


def at_most(x: Value, limit: Operand) -> Value:
    """A NaN in `x` stays, and one in `limit` is ignored."""
    return where(x > limit, limit, x)


def at_least(x: Value, limit: Operand) -> Value:
    return where(x < limit, limit, x)


def any_of(condition: Value) -> Value:
    """Whether it holds at any position."""
    return Value(emit().any_of(condition.ir))


def looked_up(name: str, numbers: Sequence[float], index: Value) -> Value:
    """From constant float64 data. The index must lie within it."""
    return Value(emit().looked_up(name, numbers, index.ir))


def shuffle(a: Value, b: Value, picks: Sequence[int]) -> Value:
    return Value(emit().shuffle_vector(a.ir, b.ir, ir.VectorType(I32, len(picks))(list(picks))))


def joined(parts: Sequence[Value]) -> Value:
    """Scalars, or a power of two of equal vectors, end to end."""
    if len(parts) == 1:
        return parts[0]
    if parts[0].width == 1:
        vector = shaped(parts[0].element, len(parts))(ir.Undefined)
        for index, part in enumerate(parts):
            vector = emit().insert_element(vector, part.ir, I32(index))
        return Value(vector)
    low, high = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return shuffle(low, high, range(2 * low.width))


def vector_positions(width: int, element: Type = I64) -> Value:
    """The vector 0, 1, 2 and so on."""
    return constant(0, element) if width == 1 else Value(shaped(element, width)(list(range(width))))


def mask_below(count: Value, width: int) -> Value:
    """True at the first `count` positions."""
    return vector_positions(width, I32) < count.to(I32)
