"""`samebits.assert_equivalent`: a comparison of two functions, in the process that calls it."""

from __future__ import annotations

import collections
import contextlib
import random
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy.random
import torch

from samebits import marks
from samebits import torch_internals as internals
from samebits.analysis.findings import PASSING
from samebits.assertion import check_call, copied
from samebits.commands.compare import compare
from samebits.errors import ReproducibilityWarning
from samebits.masking import masked_copy
from samebits.plan import Plan
from samebits.probe.results.contents import tensors_of, values_of
from samebits.recording.model import READOUT, SAVE
from samebits.recording.nodes import HANDED
from samebits.recording.scratch import ScratchRecording
from samebits.report import terminal
from samebits.runtime.session import Session
from samebits.trials import in_process

#: Takes the tensors in a value for results of a kind, under a name.
Show = Callable[[str, object, str], None]
_MOST_READ_OUT = 100


def assert_equivalent(
    reference: Callable[..., object],
    rewrite: Callable[..., object],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Raise AssertionError with a report unless two functions or modules differ at most in rounding.

    It compares what they return, and the gradients of that for their weights and float arguments, as `samebits compare`
    does. Each call gets a deep copy of the callable and the arguments, and global generators with the same seed.
    `torch.compile` forgets what it has compiled so far.
    """
    __tracebackhide__ = True
    for each in (reference, rewrite):
        check_call("assert_equivalent", each, args)
    errors: list[Exception] = []
    calls = _Calls()

    def run_side(side: int, plan: Plan, purpose: str) -> ScratchRecording:
        def work(observe: Callable[[], Session]) -> bool:
            function, arguments, keywords = copied((reference, rewrite)[side], list(args), dict(kwargs or {}))
            if internals.COMPILER_MODULE in sys.modules:
                torch.compiler.reset()  # So that it hands its graphs to a backend again.
            show = _hold_readouts(observe(), calls.read_out)
            for seed in (random.seed, numpy.random.seed, torch.manual_seed):
                seed(0)
            try:
                calls.call(side, function, arguments, keywords, show)
            except Exception as error:
                errors.append(error)
            return not errors

        return runners.enter_context(in_process.runner(work))(plan, purpose, lambda _: False)

    with contextlib.ExitStack() as runners:
        outcome = compare(run_side)
        if errors and isinstance(errors[0], RuntimeError):
            refusal, calls.differentiates = errors.pop(), False
            outcome = compare(run_side)
            outcome.not_observed.append(f"the gradients, since asking for them raises an error: {refusal}")
    if errors:
        raise errors[0]
    first, second = (list(each.values()) for each in calls.shapes)
    if first != second:
        raise AssertionError(f"the reference returns values of the shapes {first}, and the rewrite of {second}")
    if calls.writes[0] != calls.writes[1]:
        outcome.not_observed.append(
            f"what only the {'rewrite' if calls.writes[1] else 'reference'} writes to its arguments"
        )
    if outcome.verdict not in PASSING:
        raise AssertionError(terminal.render(outcome, None, 120).plain)
    for what in outcome.not_observed:
        warnings.warn(masked_copy(f"samebits did not observe {what}"), ReproducibilityWarning, stacklevel=2)


def _hold_readouts(session: Session, held: collections.deque[object]) -> Show:
    """What a function reads out of a tensor matters only through what it returns."""
    results = session.shared["results"]
    show: Show = results.shown
    results.shown = lambda kind, value, label: held.append(value) if kind == READOUT else show(kind, value, label)
    return show


class _Calls:
    """Calls the two sides, and knows what the reference has returned and has done to its buffers and arguments."""

    def __init__(self) -> None:
        #: Not every function can be given tensors that need a gradient.
        self.differentiates = True
        #: For each side: the shape of each returned value by its path, and whether it writes to an argument.
        self.shapes: list[dict[str, tuple[int, ...]]] = [{}, {}]
        self.writes = [False, False]
        self.read_out = collections.deque[object](maxlen=_MOST_READ_OUT)

    def call(self, side: int, function: Any, args: list[Any], kwargs: dict[str, Any], show: Show) -> None:
        inputs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        def with_gradient(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in inputs and self.differentiates and _is_variable(tensor):
                leaf = tensor.detach().requires_grad_()
                inputs[id(tensor)] = leaf, leaf.clone()  # The function may write to it.
            return inputs[id(tensor)][1] if id(tensor) in inputs else tensor

        given = internals.map_tensors(with_gradient, (args, kwargs))
        versions = _versions(given)
        with torch.set_grad_enabled(self.differentiates and torch.is_grad_enabled()):
            returned = function(*given[0], **given[1])
        self.writes[side] = _versions(given) != versions
        outputs, read_out = self._in_order(side, returned), list(self.read_out)
        self.read_out.clear()
        if len(outputs) > len(tensors_of(returned)):  # Python was given exact values, so its numbers show no error.
            show(HANDED, read_out, "")
        for position, tensor in enumerate(outputs):
            marks.watch(f"returned tensor {position}" if position else "returned", tensor)
        outputs = [tensor for tensor in outputs if tensor.requires_grad and tensor.layout == torch.strided]
        if outputs:
            torch.autograd.backward(outputs, [_weights_for(tensor) for tensor in outputs])
        for position, (leaf, _) in enumerate(inputs.values() if torch.is_grad_enabled() else ()):
            gradient = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
            marks.watch(f"gradient of float argument {position}", gradient)
        if isinstance(function, torch.nn.Module) and (buffers := dict(function.named_buffers())):
            show(SAVE, buffers, "")

    def _in_order(self, side: int, returned: object) -> list[torch.Tensor]:
        """Values go by their keys if the two sides have the same ones, and else by position."""
        named = values_of(returned)
        if side and {name for name, _ in named} == self.shapes[0].keys():
            named.sort(key=lambda pair: list(self.shapes[0]).index(pair[0]))
        self.shapes[side] = {name: tuple(each.shape) for name, each in named if not each.is_nested}
        return [each for _, each in named]


def _versions(value: object) -> list[int]:
    return [internals.version_of(each) for _, each in tensors_of(value) if not each.is_inference()]


def _is_variable(tensor: torch.Tensor) -> bool:
    """One with only two values, as a mask has, is not, unless it asks for a gradient."""
    if tensor.requires_grad or not (tensor.is_floating_point() and tensor.layout == torch.strided):
        return tensor.requires_grad
    with internals.no_dispatch_modes():
        return tensor.numel() < 3 or len(tensor.detach().unique()) > 2


def _weights_for(output: torch.Tensor) -> torch.Tensor:
    """Unequal, since a plain sum has no gradient after a softmax or a norm. Even bfloat16 holds them exactly."""
    generator = torch.Generator().manual_seed(output.numel())
    return ((torch.randint(-128, 128, output.shape, generator=generator) + 0.5) / 64).to(output.device, output.dtype)
