"""The losses that have kernels of their own in PyTorch. A reduction is 0 for none, 1 for the mean and 2 for the sum."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from samebits.kernels import backend
from samebits.kernels.backend import elementwise
from samebits.kernels.broadcasting import Formula
from samebits.kernels.lang.values import Value, at_least, at_most, where
from samebits.kernels.maths.exponential import log, log1p
from samebits.kernels.ops.arguments import check, check_range, reduced_loss, same_float
from samebits.kernels.table import op


def _fits(x: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    """If not, the stock kernel raises its own error."""
    same_float(x, weight)
    if x.dim() not in (1, 2, 4) or target.dtype not in (torch.int64, torch.uint8):
        return False
    if x.dim() == 1:
        return target.numel() == 1 and target.dim() <= 1 and (weight is None or weight.shape == x.shape)
    return target.shape == x.shape[:1] + x.shape[2:] and (weight is None or weight.shape == x.shape[1:2])


@op("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    if not _fits(x, target, weight):
        return NotImplemented
    try:
        return backend.pick(x, target, weight, reduction, ignored)
    except IndexError:
        check_range(target[target != ignored], 0, x.shape[min(1, x.dim() - 1)])
        raise


@op("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total_weight: Tensor
) -> Any:
    same_float(x, grad, total_weight)
    if (
        not _fits(x, target, weight)
        or grad.numel() != (1 if reduction else target.numel())
        or total_weight.numel() != 1
    ):
        return NotImplemented
    return backend.pick_backward(grad, x, target, weight, reduction, ignored, total_weight)


def _pointwise_loss(name: str, loss: Formula, slope: Formula) -> None:
    """Both formulas take the input, the target and the loss's own parameter, if it has one."""

    def gradient(grad: Value, count: Value, *arguments: Value) -> Any:
        return grad / count * slope(*arguments)

    @op(name)
    def forward(x: Tensor, target: Tensor, reduction: int = 1, parameter: float = 1.0) -> Tensor:
        check(parameter > 0 or (parameter == 0 and loss is not _huber), f"{name} does not support {parameter}")
        return reduced_loss(elementwise(loss, x, target, parameter), reduction)

    @op(f"{name}_backward")
    def backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, parameter: float = 1.0) -> Tensor:
        return elementwise(gradient, grad, x.numel() if reduction == 1 else 1, x, target, parameter, dtype=x.dtype)


def _huber(x: Value, target: Value, delta: Value) -> Value:
    gap = abs(x - target)
    return where(gap < delta, 0.5 * gap * gap, delta * (gap - 0.5 * delta))


def _huber_slope(x: Value, target: Value, delta: Value) -> Value:
    return at_most(at_least(x - target, -delta), delta)


def _smooth_l1(x: Value, target: Value, beta: Value) -> Value:
    gap = abs(x - target)
    return where(gap < beta, 0.5 * gap * gap / beta, gap - 0.5 * beta)


_pointwise_loss("mse_loss", lambda x, target, _: (x - target) * (x - target), lambda x, target, _: 2 * (x - target))
_pointwise_loss("huber_loss", _huber, _huber_slope)
_pointwise_loss(
    "smooth_l1_loss", _smooth_l1, lambda x, target, beta: _huber_slope((x - target) / beta, x.like(0), x.like(1))
)


def _cross_entropy(x: Value, target: Value, weight: Value) -> Value:
    return ((target - 1) * at_least(log1p(-x), -100) - target * at_least(log(x), -100)) * weight


def _cross_entropy_backward(grad: Value, count: Value, x: Value, target: Value, weight: Value) -> Value:
    return grad / count * weight * (x - target) / at_least((1 - x) * x, 1e-12)


@op("binary_cross_entropy")
def binary_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1) -> Tensor:
    same_float(x, target)
    for name, each in (("input", x), ("target", target)):
        check(((each >= 0) & (each <= 1)).all(), f"all elements of {name} should be between 0 and 1")
    loss = elementwise(_cross_entropy, x, target.reshape(x.shape), 1 if weight is None else weight, dtype=x.dtype)
    return reduced_loss(loss, reduction)


@op("binary_cross_entropy_backward")
def binary_cross_entropy_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1
) -> Tensor:
    operands = grad, x.numel() if reduction == 1 else 1, x, target.reshape(x.shape), 1 if weight is None else weight
    return elementwise(_cross_entropy_backward, *operands, dtype=x.dtype)
