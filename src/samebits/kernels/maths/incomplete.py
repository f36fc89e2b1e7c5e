"""The incomplete gamma and beta functions by continued fractions, in float64, and the gradients of their samples.

A sample x of a distribution F(x; a) moves by -(dF/da) / (dF/dx). Both functions are a density times a fraction, so the
density cancels. The fraction's own derivative is a central difference.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from samebits.kernels.lang.control import Variable, as_long_as, loop
from samebits.kernels.lang.values import Value, any_of, at_most, floor, sqrt, where
from samebits.kernels.maths.basic import in_double
from samebits.kernels.maths.exponential import exp, expm1, log, log1p
from samebits.kernels.maths.special import digamma, erfc, lgamma

_TINY, _TOLERANCE, _MOST_TERMS, _STEP = 2.0**-500, 2.0**-51, 1e6, 2.0**-17
#: From this shape on, the cube root of a gamma variable is taken to be normal (Wilson and Hilferty).
_HUGE = 2.0**32


def _fraction(first: Value, terms: Callable[[Value], tuple[Value, Value]]) -> Value:
    """1 / (first + a1 / (b1 + a2 / ...)) by Lentz's method, until two terms in a row change nothing."""

    def off_zero(x: Value) -> Value:
        return where(abs(x) < _TINY, _TINY, x)

    total, up, down = Variable(off_zero(first)), Variable(off_zero(first)), Variable(first.like(0))
    n, calm = Variable(first.like(1)), Variable(first.like(0))
    with as_long_as(lambda: any_of((calm.get() < 2) & (n.get() < _MOST_TERMS))):
        a, b = terms(n.get())
        up.set(off_zero(b + a / up.get()))
        down.set(1 / off_zero(b + a * down.get()))
        factor, is_done = up.get() * down.get(), calm.get() >= 2
        total.set(where(is_done, total.get(), total.get() * factor))
        calm.set(where(~is_done & (abs(factor - 1) > _TOLERANCE), 0, calm.get() + 1))
        n.add(1)
    return where(calm.get() < 2, math.nan, 1 / total.get())


def _of_gamma(a: Value, x: Value, is_lower: Value) -> Value:
    """The lower or upper function over x^a exp(-x). Where it would not converge, it is that of 1 and 0."""
    is_usual = (a > 0) & (a < 2 * _HUGE) & (x >= 0) & (x < math.inf)
    a, x, is_lower = where(is_usual, a, 1), where(is_usual, x, 0), is_lower | ~is_usual

    def terms(n: Value) -> tuple[Value, Value]:
        half = floor(n / 2)
        lower = where(2 * half == n, half, -(a + half)) * x
        return where(is_lower, lower, n * (a - n)), where(is_lower, a + n, x - a + (2 * n + 1))

    return _fraction(where(is_lower, a, x - a + 1), terms)


def _regularised(a: Value, x: Value, wants_lower: bool) -> Value:
    is_lower = x < a + 1
    tail = at_most(exp(a * log(x) - x - lgamma(a)) * _of_gamma(a, x, is_lower), 1)
    score = 3 * sqrt(a) * (expm1(log1p((x - a) / a) / 3) + 1 / (9 * a))
    is_lower = (is_lower & (a < _HUGE)) | ((score < 0) & (a >= _HUGE))
    tail = where(a < _HUGE, tail, 0.5 * erfc(abs(score) * math.sqrt(0.5)))
    tail = where((x == 0) | (x == math.inf) | (a == 0) | (a == math.inf), 0, tail)
    is_lower = (is_lower | (a == math.inf)) & (a != 0)
    is_undefined = ~((a >= 0) & (x >= 0)) | ((a == x) & ((a == 0) | (a == math.inf)))
    return where(is_undefined, math.nan, where(is_lower if wants_lower else ~is_lower, tail, 1 - tail))


@in_double
def lower_gamma(a: Value, x: Value) -> Value:
    return _regularised(a, x, True)


@in_double
def upper_gamma(a: Value, x: Value) -> Value:
    return _regularised(a, x, False)


def _moved(a: Value, x: Value, is_lower: Value, slope: Value, fraction: Callable[[Value], Value]) -> Value:
    """`slope` is that of the logarithm of the density, by a."""
    step, side = _STEP * at_most(a, sqrt(a)), Variable(a.like(-1))
    total = Variable(a.like(0))
    for _ in loop(0, 2):
        total.add(fraction(a + side.get() * step) * (0.5 * slope + side.get() / (2 * step)))
        side.set(1)
    return where(x == 0, 0, where(is_lower, -x, x) * total.get())


@in_double
def gamma_sample_gradient(a: Value, x: Value) -> Value:
    is_lower = x < a + 1
    usual = _moved(a, x, is_lower, log(x) - digamma(a), lambda near: _of_gamma(near, x, is_lower))
    return where(a < _HUGE, usual, sqrt(x / a))


def _of_beta(a: Value, b: Value, x: Value) -> Value:
    """The incomplete function over x^a (1 - x)^b. It is NaN where it is not defined."""
    is_usual = (a > 0) & (b > 0) & (x >= 0) & (x <= 1)
    x = where(is_usual, x, math.nan)

    def terms(n: Value) -> tuple[Value, Value]:
        m = floor(n / 2)
        return where(2 * m == n, m * (b - m), -(a + m) * (a + b + m)) * x / ((a + n - 1) * (a + n)), n.like(1)

    return _fraction(a.like(1), terms) / a


@in_double
def dirichlet_sample_gradient(x: Value, a: Value, total: Value) -> Value:
    """As PyTorch defines it, divided by 1 - x."""
    b, is_lower = total - a, x < (a + 1) / (total + 2)

    def fraction(near: Value) -> Value:
        return _of_beta(where(is_lower, near, b), where(is_lower, b, near), where(is_lower, x, 1 - x))

    return _moved(a, x, is_lower, log(x) - digamma(a) + digamma(total), fraction)
