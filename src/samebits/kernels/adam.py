"""Adam and AdamW in one pass over each parameter, with the bits of the nine ops that PyTorch's default step makes.

The formula is tried against the installed PyTorch before its first use, and left unused if they differ.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits import devices, torch_internals
from samebits.kernels.backend import update
from samebits.kernels.broadcasting import Formula
from samebits.kernels.cpu.elementwise import updater
from samebits.kernels.lang.memory import rounded
from samebits.kernels.lang.values import Value, fma, sqrt
from samebits.kernels.maths.basic import maximum
from samebits.kernels.operands import FLOATS
from samebits.kernels.ops.arithmetic import lerp
from samebits.kernels.plans import Plans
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


#: For each parameter, the formula, its kernel on the CPU, and the type of its count of steps.
_Plan = list[tuple[Formula, Callable[..., None] | None, Any]]


def _planned(tensors: Sequence[Tensor], decays: bool, *switches: bool) -> _Plan | None:
    """The tensors are all parameters, all gradients and so on, with the counts of steps last."""
    count, plan = len(tensors) // (5 + bool(switches[0])), _Plan()
    for at in range(count):
        parameter, grad, *state, counter = tensors[at::count]
        kinds = {(x.dtype, x.device, x.shape) for x in (parameter, grad, *state)}
        is_count = counter.is_cpu and counter.dtype in _COUNTERS and counter.numel() == 1
        if len(kinds) > 1 or parameter.dtype not in FLOATS or not is_count:
            return None
        formula = _formula(parameter.dtype, *switches, decays)
        is_here = not devices.uses_triton(parameter)
        kernel = updater(formula, (parameter, *state), grad, *[0.0] * 7) if is_here else None
        plan.append((formula, kernel, _COUNTERS[counter.dtype]))
    return plan


def _in_one_pass(plan: _Plan, lists: Sequence[list[Tensor]], options: dict[str, Any]) -> None:
    lr, beta1, beta2, decay, eps = map(options.__getitem__, _NUMBERS)
    numbers = 1 - lr * decay if options["decoupled_weight_decay"] else decay, 1 - beta1, beta2, 1 - beta2
    parameters, grads, means, squares, largest, counters = lists
    for at, (formula, kernel, kind) in enumerate(plan):
        counter = kind.from_address(counters[at].data_ptr())
        counter.value += 1
        step, targets = counter.value, (parameters[at], means[at], squares[at], *largest[at : at + 1])
        corrections = (1 - beta2**step) ** 0.5, eps, -(lr / (1 - beta1**step))
        if kernel is None:
            update(formula, targets, grads[at], *numbers, *corrections)
        else:
            places = [*map(Tensor.data_ptr, targets)]
            kernel(*places, grads[at].data_ptr(), *numbers, *corrections, *places)
    torch.autograd.graph.increment_version([*parameters, *means, *squares, *largest, *counters])


@functools.cache
def _is_faithful(plain: Callable[..., None], dtype: torch.dtype, decays: bool, *switches: bool) -> bool:
    options: dict[str, Any] = dict(
        zip(_NUMBERS + _SWITCHES, (0.3, 0.9, 0.7, 0.1 * decays, 0.01, *switches), strict=True)
    )
    outcomes = []
    for is_ours in (False, True):
        rows = [x.to(dtype) for x in (torch.arange(5 * 199, device="cpu") * 7919 % 1009 / 331).view(5, -1)]
        counter = torch.ones((), dtype=torch.float32, device="cpu")
        lists = *([x] for x in rows[:4]), rows[4:] if options["amsgrad"] else [], [counter]
        if is_ours:
            plan = _planned([*itertools.chain(*lists)], decays, *switches)
            assert plan
            _in_one_pass(plan, lists, options)
        else:
            plain(*lists, **options, **dict.fromkeys(_OFF))
        outcomes.append(torch.cat([*rows, counter[None].to(dtype)]))
    return torch.equal(*outcomes)


def _checked(tensors: Sequence[Tensor], plain: Callable[..., None], *settings: bool) -> _Plan | None:
    plan = _planned(tensors, *settings)
    return plan if plan and all(_is_faithful(plain, x.dtype, *settings) for x in tensors[: len(plan)]) else None


_plans = Plans(_checked)


def _step(plain: Callable[..., None], original: Callable[..., None], *lists: list[Tensor], **options: Any) -> None:
    if _suits(lists, options):
        settings = options["weight_decay"] != 0, *map(options.__getitem__, _SWITCHES)
        if plan := _plans.get([*itertools.chain(*lists)], plain, *settings):
            return _in_one_pass(plan, lists, options)
    return original(*lists, **options)


def _suits(lists: tuple[list[Tensor], ...], options: dict[str, Any]) -> bool:
    if len(lists) != 6 or options.keys() != _KNOWN or not is_plain_call() or torch.is_grad_enabled():
        return False
    count = len(lists[0])
    if [*map(len, lists)] != [count, count, count, count, count * bool(options["amsgrad"]), count]:
        return False
    are_off = {*map(id, map(options.__getitem__, _OFF))} <= {id(None), id(False)}
    return are_off and {*map(type, map(options.__getitem__, _NUMBERS))} <= {int, float}
