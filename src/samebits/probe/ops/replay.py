"""Runs one op many times on copies of the inputs that the program gave it: as it is, and on each core alone.

On a core alone everything that software can pin is pinned: one thread, deterministic algorithms, and memory that no one
else writes to. The cores take turns, so that what changes with time does not pass for a trait of one of them. The same
op in float64 gives a known answer, which tells an output that is wrong from one that is only rounded another way.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch

from samebits import torch_internals as internals
from samebits.probe.ops.kept_values import is_plain
from samebits.probe.ops.kinds import OpKind
from samebits.probe.results.contents import parts_of
from samebits.recording import generators
from samebits.recording.facts import Replays, signature
from samebits.runtime import processors
from samebits.runtime.session import now
from samebits.sources.reductions import needs_strictness

#: A round has this many replays as the op is, and as many on each core.
_IN_A_ROUND, _LEAST_ROUNDS, _MOST_ROUNDS = 4, 2, 25
#: What the rounds beyond the least may take in all.
_NANOSECONDS = 10**10
#: An output is wrong if it is this many times as far from the known answer as rounding could be expected to put it.
_MARGIN = 16
#: Kernels may go by the alignment of their data, so a copy starts at a multiple of this many elements.
_ALIGNMENT = 64

Change = Callable[[torch.Tensor], torch.Tensor]


def replay(kind: OpKind, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Replays:
    """Its arguments and the generators are left as they were."""
    tensors = _tensors([*args, *kwargs.values()])
    is_on_cpu = all(each.is_cpu for each in tensors)
    cores = processors.cores() if is_on_cpu else []
    call = _Call(kind, op, args, kwargs)
    together: list[str] = []
    by_core: dict[str, list[str]] = {}
    deadline = now() + _NANOSECONDS
    for done in range(_MOST_ROUNDS):
        if done >= _LEAST_ROUNDS and now() > deadline:
            break
        together += [call.sign() for _ in range(_IN_A_ROUND)]
        for core in cores:
            switch = internals.deterministic_algorithms(warn_only=not needs_strictness(kind.name))
            with contextlib.suppress(OSError), processors.alone_on(core), switch:
                by_core.setdefault(str(core), []).extend(call.sign() for _ in range(_IN_A_ROUND))
    is_shared = any(is_plain(each) and each.is_cpu and each.untyped_storage().is_shared() for each in tensors)
    replays = Replays(torch.get_num_threads() if is_on_cpu else 0, together, by_core, is_shared)
    with contextlib.suppress(RuntimeError, TypeError):  # The op does not take float64, or the device lacks the memory.
        return _judged(replays, call) if kind.name.startswith("aten.") and not kind.is_random else replays
    return replays


class _Call:
    """An op with its arguments as they were at one moment."""

    def __init__(self, kind: OpKind, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._kind, self._op, self._positional = kind, op, len(args)
        named = dict(zip(kind.arguments, args, strict=False)) | kwargs
        self._named = {name: _changed(value, _copy) for name, value in named.items()}
        self._generators = [(each, each.get_state()) for each in named.values() if isinstance(each, torch.Generator)]
        #: By signature, the outputs of the first few replays that differ.
        self.outputs: dict[str, list[torch.Tensor]] = {}

    def run(self, change: Change) -> list[Any]:
        """What it returns, and what it writes to."""
        values = [(name, _changed(value, change)) for name, value in self._named.items()]
        with generators.restored() if self._kind.is_random else contextlib.nullcontext():
            result = self._op(*(value for _, value in values[: self._positional]), **dict(values[self._positional :]))
        for generator, state in self._generators:
            generator.set_state(state)
        return [self._kind.without_scratch(result), *(value for name, value in values if name in self._kind.written)]

    def longest_sum(self, outputs: list[torch.Tensor]) -> int:
        """A bound on the terms that go into one element."""
        _, name, overload = self._kind.name.split(".")
        if torch.Tag.pointwise in getattr(getattr(torch.ops.aten, name), overload).tags:
            return 1
        return max(each.numel() for each in _tensors([*self._named.values(), *outputs]))

    def sign(self) -> str:
        outputs = self.run(_copy)
        found = signature(part.digest for each in outputs for part in parts_of(each, later=False))
        if len(self.outputs) < _IN_A_ROUND:
            self.outputs.setdefault(found, _tensors(outputs))
        return found


def _judged(replays: Replays, call: _Call) -> Replays:
    """With what a known answer says, if there is one."""
    first = next(iter(call.outputs.values()))
    floats = [at for at, each in enumerate(first) if each.is_floating_point() and each.numel()]
    if not floats or any(first[at].dtype == torch.float64 or not is_plain(first[at]) for at in floats):
        return replays
    epsilon, noise = max(torch.finfo(first[at].dtype).eps for at in floats), torch.Generator().manual_seed(0)

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(torch.float64, copy=True) if tensor.is_floating_point() else _copy(tensor)

    def jiggle(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return _copy(tensor)
        shifts = torch.randn(tensor.shape, generator=noise, dtype=torch.float64).to(tensor.device)
        return widen(tensor) * (1 + epsilon * shifts)

    def distance(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> float:
        return max(_distance(ours[at], theirs[at]) for at in floats)

    # Each core may vouch for itself. Software that goes by the core would do so in float64 too.
    answers = [_tensors(call.run(widen))]
    for core in {outputs[0]: int(core) for core, outputs in replays.by_core.items()}.values():
        with processors.alone_on(core):
            answers.append(_tensors(call.run(widen)))
    errors = {name: min(distance(outputs, each) for each in answers) for name, outputs in call.outputs.items()}
    # Rounding grows with the size of the answer, with cancellation, and with the length of a sum.
    size = max(_distance(answers[0][at].nan_to_num(0, 0, 0), answers[0][at].new_zeros(())) for at in floats)
    with processors.alone_on(int(next(iter(replays.by_core)))) if replays.by_core else contextlib.nullcontext():
        sensitivity = distance(_tensors(call.run(jiggle)), _tensors(call.run(widen)))
    tolerance = _MARGIN * max(epsilon * size * math.sqrt(call.longest_sum(first)), sensitivity)
    if not math.isfinite(tolerance) or min(errors.values()) > tolerance:  # Then it is the answer that is in doubt.
        return replays
    return replays._replace(tolerance=tolerance, wrong=[name for name, error in errors.items() if error > tolerance])


def _distance(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    a, b = ours.double(), theirs.double()
    apart = torch.where((a == b) | (a.isnan() & b.isnan()), 0, (a - b).abs().nan_to_num(math.inf, math.inf))
    return float(internals.plain_item(apart.max()))


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def _changed(value: Any, change: Change) -> Any:
    if isinstance(value, list | tuple):
        return [_changed(each, change) for each in value]
    return change(value.detach()) if isinstance(value, torch.Tensor) else value


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, by which an op chooses its kernel."""
    if not is_plain(tensor) or not tensor.numel() or tensor.is_conj() or tensor.is_neg():
        return tensor.clone()
    offset = int(tensor.storage_offset())
    lead = offset % _ALIGNMENT
    span = lead + 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided([span], [1], offset - lead).clone().as_strided(tensor.shape, tensor.stride(), lead)
