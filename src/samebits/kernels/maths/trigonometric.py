"""The circular functions and their inverses, computed in float64 by Taylor's series.

The argument is reduced to [-pi/4, pi/4] with three parts of pi/2 or, from 2^30 on, with the 200 bits of 2/pi that
matter for its exponent (Payne and Hanek's method).
"""

from __future__ import annotations

import functools
import math
from fractions import Fraction

from samebits.kernels.lang.control import Variable, when
from samebits.kernels.lang.values import (
    F64,
    Value,
    any_of,
    at_least,
    at_most,
    copysign,
    fma,
    looked_up,
    rint,
    sqrt,
    where,
)
from samebits.kernels.maths.basic import in_double, is_finite, is_negative, polynomial, two_product, two_sum
from samebits.kernels.maths.coefficients import HALF_PI, TWO_OVER_PI

_SIN = [float(Fraction((-1) ** n, math.factorial(2 * n + 1))) for n in range(1, 9)]
_COS = [float(Fraction((-1) ** n, math.factorial(2 * n))) for n in range(2, 10)]
_ATAN = [(-1) ** n / (2 * n + 1) for n in range(1, 22)]
_LARGE = 30  # The exponent from which the table is used.
_PIECES, _PIECE_BITS = 4, 50
_SHIFTER = 1.5 * 2**52  # Adding it leaves a small integer in the low bits.


@functools.cache
def _turns() -> list[float]:
    """For each exponent e, the pieces of 2^(e - 52) * 2 / pi modulo 4."""
    pieces = []
    for exponent in range(_LARGE, 1025):
        for piece in range(1, _PIECES + 1):
            last_bit = piece * _PIECE_BITS - 2
            digits = (TWO_OVER_PI >> (1200 - (exponent - 52) - last_bit)) % (1 << _PIECE_BITS)
            pieces.append(math.ldexp(digits, -last_bit))
    return pieces


def _reduced_large(a: Value) -> tuple[Value, Value, Value]:
    row = (at_most(at_least(a.bits() >> 52, 1023 + _LARGE), 2047) - (1023 + _LARGE)) * _PIECES
    t0, t1, t2, t3 = (looked_up("turns", _turns(), row + piece) for piece in range(_PIECES))
    whole = ((a.bits() & (1 << 52) - 1) | (1075 << 52)).viewed_as(F64)
    (p0, e0), (p1, e1), (p2, e2) = (two_product(whole, piece) for piece in (t0, t1, t2))
    head = fma(rint(p0 * 0.25), -4, p0) + e0  # Exact, as both are small multiples of 2^-48.
    k = rint(head + p1)
    head, low = head - k, fma(whole, t3, e2)
    for term in (p1, e1, p2):
        head, error = two_sum(head, term)
        low = low + error
    r, error = two_product(head, HALF_PI[0])
    return k, r, fma(low, HALF_PI[0], fma(head, HALF_PI[1], error))


def _sine_and_cosine(x: Value) -> tuple[Value, Value]:
    terms = 5 if x.bit_width == 32 else 8
    a = abs(x).to(F64)
    k = rint(a * (1 / HALF_PI[0]))
    product, product_error = two_product(k, HALF_PI[1])
    r, error = two_sum(fma(k, -HALF_PI[0], a), -product)
    parts = [Variable(each) for each in (k, r, fma(k, -HALF_PI[2], error - product_error))]
    large = (a >= 1 << _LARGE) & is_finite(a)
    with when(any_of(large), likely=False):
        for part, value in zip(parts, _reduced_large(a), strict=True):
            part.set(where(large, value, part.get()))
    k, r, low = (part.get() for part in parts)
    z = r * r
    sine = r + fma(r * z, polynomial(z, _SIN[:terms]), fma(low * z, -0.5, low))
    head = fma(z, -0.5, 1)
    cosine = head + fma(z * z, polynomial(z, _COS[:terms]), fma(-r, low, fma(r * -0.5, r, 1 - head)))
    quadrant = (k + _SHIFTER).bits()
    odd = (quadrant & 1) != 0
    sine, cosine = where(odd, cosine, sine), where(odd, sine, cosine)
    sine_flips = ((quadrant & 2) != 0) ^ is_negative(x.to(F64))
    return where(sine_flips, -sine, sine), where(((quadrant + 1) & 2) != 0, -cosine, cosine)


def sin(x: Value) -> Value:
    return _sine_and_cosine(x)[0].to(x.element)


def cos(x: Value) -> Value:
    return _sine_and_cosine(x)[1].to(x.element)


def tan(x: Value) -> Value:
    sine, cosine = _sine_and_cosine(x)
    return (sine / cosine).to(x.element)


@in_double
def atan2(y: Value, x: Value) -> Value:
    a, b = abs(y), abs(x)
    steep = a > b
    ratio = where(a == b, (a != 0).to(F64), where(steep, b, a) / where(steep, a, b))
    shifted = ratio > math.sqrt(2) - 1
    t = where(shifted, (ratio - 1) / (ratio + 1), ratio)
    angle = fma(t * t * t, polynomial(t * t, _ATAN), t)
    # The result is a whole number of eighth turns, plus or minus that angle.
    eighths = shifted.to(F64)
    eighths, angle = where(steep, 2 - eighths, eighths), where(steep, -angle, angle)
    eighths, angle = where(is_negative(x), 4 - eighths, eighths), where(is_negative(x), -angle, angle)
    return copysign(fma(eighths, HALF_PI[0] / 2, fma(eighths, HALF_PI[1] / 2, angle)), y)


def atan(x: Value) -> Value:
    return atan2(x, x.like(1))


@in_double
def asin(x: Value) -> Value:
    return atan2(x, sqrt(fma(-x, x, 1)))


@in_double
def acos(x: Value) -> Value:
    return atan2(sqrt(fma(-x, x, 1)), x)
