"""Adam and AdamW in one pass over each parameter, with the bits of the nine ops that PyTorch's default step makes.

The formula is tried against the installed PyTorch before its first use, and left unused if they differ.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits import torch_internals
from samebits.kernels.backend import update
from samebits.kernels.broadcasting import Formula
from samebits.kernels.lang.memory import rounded
from samebits.kernels.lang.values import Value, fma, sqrt
from samebits.kernels.maths.basic import maximum
from samebits.kernels.operands import FLOATS
from samebits.kernels.ops.arithmetic import lerp
from samebits.kernels.shortcut import is_plain_call
from samebits.runtime import patching

_NUMBERS = ("lr", "beta1", "beta2", "weight_decay", "eps")
_SWITCHES = ("amsgrad", "maximize", "decoupled_weight_decay")
_OFF = ("has_complex", "capturable", "differentiable", "grad_scale", "found_inf")
_KNOWN = frozenset(_NUMBERS + _SWITCHES + _OFF)
_COUNTERS = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}


def install(changes: contextlib.ExitStack) -> None:
    """Until `changes` is closed."""
    owner, name = torch_internals.adam_step()
    changes.callback(patching.wrap(owner, name, functools.partial(_step, getattr(owner, name))))


@functools.cache
def _formula(dtype: torch.dtype, amsgrad: bool, maximize: bool, is_decoupled: bool, decays: bool) -> Formula:
    def formula(parameter: Value, mean: Value, square: Value, *rest: Value) -> tuple[Value, ...]:
        grad, decay, share1, beta2, share2, correction, eps, step_size = rest[amsgrad:]
        own, grad = functools.partial(rounded, dtype), -grad if maximize else grad
        if decays and is_decoupled:
            parameter = own(parameter * decay)
        elif decays:
            grad = own(fma(parameter, decay, grad))
        mean, square = own(lerp(mean, grad, share1)), own(fma(share2 * grad, grad, own(square * beta2)))
        used = maximum(rest[0], square) if amsgrad else square
        parameter = parameter + step_size * mean / own(own(own(sqrt(used)) / correction) + eps)
        return (parameter, mean, square, used)[: 3 + amsgrad]

    return formula


def _in_one_pass(*lists: list[Tensor], **options: Any) -> None:
    (lr, beta1, beta2, decay, eps), switches = map(options.__getitem__, _NUMBERS), [options[name] for name in _SWITCHES]
    numbers = 1 - lr * decay if options["decoupled_weight_decay"] else decay, 1 - beta1, beta2, 1 - beta2
    parameters, grads, means, squares, largest, counters = lists
    for at, parameter in enumerate(parameters):
        counter = _COUNTERS[counters[at].dtype].from_address(counters[at].data_ptr())
        counter.value += 1
        step, targets = counter.value, (parameter, means[at], squares[at], *largest[at : at + 1])
        corrections = (1 - beta2**step) ** 0.5, eps, -(lr / (1 - beta1**step))
        update(_formula(parameter.dtype, *switches, decay != 0), targets, grads[at], *numbers, *corrections)
    torch.autograd.graph.increment_version([*parameters, *means, *squares, *largest, *counters])


@functools.cache
def _is_faithful(plain: Callable[..., None], dtype: torch.dtype, decays: bool, *switches: bool) -> bool:
    options: dict[str, Any] = dict(
        zip(_NUMBERS + _SWITCHES, (0.3, 0.9, 0.7, 0.1 * decays, 0.01, *switches), strict=True)
    )
    outcomes = []
    for function in (functools.partial(plain, **dict.fromkeys(_OFF)), _in_one_pass):
        rows = [x.to(dtype) for x in (torch.arange(5 * 199, device="cpu") * 7919 % 1009 / 331).view(5, -1)]
        counter = torch.ones((), dtype=torch.float32, device="cpu")
        function(*([x] for x in rows[:4]), rows[4:] if options["amsgrad"] else [], [counter], **options)
        outcomes.append(torch.cat([*rows, counter[None].to(dtype)]))
    return torch.equal(*outcomes)


def _step(plain: Callable[..., None], original: Callable[..., None], *lists: list[Tensor], **options: Any) -> None:
    if _suits(lists, options):
        settings = options["weight_decay"] != 0, *(options[name] for name in _SWITCHES)
        if all(_is_faithful(plain, dtype, *settings) for dtype in {each.dtype for each in lists[0]}):
            return _in_one_pass(*lists, **options)
    return original(*lists, **options)


def _suits(lists: tuple[list[Tensor], ...], options: dict[str, Any]) -> bool:
    if len(lists) != 6 or options.keys() != _KNOWN or not is_plain_call() or torch.is_grad_enabled():
        return False
    if any(options[name] not in (None, False) for name in _OFF if not isinstance(options[name], Tensor)):
        return False
    if not all(type(options[name]) in (int, float) for name in _NUMBERS) or options["grad_scale"] is not None:
        return False
    *tensors, counters = (each for each in lists if each) if lists[0] else ([],)
    if not all(each.is_cpu and each.dtype in _COUNTERS and each.numel() == 1 for each in counters):
        return False
    kinds = [[(x.dtype, x.device, x.shape) if torch_internals.is_ordinary(x) else None for x in own] for own in tensors]
    return bool(kinds) and all(own == kinds[0] for own in kinds) and all(x and x[0] in FLOATS for x in kinds[0])
