"""Complex numbers as pairs of float64 values. The inverse functions take Kahan's forms, which keep the branch cuts."""

from __future__ import annotations

import math
from dataclasses import dataclass

from samebits.kernels.lang import values
from samebits.kernels.lang.values import Operand, Value, at_most, copysign, fma, where
from samebits.kernels.maths import exponential as real
from samebits.kernels.maths import trigonometric
from samebits.kernels.maths.trigonometric import atan2


@dataclass(frozen=True, eq=False)
class Complex:
    re: Value
    im: Value

    def __add__(self, other: Complex | float) -> Complex:
        if isinstance(other, Complex):
            return Complex(self.re + other.re, self.im + other.im)
        return Complex(self.re + other, self.im)

    def __neg__(self) -> Complex:
        return Complex(-self.re, -self.im)

    def __sub__(self, other: Complex | float) -> Complex:
        return self + -other

    def __mul__(self, other: Complex | Operand) -> Complex:
        if not isinstance(other, Complex):
            return Complex(self.re * other, self.im * other)
        return Complex(fma(self.re, other.re, -self.im * other.im), fma(self.re, other.im, self.im * other.re))

    def __truediv__(self, other: Complex) -> Complex:
        """Smith's method, which does not overflow where the result would not."""
        is_steep = abs(other.im) > abs(other.re)
        a, b = chosen(is_steep, self.turned_back(), self), chosen(is_steep, other.turned_back(), other)
        ratio = where(b.im == 0, 0, b.im / b.re)
        scale = fma(b.im, ratio, b.re)
        return Complex(fma(a.im, ratio, a.re) / scale, fma(-a.re, ratio, a.im) / scale)

    def __abs__(self) -> Value:
        return real.hypot(self.re, self.im)

    def conj(self) -> Complex:
        return Complex(self.re, -self.im)

    def turned(self) -> Complex:
        """Times i."""
        return Complex(-self.im, self.re)

    def turned_back(self) -> Complex:
        return Complex(self.im, -self.re)

    def like(self, number: float) -> Complex:
        return Complex(self.re.like(number), self.re.like(0))


def chosen(condition: Value, then: Complex, otherwise: Complex) -> Complex:
    return Complex(where(condition, then.re, otherwise.re), where(condition, then.im, otherwise.im))


def reciprocal(z: Complex) -> Complex:
    return z.like(1) / z


def sqrt(z: Complex) -> Complex:
    larger = values.sqrt(0.5 * abs(z) + 0.5 * abs(z.re))
    smaller = where(larger == 0, 0, where(abs(z.im) == math.inf, larger, abs(z.im) / (2 * larger)))
    return Complex(where(z.re < 0, smaller, larger), copysign(where(z.re < 0, larger, smaller), z.im))


def _times_sine(size: Value, angle: Value) -> Value:
    """Zero for a zero angle, even if the size is infinite."""
    return where(angle == 0, angle * copysign(1, size), size * trigonometric.sin(angle))


def exp(z: Complex) -> Complex:
    size = real.exp(z.re)
    return Complex(size * trigonometric.cos(z.im), _times_sine(size, z.im))


def expm1(z: Complex) -> Complex:
    half, less_one = trigonometric.sin(0.5 * z.im), real.expm1(z.re)
    return Complex(fma(less_one, trigonometric.cos(z.im), -2 * half * half), _times_sine(real.exp(z.re), z.im))


def log(z: Complex) -> Complex:
    return Complex(real.log(abs(z)), atan2(z.im, z.re))


def log1p(z: Complex) -> Complex:
    far = log(z + 1)
    return Complex(where(abs(z) < 0.5, 0.5 * real.log1p(fma(z.re, 2 + z.re, z.im * z.im)), far.re), far.im)


def power(z: Complex, exponent: Complex) -> Complex:
    result = chosen((abs(z) == 0) & (exponent.re > 0), z.like(0), exp(exponent * log(z)))
    return chosen(abs(exponent) == 0, z.like(1), result)


def sinh(z: Complex) -> Complex:
    return Complex(real.sinh(z.re) * trigonometric.cos(z.im), _times_sine(real.cosh(z.re), z.im))


def cosh(z: Complex) -> Complex:
    return Complex(real.cosh(z.re) * trigonometric.cos(z.im), _times_sine(real.sinh(z.re), z.im))


def tanh(z: Complex) -> Complex:
    tangent, s = trigonometric.tan(z.im), real.sinh(copysign(at_most(abs(z.re), 300), z.re))
    secant_square = fma(tangent, tangent, 1)
    scale = fma(secant_square * s, s, 1)
    return Complex(secant_square * values.sqrt(fma(s, s, 1)) * s / scale, tangent / scale)


def asin(z: Complex) -> Complex:
    roots = sqrt(-z + 1), sqrt(z + 1)
    return Complex(atan2(z.re, (roots[0] * roots[1]).re), real.asinh((roots[0].conj() * roots[1]).im))


def acos(z: Complex) -> Complex:
    roots = sqrt(-z + 1), sqrt(z + 1)
    return Complex(2 * atan2(roots[0].re, roots[1].re), real.asinh((roots[1].conj() * roots[0]).im))


def acosh(z: Complex) -> Complex:
    roots = sqrt(z - 1), sqrt(z + 1)
    return Complex(real.asinh((roots[0].conj() * roots[1]).re), 2 * atan2(roots[0].im, roots[1].re))


def atanh(z: Complex) -> Complex:
    return (log1p(z) - log1p(-z)) * 0.5
