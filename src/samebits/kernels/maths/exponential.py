"""exp, log, pow and the hyperbolic functions.

exp(x) = 2^k exp(r) with |r| <= log(2) / 2, by Taylor's series. log(x) = k log(2) + 2 atanh(f / (2 + f)) with
x = 2^k (1 + f). exp, log and tanh have float32 forms; the others compute in float64 and round.
"""

from __future__ import annotations

import math
from fractions import Fraction

from samebits.kernels.lang.values import F32, F64, I32, Value, at_least, at_most, copysign, fma, rint, sqrt, where
from samebits.kernels.maths.basic import in_double, is_finite, is_negative, polynomial, two_product, two_sum
from samebits.kernels.maths.coefficients import LN2, LN2_SINGLE, LOG2_E, LOG10_E, TANH, TWO_THIRDS

_EXP = [float(Fraction(1, math.factorial(n))) for n in range(14)]
_ATANH = [2 / (2 * n + 1) for n in range(1, 14)]
_FRACTION_BITS = {32: 23, 64: 52}
_BIAS = {32: 127, 64: 1023}
_LN2 = {32: LN2_SINGLE, 64: LN2}
_EXP_RANGE = {32: (-104.0, 89.0), 64: (-746.0, 710.0)}


def _power_of_two(k: Value) -> Value:
    """For an integer whose low bits hold the exponent."""
    return ((k + _BIAS[k.bit_width]) << _FRACTION_BITS[k.bit_width]).viewed_as(F32 if k.bit_width == 32 else F64)


def _reduced(x: Value) -> tuple[Value, Value, Value]:
    """k as an integer and as a float, and x less k times the first part of log(2), which is exact."""
    shifter = x.like(1.5 * (1 << _FRACTION_BITS[x.bit_width]))
    shifted = fma(x, LOG2_E[0], shifter)
    k = shifted - shifter
    return shifted.bits() - shifter.bits(), k, fma(k, -_LN2[x.bit_width][0], x)


def exp_in_range(x: Value) -> Value:
    """To the accuracy of float32, for an argument whose result is a normal number of its type."""
    exponent, k, r = _reduced(x)
    terms = 8 if x.bit_width == 32 else 10
    return polynomial(fma(k, -_LN2[x.bit_width][1], r), _EXP[:terms]) * _power_of_two(exponent)


def exp(x: Value, tail: Value | None = None) -> Value:
    """`tail` is a small correction to a float64 argument."""
    low, high = _EXP_RANGE[x.bit_width]
    vanishes = x < low  # Computing these would underflow, which some processors do slowly.
    exponent, k, r = _reduced(where(vanishes, 0, at_most(x, high)))
    if x.bit_width == 32:
        near_one = polynomial(fma(k, -LN2_SINGLE[1], r), _EXP[:8])
    else:
        r, error = two_sum(r, k * -LN2[1] if tail is None else fma(k, -LN2[1], tail))
        head = 1 + r
        near_one = head + fma(r * r, polynomial(r, _EXP[2:]), fma(error, head, (1 - head) + r))
    half = exponent >> 1
    return where(vanishes, 0, near_one * _power_of_two(half) * _power_of_two(exponent - half))


def _exp_of_product(y: Value, head: Value, tail: Value) -> Value:
    product, error = two_product(y, head)
    return exp(product, where(abs(product) < 1000, fma(y, tail, error), 0))


@in_double
def exp2(x: Value) -> Value:
    head = LN2[0] + LN2[1]
    return _exp_of_product(x, x.like(head), x.like((LN2[0] - head) + LN2[1]))


@in_double
def expm1(x: Value) -> Value:
    exponent, k, r = _reduced(at_most(at_least(x, -50), 710))
    r, error = two_sum(r, k * -LN2[1])
    half = _power_of_two(exponent - 1)  # The whole may overflow where the result does not.
    head, low = two_sum(half - 0.5, half * r)
    result = 2 * (head + fma(half, fma(r * r, polynomial(r, _EXP[2:]), fma(error, r, error)), low))
    return where(abs(x) < 2.0**-60, x, result)


def _split(x: Value) -> tuple[Value, Value]:
    """k and f, where x = 2^k (1 + f) and 1 + f lies between the square roots of 1/2 and 2."""
    fraction_bits = _FRACTION_BITS[x.bit_width]
    denormal = x < math.ldexp(1, 1 - _BIAS[x.bit_width])
    bits = where(denormal, x * float(1 << fraction_bits), x).bits()
    k = (bits - x.like(math.sqrt(0.5)).bits()) >> fraction_bits
    f = (bits - (k << fraction_bits)).viewed_as(x.element) - 1
    return k.to(I32).to(x.element) - where(denormal, fraction_bits, x.like(0)), f


def _with_log_specials(x: Value, result: Value) -> Value:
    return where(x > 0, where(x < math.inf, result, x), where(x == 0, -math.inf, x.like(math.nan)))


def log(x: Value) -> Value:
    k, f = _split(x)
    s = f / (2 + f)
    z = s * s
    of_fraction = fma(s, fma(z, polynomial(z, _ATANH[: 4 if x.bit_width == 32 else 10]), -f), f)
    head, tail = _LN2[x.bit_width]
    return _with_log_specials(x, fma(k, head, fma(k, tail, of_fraction)))


