"""Building blocks: polynomials, error-free sums, and comparisons that order the two zeros."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from samebits.kernels.lang.values import F64, Operand, Value, fma, matched, where


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule with fused multiply-adds. The constant term comes first."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def two_sum(a: Value, b: Operand) -> tuple[Value, Value]:
    """The rounded sum and its error."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def two_product(a: Value, b: Operand) -> tuple[Value, Value]:
    """The rounded product and its error."""
    product = a * b
    return product, fma(a, b, -product)


def in_double(function: Callable[..., Value]) -> Callable[..., Value]:
    """Compute in float64, and round to the type of the arguments."""

    @functools.wraps(function)
    def wrapper(*arguments: Value) -> Value:
        return function(*(each.to(F64) for each in arguments)).to(arguments[0].element)

    return wrapper


def square(x: Value) -> Value:
    """Rounded once."""
    return x * x


def is_finite(x: Value) -> Value:
    return abs(x) < math.inf


def is_negative(x: Value) -> Value:
    """The sign bit, which -0 has too."""
    return x.bits() < 0


def maximum(a: Value, b: Operand) -> Value:
    """NaN if either is, and +0 rather than -0, so that the order of a reduction does not matter."""
    a, b = matched(a, b)
    return where(a == b, (a.bits() & b.bits()).viewed_as(a.element), where((a > b) | (a != a), a, b))


def minimum(a: Value, b: Operand) -> Value:
    """Like `maximum`, with -0 below +0."""
    a, b = matched(a, b)
    return where(a == b, (a.bits() | b.bits()).viewed_as(a.element), where((a < b) | (a != a), a, b))


def sign(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, x.like(0)))
