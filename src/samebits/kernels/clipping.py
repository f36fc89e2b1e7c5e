"""`clip_grad_norm_` on the CPU without the dispatcher, with the bits of the ops that PyTorch's own makes.

It is tried against the installed PyTorch before its first use, and left unused if they differ.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits import torch_internals
from samebits.kernels.broadcasting import Formula
from samebits.kernels.cpu.elementwise import elementwise, updater
from samebits.kernels.cpu.reduce import reducer_of_totals
from samebits.kernels.lang.memory import rounded
from samebits.kernels.lang.values import Value
from samebits.kernels.maths.basic import minimum
from samebits.kernels.operands import FLOATS
from samebits.kernels.ops.reductions import EUCLIDEAN
from samebits.kernels.plans import Plans
from samebits.kernels.shortcut import is_plain_call
from samebits.runtime import patching

_EPSILON = 1e-6

#: PyTorch's functions that take the norm, and that scale the gradients by it.
_Halves = tuple[Callable[..., Tensor], Callable[..., None]]


def install(changes: contextlib.ExitStack) -> None:
    """Until `changes` is closed."""
    owner, measure, clip = torch_internals.clipping_halves()
    plain = getattr(owner, measure), getattr(owner, clip)
    changes.callback(patching.wrap(owner, measure, functools.partial(_measure, plain)))
    changes.callback(patching.wrap(owner, clip, functools.partial(_clip, plain)))


@functools.cache
def _factor(dtype: torch.dtype) -> Formula:
    def formula(norm: Value, epsilon: Value, most: Value) -> Value:
        own = functools.partial(rounded, dtype)
        return minimum(own(own(1 / own(norm + epsilon)) * most), 1.0)

    return formula


class _Plan:
    """For gradients of these forms."""

    def __init__(self, grads: Sequence[Tensor]) -> None:
        self.dtype, self.norm_of = grads[0].dtype, reducer_of_totals(grads, *EUCLIDEAN)
        self._kernels: list[Any] = [updater(operator.mul, [each], 1.0) for each in grads]

    def scale(self, grads: list[Tensor], most: float, norm: Tensor) -> None:
        factor = elementwise(_factor(self.dtype), norm, _EPSILON, most).item()
        for kernel, place in zip(self._kernels, map(Tensor.data_ptr, grads), strict=True):
            kernel(place, factor, place)
        torch.autograd.graph.increment_version(grads)


@functools.cache
def _is_faithful(plain: _Halves, dtype: torch.dtype) -> bool:
    """Small gradients show the epsilon, and many limits the order of the roundings."""
    values = (torch.arange(60, device="cpu") * 7919 % 1009 / 3e7).to(dtype)
    weights = [torch.empty(shape, dtype=dtype, device="cpu") for shape in ((5, 9), (15,))]
    plan = _Plan(weights)
    for most in (1e-5 * times for times in range(1, 20)):
        ours = [x.view_as(weight).clone() for x, weight in zip(values.split(45), weights, strict=True)]
        for weight, grad in zip(weights, ours, strict=True):
            weight.grad = grad.clone()
        theirs: list[Any] = [each.grad for each in weights]
        norms = plain[0](theirs), plan.norm_of(ours)
        plain[1](weights, most, norms[0])
        plan.scale(ours, most, norms[1])
        if not all(map(torch.equal, [norms[0], *theirs], [norms[1], *ours])):
            return False
    return True


def _planned(grads: Sequence[Tensor], plain: _Halves) -> _Plan | None:
    dtype = grads[0].dtype
    are_alike = all(x.dtype is dtype and x.is_cpu and x.is_contiguous() and x.numel() for x in grads)
    return _Plan(grads) if are_alike and dtype in FLOATS and _is_faithful(plain, dtype) else None


_plans = Plans(_planned)


def _measure(plain: _Halves, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    match args:
        case [list(grads), 2, False, None | bool()] if not kwargs and is_plain_call():
            if plan := _plans.get(grads, plain):
                return plan.norm_of(grads)
    return original(*args, **kwargs)


def _clip(plain: _Halves, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    match args:
        case [list(parameters), int(most) | float(most), Tensor(ndim=0, is_cpu=True) as norm, None | bool()]:
            grads = [grad for each in parameters if (grad := each.grad) is not None]
            plan = _plans.get(grads, plain) if not kwargs and is_plain_call() else None
            if plan and norm.dtype is plan.dtype and torch_internals.is_ordinary(norm):
                return plan.scale(grads, float(most), norm)
    return original(*args, **kwargs)
