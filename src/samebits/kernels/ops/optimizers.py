"""The fused optimizers, each in one pass. The foreach ops need nothing: on the CPU they call the plain ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from samebits.kernels.backend import update
from samebits.kernels.broadcasting import Formula
from samebits.kernels.lang.values import Value, fma, sqrt, where
from samebits.kernels.maths.basic import maximum
from samebits.kernels.ops.arguments import check, same_float
from samebits.kernels.table import op

Tensors = Sequence[Tensor]


def _fused(name: str) -> Callable[[Callable[..., None]], None]:
    """Handles what GradScaler passes, and calls the function once for each parameter."""

    def register(step: Callable[..., None]) -> None:
        @op(name)
        def function(*lists: Tensors, lr: Any, grad_scale: Any = None, found_inf: Any = None, **settings: Any) -> None:
            check(all(len(each) in (0, len(lists[0])) for each in lists), "the lists of tensors differ in length")
            if found_inf is not None and found_inf.item() == 1:
                return
            for i, (parameter, grad) in enumerate(zip(*lists[:2], strict=True)):
                same_float(parameter, grad)
                if grad_scale is not None:
                    grad.div_(grad_scale.item())
                step(parameter, grad, *(each[i] if each else None for each in lists[2:]), lr=float(lr), **settings)

    return register


def _integer_power(base: float, exponent: int) -> float:
    """By squaring, since the C library's pow may round differently elsewhere."""
    result = 1.0
    for bit in f"{exponent:b}":
        result = result * result * (base if bit == "1" else 1.0)
    return result


@functools.cache
def _adam_formula(amsgrad: bool) -> Formula:
    def formula(parameter: Value, mean: Value, square: Value, *rest: Value) -> tuple[Value, ...]:
        grad, sign, penalty, shrink, share1, beta2, share2, correction, eps, step_size = rest[amsgrad:]
        grad = where(penalty == 0, grad * sign, fma(parameter, penalty, grad * sign))
        mean, square = fma(share1, grad - mean, mean), fma(share2 * grad, grad, square * beta2)
        used = maximum(rest[0], square) if amsgrad else square
        parameter = parameter * shrink - step_size * mean / (sqrt(used) / correction + eps)
        return (parameter, mean, square, used)[: 3 + amsgrad]

    return formula


def _adam(
    decoupled: bool, parameter: Tensor, grad: Tensor, mean: Tensor, square: Tensor, largest: Tensor, steps: Tensor, *,
    lr: float, beta1: float, beta2: float, weight_decay: float, eps: float, amsgrad: bool, maximize: bool,
) -> None:  # fmt: skip
    first, second = (1 - _integer_power(beta, int(steps)) for beta in (beta1, beta2))
    decay = (0, 1 - lr * weight_decay) if decoupled else (weight_decay, 1)
    numbers = -1 if maximize else 1, *decay, 1 - beta1, beta2, 1 - beta2, math.sqrt(second), eps, lr / first
    update(_adam_formula(amsgrad), (parameter, mean, square, largest)[: 3 + amsgrad], grad, *numbers)


_fused("_fused_adam_")(functools.partial(_adam, False))
_fused("_fused_adamw_")(functools.partial(_adam, True))


@_fused("_fused_sgd_")
def _sgd(
    parameter: Tensor, grad: Tensor, buffer: Tensor | None, *, lr: float, weight_decay: float, momentum: float,
    dampening: float, nesterov: bool, maximize: bool, is_first_step: bool,
) -> None:  # fmt: skip
    """The same ops, and so the same bits, as the unfused optimizer."""
    grad = -grad if maximize else grad
    grad = grad.add(parameter, alpha=weight_decay) if weight_decay else grad
    if momentum and buffer is not None:
        moved = buffer.copy_(grad) if is_first_step else buffer.mul_(momentum).add_(grad, alpha=1 - dampening)
        grad = grad.add(moved, alpha=momentum) if nesterov else moved
    parameter.add_(grad, alpha=-lr)


@_fused("_fused_adagrad_")
def _adagrad(
    parameter: Tensor, grad: Tensor, squares: Tensor, steps: Tensor, *, lr: float, lr_decay: float, weight_decay: float,
    eps: float, maximize: bool,
) -> None:  # fmt: skip
    grad = -grad if maximize else grad
    grad = grad.add(parameter, alpha=weight_decay) if weight_decay else grad
    rate = lr / (1 + (float(steps) - 1) * lr_decay)
    parameter.addcdiv_(grad, squares.addcmul_(grad, grad).sqrt().add_(eps), value=-rate)
