"""Activations and their gradients."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from samebits.kernels.backend import elementwise
from samebits.kernels.broadcasting import Formula
from samebits.kernels.lang.values import Value, at_least, at_most, fma, where
from samebits.kernels.maths.basic import maximum, minimum
from samebits.kernels.maths.exponential import exp, expm1, log1p, sigmoid, tanh
from samebits.kernels.maths.special import erf
from samebits.kernels.ops.arguments import check
from samebits.kernels.ops.arithmetic import clamp, for_floats
from samebits.kernels.ops.functions import pointwise
from samebits.kernels.table import decomposed, op

_CUBIC, _ROOT_TWO_OVER_PI = 0.044715, math.sqrt(2 / math.pi)


def _normal_cdf(x: Value) -> Value:
    return fma(erf(x * math.sqrt(0.5)), 0.5, 0.5)


def _gelu_tanh(x: Value) -> Value:
    return tanh(_ROOT_TWO_OVER_PI * fma(_CUBIC * x * x, x, x))


def _gelu_tanh_backward(grad: Value, x: Value) -> Value:
    t, inner_slope = _gelu_tanh(x), _ROOT_TWO_OVER_PI * fma(3 * _CUBIC * x, x, 1)
    return grad * fma(0.5 * x * fma(-t, t, 1), inner_slope, fma(t, 0.5, 0.5))


_GELU: dict[str, tuple[Formula, Formula]] = {
    "none": (
        lambda x: x * _normal_cdf(x),
        lambda grad, x: grad * fma(x * (_ROOT_TWO_OVER_PI / 2), exp(-0.5 * x * x), _normal_cdf(x)),
    ),
    "tanh": (lambda x: x * fma(_gelu_tanh(x), 0.5, 0.5), _gelu_tanh_backward),
}


def _gelu_formulas(approximate: str) -> tuple[Formula, Formula]:
    check(approximate in _GELU, "approximate argument must be either none or tanh.")
    return _GELU[approximate]


@op("gelu", writes=True)
def gelu(x: Tensor, *, approximate: str = "none", into: Tensor | None = None) -> Tensor:
    return elementwise(_gelu_formulas(approximate)[0], x, into=into)


@op("gelu_backward")
def gelu_backward(grad: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    return elementwise(_gelu_formulas(approximate)[1], grad, x)


@op("hardtanh", writes=True)
def hardtanh(x: Tensor, low: Any = -1, high: Any = 1, *, into: Tensor | None = None) -> Any:
    return clamp(x, low, high, into=into) if x.is_floating_point() else NotImplemented


def _silu_backward(grad: Value, x: Value) -> Value:
    s = 1 / (1 + exp(-x))
    return grad * s * fma(x, 1 - s, 1)


def _mish_backward(grad: Value, x: Value) -> Value:
    t = tanh(log1p(exp(x)))
    return grad * fma(x * sigmoid(x), fma(-t, t, 1), t)


def _elu_backward(grad: Value, alpha: Value, scale: Value, input_scale: Value, is_result: Value, x: Value) -> Value:
    below = where(is_result != 0, fma(alpha, scale, x), alpha * scale * exp(x * input_scale))
    return grad * where(x <= 0, input_scale * below, scale)


def _relu6_of_shifted(x: Value) -> Value:
    return at_most(at_least(x + 3, 0), 6)


for_floats(lambda x: maximum(x, 0), "relu")
pointwise("silu", lambda x: x / (1 + exp(-x)))
pointwise("silu_backward", _silu_backward)
pointwise("mish", lambda x: x * tanh(log1p(exp(x))))
pointwise("mish_backward", _mish_backward)
pointwise("leaky_relu", lambda x, slope: where(x > 0, x, x * slope), 0.01)
pointwise("leaky_relu_backward", lambda grad, x, slope, is_result: where(x > 0, grad, grad * slope))
pointwise("elu", lambda x, alpha, scale, inner: where(x > 0, x * scale, expm1(x * inner) * (alpha * scale)), 1, 1, 1)
pointwise("elu_backward", _elu_backward)
pointwise("softplus", lambda x, beta, limit: where(x * beta > limit, x, log1p(exp(x * beta)) / beta), 1, 20)
pointwise("softplus_backward", lambda grad, x, beta, limit: where(x * beta > limit, grad, grad * sigmoid(x * beta)))
pointwise("hardtanh_backward", lambda grad, x, low, high: where((x <= low) | (x >= high), 0, grad))
pointwise("hardsigmoid", lambda x: _relu6_of_shifted(x) / 6)
pointwise("hardsigmoid_backward", lambda grad, x: where(abs(x) < 3, grad / 6, 0))
pointwise("hardswish", lambda x: x * _relu6_of_shifted(x) / 6)
pointwise("hardswish_backward", lambda grad, x: where(x <= -3, 0, where(x < 3, grad * (x / 3 + 0.5), grad)))
pointwise("hardshrink", lambda x, limit: where(abs(x) <= limit, 0, x), 0.5)
pointwise("hardshrink_backward", lambda grad, x, limit: where(abs(x) <= limit, 0, grad))
pointwise("softshrink_backward", lambda grad, x, limit: where(abs(x) <= limit, 0, grad))
pointwise("_prelu_kernel", lambda x, slope: where(x > 0, x, x * slope))


def _softshrink(x: Value, limit: Value) -> Value:
    return x - at_most(at_least(x, -limit), limit)


@op("softshrink")
def softshrink(x: Tensor, limit: float = 0.5) -> Any:
    return elementwise(_softshrink, x, limit) if limit >= 0 else NotImplemented  # It raises.


@decomposed("_prelu_kernel_backward")
def prelu_backward(grad: Tensor, x: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
    return torch.where(x > 0, grad, grad * slope), torch.where(x > 0, 0, grad * x)


def _log_sigmoid(x: Value) -> Value:
    return minimum(x, 0) - log1p(exp(-abs(x)))


def _log_sigmoid_backward(grad: Value, x: Value) -> Value:
    return grad * sigmoid(-x)


@op("log_sigmoid_forward")
def log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    """The second result is for the stock gradient, should that run."""
    return elementwise(_log_sigmoid, x), x.abs().neg_().exp_()


@op("log_sigmoid_backward")
def log_sigmoid_backward(grad: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    return elementwise(_log_sigmoid_backward, grad, x)
