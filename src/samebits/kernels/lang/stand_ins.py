"""Instructions that LLVM has, and that Triton lacks or computes inexactly."""

from __future__ import annotations

import math
from collections.abc import Callable

from samebits.kernels.lang.control import Variable, as_long_as
from samebits.kernels.lang.graph import Node
from samebits.kernels.lang.values import F64, Value, any_of, at_least, floor, fma, where

_QUOTIENT_BITS = 50


def _sign_bit(x: Value) -> int:
    return -(1 << x.bit_width - 1)


def _negated(x: Value) -> Value:
    """By the sign bit, so that it holds for zeros too."""
    return (x.bits() ^ _sign_bit(x)).viewed_as(x.element)


def _absolute(x: Value) -> Value:
    return (x.bits() & ~_sign_bit(x)).viewed_as(x.element)


def _copysign(magnitude: Value, sign: Value) -> Value:
    return (_absolute(magnitude).bits() | (sign.bits() & _sign_bit(sign))).viewed_as(sign.element)


def _rint(x: Value) -> Value:
    whole_from = 2.0 ** (23 if x.bit_width == 32 else 52)
    return where(abs(x) < whole_from, _copysign((abs(x) + whole_from) - whole_from, x), x)


def _funnel_shift(high: Value, low: Value, count: Value) -> Value:
    """For a count between 0 and the width, both excluded."""
    return (high << count) | low.unsigned_shift(high.bit_width - count)


def _fmod(x: Value, y: Value) -> Value:
    """Long division, 50 bits at a time. With a quotient below 2^52, each remainder is exact."""
    a, b = abs(x).to(F64), abs(y).to(F64)
    defined = (a < math.inf) & (b > 0)
    rest, b = Variable(where(defined, a, 0)), where(defined, b, 1)
    with as_long_as(lambda: any_of(rest.get() >= b)):
        r = rest.get()
        step = where(r >= b * 2.0**52, b * 2.0**52, b)  # A denormal's exponent would understate the quotient.
        gap = at_least((r.bits() >> 52) - (step.bits() >> 52) - _QUOTIENT_BITS, 0)
        for part in (gap >> 1, gap - (gap >> 1)):
            step = step * ((part + 1023) << 52).viewed_as(F64)
        left = fma(-floor(r / step), step, r)
        rest.set(where(r >= b, where(left < 0, left + step, left), r))
    return where(defined, _copysign(rest.get().to(x.element), x), math.nan)


_STAND_INS: dict[str, Callable[..., Value]] = {
    "neg": _negated,
    "rem": _fmod,
    "fabs": _absolute,
    "copysign": _copysign,
    "rint": _rint,
    "trunc": lambda x: _copysign(floor(abs(x)), x),
    "fshl": _funnel_shift,
}


def for_node(node: Node) -> Callable[..., Value] | None:
    """The formula that takes its place, if it needs one."""
    if node.op == "intrinsic":
        return _STAND_INS.get(node.detail)
    return _STAND_INS.get(node.op) if node.operands[0].type.kind == "float" else None
