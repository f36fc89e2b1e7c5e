"""The error function, the gamma function and their relatives. Only erf has a float32 form."""

from __future__ import annotations

import math
from fractions import Fraction

from samebits.kernels.lang.control import Variable, as_long_as, loop
from samebits.kernels.lang.values import Value, any_of, at_least, at_most, copysign, fma, rint, sqrt, where
from samebits.kernels.maths.basic import in_double, polynomial, two_product
from samebits.kernels.maths.coefficients import ERF, ERFCX, LOG_ERFC
from samebits.kernels.maths.exponential import exp, exp_in_range, log, log1p, power
from samebits.kernels.maths.trigonometric import sin, tan

_ERF_SLOPE = 1.1283791670955126  # 2 / sqrt(pi)
_HALF_LOG_TWO_PI = 0.9189385332046728
_ERF_SERIES = [0.1283791670955126] + [
    float(Fraction(_ERF_SLOPE) * (-1) ** n / (math.factorial(n) * (2 * n + 1))) for n in range(1, 19)
]
_BERNOULLI = [(1, 6), (-1, 30), (1, 42), (-1, 30), (5, 66), (-691, 2730), (7, 6), (-3617, 510)]
_STIRLING = [a / (b * 2 * n * (2 * n - 1)) for n, (a, b) in enumerate(_BERNOULLI, 1)]
_DIGAMMA = [a / (b * 2 * n) for n, (a, b) in enumerate(_BERNOULLI, 1)]
_MOST_STEPS = 1e6
_SHIFT = 10  # The asymptotic series are used from here on.


def _scaled_erfc(a: Value) -> Value:
    t = at_most(a, 2.0**60)
    return 0.5 * polynomial((t - 4) / (t + 4), ERFCX) / (0.5 + a)


def _exp_of_square(x: Value, sign: int) -> Value:
    square, error = two_product(at_most(abs(x), 30), at_most(abs(x), 30))
    return exp(sign * square, sign * error)


@in_double
def erfc(x: Value) -> Value:
    tail = _scaled_erfc(abs(x)) * _exp_of_square(x, -1)
    return where(x < 0, 2 - tail, tail)


@in_double
def erfcx(x: Value) -> Value:
    scaled = _scaled_erfc(abs(x))
    return where(x < 0, 2 * _exp_of_square(x, 1) - scaled, scaled)


def erf(x: Value) -> Value:
    a = abs(x)
    if x.bit_width == 32:
        near, far = polynomial(a * a, ERF), exp_in_range(polynomial(at_most(a, 4) - 1, LOG_ERFC))
    else:
        near, far = polynomial(a * a, _ERF_SERIES), erfc(a)
    return copysign(where(a < 1, fma(a, near, a), 1 - far), x)


@in_double
def erfinv(y: Value) -> Value:
    """Three steps of Halley's method, from Winitzki's approximation."""
    a = abs(y)
    w = log(fma(-a, a, 1))
    b = fma(w, 0.5, 2 / (math.pi * 0.147))
    root = Variable(where(a < 0.01, a / _ERF_SLOPE, sqrt(at_least(sqrt(fma(b, b, w / -0.147)) - b, 0))))
    for _ in loop(0, 3):
        x = root.get()
        step = where(a < 0.5, erf(x) - a, (1 - a) - erfc(x)) * exp(x * x) / _ERF_SLOPE
        root.set(x - step / fma(x, step, 1))
    return copysign(where(a == 1, math.inf, root.get()), y)


@in_double
def log_ndtr(x: Value) -> Value:
    t = x * math.sqrt(0.5)
    return where(x < -1, log(0.5 * _scaled_erfc(-t)) - 0.5 * x * x, log1p(-0.5 * erfc(t)))


@in_double
def lgamma(x: Value) -> Value:
    a = abs(x)
    small, product = a < _SHIFT, a
    for step in range(1, _SHIFT):
        product = product * (a + step)
    z = where(small, a + _SHIFT, a)
    result = fma(z - 0.5, log(z) - 1, polynomial(1 / (z * z), _STIRLING) / z + (_HALF_LOG_TWO_PI - 0.5))
    result = where((a == 1) | (a == 2), 0, result - log(where(small, product, 1)))
    reflected = -log(abs(sin(math.pi * (x - rint(x)))) / math.pi) - log(a) - result
    return where(a == math.inf, a, where(x < 0, reflected, result))


@in_double
def digamma(x: Value) -> Value:
    a = where(x < 0, 1 - x, x)
    small, steps = a < _SHIFT, a.like(0)
    for step in reversed(range(_SHIFT)):
        steps = steps + 1 / (a + step if step else a)
    z = where(small, a + _SHIFT, a)
    result = log(z) - 0.5 / z - polynomial(1 / (z * z), _DIGAMMA) / (z * z) - where(small, steps, 0)
    reflected = where(x == rint(x), math.nan, result - math.pi / tan(math.pi * (x - rint(x))))
    return where(x < 0, reflected, result)


@in_double
def trigamma(x: Value) -> Value:
    a = where(x < 0, 1 - x, x)
    small, steps = a < _SHIFT, a.like(0)
    for step in reversed(range(_SHIFT)):
        steps = steps + 1 / ((a + step) * (a + step))
    r = 1 / where(small, a + _SHIFT, a)
    result = fma(r * r, fma(r, polynomial(r * r, [p / q for p, q in _BERNOULLI]), 0.5), r) + where(small, steps, 0)
    cosecant = math.pi / sin(math.pi * (x - rint(x)))
    return where(x < 0, cosecant * cosecant - result, result)


@in_double
def zeta(s: Value, q: Value) -> Value:
    """Hurwitz's, by the Euler-Maclaurin formula. A negative q takes a step for each unit below zero."""
    total, a = Variable(q.like(0)), Variable(where(q < -_MOST_STEPS, math.nan, q))
    with as_long_as(lambda: any_of(a.get() < 2 * _SHIFT)):
        near = a.get() < 2 * _SHIFT
        total.add(where(near, power(a.get(), -s), 0))
        a.add(near.to(q.element))
    far = power(a.get(), -s)
    result, term = total.get() + far * (a.get() / (s - 1) + 0.5), far * s / a.get()
    for n, (numerator, denominator) in enumerate(_BERNOULLI, 1):
        result = fma(term, numerator / (denominator * math.factorial(2 * n)), result)
        term = term * (s + (2 * n - 1)) * (s + 2 * n) / (a.get() * a.get())
    return where(s < 1, math.nan, where((s == 1) | ((q <= 0) & (q == rint(q))), math.inf, result))
