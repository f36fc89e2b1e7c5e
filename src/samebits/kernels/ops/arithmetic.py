"""Arithmetic. Where an op multiplies and then adds, the last product is fused with the addition."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import Tensor

from samebits.kernels.backend import elementwise
from samebits.kernels.broadcasting import Bits, Formula, as_bits
from samebits.kernels.lang.values import F64, Value, copysign, floor, fma, rint, sqrt, trunc, where
from samebits.kernels.maths import exponential
from samebits.kernels.maths.basic import in_double, maximum, minimum, square
from samebits.kernels.ops.arguments import is_integral
from samebits.kernels.table import op


def for_floats(formula: Formula, *names: str) -> None:
    """An op whose arguments are those of the formula, and which is exact on integers."""

    @op(*names, writes=True)
    def function(*operands: Any, into: Tensor | None = None) -> Any:
        return NotImplemented if is_integral(*operands) else elementwise(formula, *operands, into=into)


def _add(a: Value, b: Value, alpha: Value) -> Value:
    return fma(b, alpha, a)


@op("add", writes=True)
def add(a: Any, b: Any, *, alpha: Any = 1, into: Tensor | None = None) -> Any:
    return NotImplemented if is_integral(a, b) else elementwise(_add, a, b, alpha, into=into)


@op("sub", writes=True)
def sub(a: Any, b: Any, *, alpha: Any = 1, into: Tensor | None = None) -> Any:
    return add(a, b, alpha=-alpha, into=into)


@op("rsub")
def rsub(a: Any, b: Any, *, alpha: Any = 1) -> Any:
    return add(b, a, alpha=-alpha)


for_floats(operator.mul, "mul")


def _remainder(a: Value, b: Value) -> Value:
    rest = a % b
    return where((rest != 0) & ((b < 0) ^ (rest < 0)), rest + b, rest)


def _floor_divide(a: Value, b: Value) -> Value:
    """Python's definition."""
    rest = a % b
    quotient = (a - rest) / b - ((rest != 0) & ((b < 0) ^ (rest < 0))).to(a.element)
    whole = floor(quotient) + (quotient - floor(quotient) > 0.5).to(a.element)
    return where(b == 0, a / b, where(quotient == 0, copysign(0, a / b), whole))


_DIVISIONS: dict[str | None, Formula] = {
    None: lambda a, b: a / b,
    "trunc": lambda a, b: trunc(a / b),
    "floor": _floor_divide,
}


@op("div", writes=True)
def div(a: Any, b: Any, *, rounding_mode: str | None = None, into: Tensor | None = None) -> Any:
    if rounding_mode is not None and (is_integral(a, b) or rounding_mode not in _DIVISIONS):
        return NotImplemented
    return elementwise(_DIVISIONS[rounding_mode], a, b, into=into)


for_floats(_floor_divide, "floor_divide")
for_floats(_remainder, "remainder")
for_floats(lambda a, b: a % b, "fmod")
for_floats(maximum, "maximum", "clamp_min")
for_floats(minimum, "minimum", "clamp_max")
for_floats(lambda a, b: where(a != a, b, where(b != b, a, maximum(a, b))), "fmax")
for_floats(lambda a, b: where(a != a, b, where(b != b, a, minimum(a, b))), "fmin")


def lerp(a: Value, b: Value, weight: Value) -> Value:
    return where(abs(weight) < 0.5, fma(weight, b - a, a), fma(weight - 1, b - a, b))


for_floats(lerp, "lerp")


def _clamp(x: Value, low: Value, high: Value) -> Value:
    return minimum(maximum(x, low), high)


@op("clamp", writes=True)
def clamp(x: Tensor, low: Any = None, high: Any = None, *, into: Tensor | None = None) -> Any:
    if is_integral(x, low, high) or (low is None and high is None):
        return NotImplemented
    return elementwise(_clamp, x, -math.inf if low is None else low, math.inf if high is None else high, into=into)


def _addcmul(x: Value, a: Value, b: Value, value: Value) -> Value:
    return fma(value * a, b, x)


def _addcdiv(x: Value, a: Value, b: Value, value: Value) -> Value:
    return x + value * a / b


@op("addcmul", writes=True)
def addcmul(x: Tensor, a: Tensor, b: Tensor, *, value: Any = 1, into: Tensor | None = None) -> Any:
    return NotImplemented if is_integral(x, a, b) else elementwise(_addcmul, x, a, b, value, into=into)


@op("addcdiv", writes=True)
def addcdiv(x: Tensor, a: Tensor, b: Tensor, *, value: Any = 1, into: Tensor | None = None) -> Any:
    return NotImplemented if is_integral(a, b) else elementwise(_addcdiv, x, a, b, value, into=into)


_POWERS: dict[float, Formula] = {
    2: square,
    3: lambda x: x * x * x,
    1: lambda x: x,
    0.5: sqrt,
    -0.5: exponential.rsqrt,
    -1: lambda x: 1 / x,
    -2: in_double(lambda x: (1 / x) / x),
}


@op("pow", writes=True)
def power(x: Any, y: Any, *, into: Tensor | None = None) -> Any:
    if is_integral(x, y):
        return NotImplemented
    if isinstance(y, int | float):
        formula, numbers = (_POWERS[y], ()) if y in _POWERS else (_to_a_number, (_unrounded(y),))
        return elementwise(formula, x, *numbers, into=into)
    if isinstance(x, int | float):
        return elementwise(_of_a_number, _unrounded(x), y, into=into)
    return elementwise(exponential.power, x, y, into=into)


def _unrounded(number: float) -> Bits:
    """A power magnifies the error of rounding a number to float32."""
    return Bits(as_bits(number))


def _to_a_number(x: Value, y: Value) -> Value:
    return exponential.power(x, y.viewed_as(F64))


def _of_a_number(x: Value, y: Value) -> Value:
    return exponential.power(x.viewed_as(F64), y)


def _round(x: Value, up: Value, down: Value) -> Value:
    return rint(x * up / down) * down / up


@op("round", writes=True)
def round_(x: Tensor, *, decimals: int = 0, into: Tensor | None = None) -> Any:
    if is_integral(x) or not decimals:
        return NotImplemented
    scale = float(10 ** min(abs(decimals), 308))
    return elementwise(_round, x, *((scale, 1) if decimals > 0 else (1, scale)), into=into)


@op("abs")
def absolute(x: Tensor) -> Any:
    return torch.hypot(x.real, x.imag) if x.is_complex() else NotImplemented


@op("angle")
def angle(x: Tensor) -> Any:
    return torch.atan2(x.imag, x.real) if x.is_complex() else NotImplemented


@op("sgn")
def direction(x: Tensor) -> Any:
    if not x.is_complex():
        return NotImplemented
    size = absolute(x)
    return torch.complex(x.real / size, x.imag / size).where(size != 0, 0)


@op("polar", decomposed=True)
def polar(size: Tensor, angle: Tensor) -> Tensor:
    return torch.complex(size * angle.cos(), size * angle.sin())