def _long_log(x: Value) -> tuple[Value, Value]:
    """log(x) as a sum of two doubles, good to about 64 bits, for a positive finite x."""
    k, f = _split(x)
    d = 2 + f
    s = f / d
    s_low = (fma(-s, d, f) - s * (f - (d - 2))) / d
    z, z_low = two_product(s, s)
    cube, cube_low = two_product(s, z)
    third, low = two_product(cube, TWO_THIRDS[0])
    low = fma(fma(s, z_low, cube_low), TWO_THIRDS[0], fma(cube, TWO_THIRDS[1], low))
    low = fma(cube * z, polynomial(z, _ATANH[1:]), fma(2 * s_low, polynomial(z, (1, 1, 1)), fma(k, LN2[1], low)))
    head, first_error = two_sum(k * LN2[0], 2 * s)
    head, second_error = two_sum(head, third)
    return two_sum(head, low + (first_error + second_error))


def _scaled_log(x: Value, factor: tuple[float, float]) -> Value:
    if x.bit_width == 32:
        return (log(x.to(F64)) * factor[0]).to(F32)
    head, tail = _long_log(x)
    return _with_log_specials(x, fma(head, factor[0], fma(head, factor[1], tail * factor[0])))


def log2(x: Value) -> Value:
    return _scaled_log(x, LOG2_E)


def log10(x: Value) -> Value:
    return _scaled_log(x, LOG10_E)


@in_double
def log1p(x: Value) -> Value:
    u = 1 + x
    correction = where((u > 0) & (u < 2.0**53), (x - (u - 1)) / u, 0)
    return where(x == 0, x, log(u) + correction)


def power(x: Value, y: Value) -> Value:
    """The result is a float32 if either argument is."""
    size, wide = abs(x).to(F64), y.to(F64)
    if min(x.bit_width, y.bit_width) == 32:
        result = exp(wide * log(size)).to(F32)
    else:
        head, tail = _long_log(size)
        result = _exp_of_product(wide, _with_log_specials(size, head), tail)
    whole = rint(y) == y
    odd = whole & (rint(y * 0.5) != y * 0.5)
    result = where(abs(x) == 1, where(y != y, math.nan, result.like(1)), result)
    result = where(odd & is_negative(x), -result, result)
    result = where((x < 0) & is_finite(x) & ~whole, math.nan, result)
    return where((y == 0) | (x == 1), 1, result)


def tanh(x: Value) -> Value:
    a = abs(x)
    if x.bit_width == 64:
        e = expm1(2 * at_most(a, 20))
        d, error = two_sum(e, 2)
        quotient = e / d
        return copysign(fma(-quotient, error / d, quotient), x)
    z = a * a
    far = 1 - 2 / (exp_in_range(2 * at_most(a, 10)) + 1)
    return copysign(where(a < 1, fma(a * z, polynomial(z, TANH), a), far), x)


def sigmoid(x: Value) -> Value:
    if x.bit_width == 32:
        return (1 / (1 + exp_in_range(-at_most(at_least(x, -110), 110).to(F64)))).to(F32)
    e = exp(-abs(x))
    return where(x < 0, e, 1) / (1 + e)


def sigmoid_backward(grad: Value, y: Value) -> Value:
    return grad * (1 - y) * y


def tanh_backward(grad: Value, y: Value) -> Value:
    return grad * ((1 - y) * (1 + y))


def _half_exp(a: Value) -> Value:
    """exp(a) / 2, also where exp(a) overflows."""
    large = a > 700
    e = exp(where(large, 0.5 * a, a))
    return 0.5 * e * where(large, e, 1)


@in_double
def sinh(x: Value) -> Value:
    a = abs(x)
    e = expm1(at_most(a, 30))
    return copysign(where(a < 30, 0.5 * (e + e / (e + 1)), _half_exp(a)), x)


@in_double
def cosh(x: Value) -> Value:
    half = _half_exp(abs(x))
    return half + 0.25 / half


@in_double
def asinh(x: Value) -> Value:
    a = abs(x)
    large = a > 2.0**28
    result = log1p(where(large, a - 1, a + a * a / (1 + sqrt(fma(a, a, 1)))))
    return copysign(where(large, result + sum(LN2), result), x)


@in_double
def acosh(x: Value) -> Value:
    t, large = x - 1, x > 2.0**28
    result = log1p(where(large, t, t + sqrt(fma(t, t, 2 * t))))
    return where(x < 1, math.nan, where(large, result + sum(LN2), result))


@in_double
def atanh(x: Value) -> Value:
    a = abs(x)
    return copysign(0.5 * log1p(2 * a / (1 - a)), x)


@in_double
def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


@in_double
def hypot(x: Value, y: Value) -> Value:
    a, b = abs(x), abs(y)
    larger = at_least(a, b)
    scale = where(larger > 2.0**500, 2.0**-600, where(larger < 2.0**-500, 2.0**600, x.like(1)))
    result = sqrt(fma(a * scale, a * scale, (b * scale) * (b * scale))) / scale
    return where((a == math.inf) | (b == math.inf), math.inf, result)


def logaddexp(a: Value, b: Value) -> Value:
    return where((a == b) & ~is_finite(a), a, at_least(a, b) + log1p(exp(-abs(a - b))))
