"""The elementary and special functions."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from samebits.kernels.backend import elementwise
from samebits.kernels.broadcasting import Formula
from samebits.kernels.lang.values import Value, at_least, at_most, sqrt, where
from samebits.kernels.maths import exponential, special, trigonometric
from samebits.kernels.maths.basic import in_double, is_finite
from samebits.kernels.maths.coefficients import LOG2_E
from samebits.kernels.maths.exponential import exp2, log, log1p
from samebits.kernels.ops.arguments import check
from samebits.kernels.table import op


def pointwise(name: str, formula: Formula, *defaults: Any) -> None:
    """An op whose arguments are those of the formula. `defaults` are for the last of them."""
    count = formula.__code__.co_argcount if defaults else 0

    @op(name, writes=True)
    def function(*operands: Any, into: Tensor | None = None) -> Tensor:
        missing = count - len(operands) if defaults else 0
        return elementwise(formula, *operands, *defaults[len(defaults) - missing :], into=into)


for _module, _names in (
    (exponential, "exp exp2 expm1 log log2 log10 log1p tanh sigmoid sinh cosh asinh acosh atanh rsqrt hypot logaddexp"),
    (exponential, "sigmoid_backward tanh_backward"),
    (trigonometric, "sin cos tan asin acos atan atan2"),
    (special, "erf erfc erfinv lgamma digamma"),
):
    for _name in _names.split():
        pointwise(_name, getattr(_module, _name))


def _x_times(x: Value, y: Value, logarithm: Value) -> Value:
    return where((x == 0) & (y == y), 0, x * logarithm)


def _logaddexp2(a: Value, b: Value) -> Value:
    return where((a == b) & ~is_finite(a), a, at_least(a, b) + log1p(exp2(-abs(a - b))) * LOG2_E[0])


pointwise("sqrt", sqrt)
pointwise("reciprocal", lambda x: 1 / x)
pointwise("sinc", in_double(lambda x: where(x == 0, 1, trigonometric.sin(math.pi * x) / (math.pi * x))))
pointwise("logaddexp2", _logaddexp2)
pointwise("xlogy", lambda x, y: _x_times(x, y, log(y)))
pointwise("special_xlog1py", lambda x, y: _x_times(x, y, log1p(y)))
pointwise("special_entr", lambda x: where(x < 0, -math.inf, _x_times(-x, x, log(x))))
pointwise("special_zeta", special.zeta)
pointwise("special_erfcx", special.erfcx)
pointwise("special_log_ndtr", special.log_ndtr)


def _logit(x: Value, eps: Value) -> Value:
    x = where(eps < 0, x, where(x < eps, eps, at_most(x, 1 - eps)))
    return log(x / (1 - x))


def _logit_backward(grad: Value, x: Value, eps: Value) -> Value:
    low = at_least(eps, 0)
    return where((x < low) | (x > 1 - low), where(eps < 0, math.nan, x.like(0)), grad / (x * (1 - x)))


@op("logit", writes=True)
def logit(x: Tensor, eps: float | None = None, *, into: Tensor | None = None) -> Tensor:
    return elementwise(_logit, x, -1 if eps is None else eps, into=into)


@op("logit_backward")
def logit_backward(grad: Tensor, x: Tensor, eps: float | None = None) -> Tensor:
    return elementwise(_logit_backward, grad, x, -1 if eps is None else eps)


def _polygamma(x: Value, order: Value, factor: Value) -> Value:
    return factor * special.zeta(order + 1, x)


@op("polygamma")
def polygamma(order: int, x: Tensor) -> Tensor:
    check(order >= 0, "polygamma(n, x) does not support negative n.")
    if order <= 1:
        return elementwise(special.trigamma if order else special.digamma, x)
    factor = float(math.factorial(order)) if order <= 170 else math.inf
    return elementwise(_polygamma, x, order, factor if order % 2 else -factor)
