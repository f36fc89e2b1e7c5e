"""`clip_grad_norm_` on the CPU without the dispatcher, with the bits of the ops that PyTorch's own makes.

It is tried against the installed PyTorch before its first use, and left unused if they differ.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits import torch_internals
from samebits.kernels.broadcasting import Formula
from samebits.kernels.cpu.elementwise import elementwise
from samebits.kernels.cpu.reduce import reduce, reduce_each
from samebits.kernels.lang.memory import rounded
from samebits.kernels.lang.values import Value
from samebits.kernels.maths.basic import minimum
from samebits.kernels.operands import FLOATS
from samebits.kernels.ops.reductions import EUCLIDEAN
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


def _norm_of(grads: list[Tensor]) -> Tensor:
    return reduce(reduce_each(grads, *EUCLIDEAN), (0,), False, grads[0].dtype, *EUCLIDEAN, 0.0)


@functools.cache
def _factor(dtype: torch.dtype) -> Formula:
    def formula(norm: Value, epsilon: Value, most: Value) -> Value:
        own = functools.partial(rounded, dtype)
        return minimum(own(own(1 / own(norm + epsilon)) * most), 1.0)

    return formula


def _scale(grads: list[Any], most: float, norm: Tensor) -> None:
    factor = elementwise(_factor(norm.dtype), norm, _EPSILON, most).item()
    for grad in grads:
        elementwise(operator.mul, grad, factor, into=grad)
    torch.autograd.graph.increment_version(grads)


@functools.cache
def _is_faithful(plain: _Halves, dtype: torch.dtype) -> bool:
    """Small gradients show the epsilon, and many limits the order of the roundings."""
    values = (torch.arange(60, device="cpu") * 7919 % 1009 / 3e7).to(dtype)
    weights = [torch.empty(shape, dtype=dtype, device="cpu") for shape in ((5, 9), (15,))]
    for most in (1e-5 * times for times in range(1, 20)):
        ours = [x.view_as(weight).clone() for x, weight in zip(values.split(45), weights, strict=True)]
        for weight, grad in zip(weights, ours, strict=True):
            weight.grad = grad.clone()
        theirs: list[Any] = [each.grad for each in weights]
        norms = plain[0](theirs), _norm_of(ours)
        plain[1](weights, most, norms[0])
        _scale(ours, most, norms[1])
        if not all(map(torch.equal, [norms[0], *theirs], [norms[1], *ours])):
            return False
    return True


def _suit(plain: _Halves, tensors: list[Any]) -> bool:
    if not (tensors and is_plain_call() and all(map(torch_internals.is_ordinary, tensors))):
        return False
    dtype = tensors[0].dtype
    are_alike = all(x.dtype is dtype and x.is_cpu and x.is_contiguous() and x.numel() for x in tensors)
    return are_alike and dtype in FLOATS and _is_faithful(plain, dtype)


def _measure(plain: _Halves, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    match args:
        case [list(grads), 2, False, None | bool()] if not kwargs and _suit(plain, grads):
            return _norm_of(grads)
    return original(*args, **kwargs)


def _clip(plain: _Halves, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    match args:
        case [list(parameters), int(most) | float(most), Tensor(ndim=0) as norm, None | bool()] if not kwargs:
            grads = [grad for each in parameters if (grad := each.grad) is not None]
            if _suit(plain, [norm, *grads]):
                return _scale(grads, float(most), norm)
    return original(*args, **kwargs)
