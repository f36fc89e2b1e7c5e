"""The modified Bessel functions of the first kind in float64: the power series below 30, and then the asymptotic."""

from __future__ import annotations

import math
from fractions import Fraction

from samebits.kernels.lang.values import F64, Value, at_least, at_most, copysign, sqrt, where
from samebits.kernels.maths.basic import polynomial
from samebits.kernels.maths.exponential import exp

_FAR, _NEAR_TERMS, _FAR_TERMS = 30, 50, 20


def _far_coefficient(order: int, k: int) -> float:
    return float(math.prod((Fraction((2 * j - 1) ** 2 - 4 * order**2, 8 * j) for j in range(1, k + 1)), start=1))


def modified(order: int, is_scaled: bool, x: Value) -> Value:
    """Of order 0 or 1. A scaled one is divided by exp(|x|)."""
    a = abs(x).to(F64)
    small, large = at_most(a, _FAR), at_least(a, _FAR)
    series = [float(Fraction(1, math.factorial(k) * math.factorial(k + order))) for k in range(_NEAR_TERMS)]
    near = polynomial(0.25 * small * small, series) * (0.5 * small if order else 1)
    far = polynomial(1 / large, [_far_coefficient(order, k) for k in range(_FAR_TERMS)]) / sqrt(2 * math.pi * large)
    if is_scaled:
        near = near * exp(-small)
    else:
        root = exp(0.5 * large)
        far = where(a == math.inf, a, far * root * root)
    result = where(a < _FAR, near, far).to(x.element)
    return copysign(result, x) if order else result
