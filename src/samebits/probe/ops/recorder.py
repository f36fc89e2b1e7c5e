"""Records every op with the digests of what it read and wrote, its line, its module and its phase.

Only the trials that locate a difference do this. A dispatch mode can change bits, so no verdict rests on one.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from samebits import devices, variables
from samebits import torch_internals as internals
from samebits.probe.ops.digests import OpDigests
from samebits.probe.ops.kept_values import KeptValues
from samebits.probe.ops.kinds import COMPILED, OpKind, kind_of
from samebits.probe.ops.places import Places
from samebits.probe.ops.replay import replay
from samebits.probe.sbr.sink import Taper
from samebits.recording.device import settled
from samebits.recording.digest import PLAIN_TYPES, digest_tensor
from samebits.recording.events import IN_PLACE, MAIN, OPAQUE, RECORDED_OPS, SHARED, TASK, VIEW, Op
from samebits.runtime import backlog
from samebits.runtime.faults import Part, current_part
from samebits.runtime.imports import when_imported
from samebits.runtime.patching import on_undo, shielded, transparent, wrap
from samebits.runtime.portability import is_portable
from samebits.runtime.session import Lane, Session, now
from samebits.sources import reductions

_SIMPLE = {int, float, bool, str, complex, type(None), torch.dtype, torch.layout, torch.memory_format}
_Tensor = torch.Tensor


def observe(session: Session, taper: Taper | None) -> None:
    taper = taper if taper and taper.taping.ops else None
    if not (session.plan.ops or taper or reductions.lines(session.plan)):
        return
    # A tape still tells whether runs agree without its ops. An experiment is made for them.
    part, mode = current_part().part(RECORDED_OPS, is_needed=taper is None), None
    with part:
        mode = _install(session, taper, part)
    if taper and mode:  # This goes on if that part fails, so that the mode is left after the last step.
        _follow_the_range(session, mode)


def _install(session: Session, taper: Taper | None, part: Part) -> _Mode:
    recorder = _Recorder(session, taper, part)
    mode = _Mode(recorder)
    if not taper:
        mode.enter_for_good()
        on_undo(mode.leave)
    session.in_new_thread.append(lambda: _Mode(recorder).enter_for_good() if recorder.is_on(session.lane) else None)
    if session.plan.ops and variables.TRIAL in os.environ:  # It cannot be undone, so not in the user's own process.
        _keep_freed_memory()
    if session.plan.ops or taper:
        when_imported(
            internals.COMPILED_GRAPH_MODULE, lambda module: wrap(module.CompiledFxGraph, "__call__", recorder.region)
        )
    return mode


def _follow_the_range(session: Session, mode: _Mode) -> None:
    """A mode slows a step down and can change its bits, so it is there only for the steps that were asked for."""
    is_entered = False

    def follow() -> None:
        nonlocal is_entered
        if session.lane is session.main and is_entered != mode.recorder.is_on(session.lane):
            is_entered = not is_entered
            mode.enter_for_good() if is_entered else mode.leave()

    follow()
    session.after_step.append(follow)


def _keep_freed_memory() -> None:
    """Recording disturbs the heap, so that glibc returns tensors' pages and faults them in again at every step."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 1 << 29)
        mallopt(mmap_threshold, 1 << 25)


class _Mode(internals.DispatchMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorder, self._part = recorder, recorder.part
        self._lane = recorder.session.lane
        #: By `id`, since hashing an op is slow: what records it, and what runs it. Each entry keeps its op alive.
        self._ops: dict[int, tuple[Callable[..., Any], Callable[..., Any], Any]] = {}
        self._learn = self._part.guard(self._learn_op)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._part.is_off or not (known := self._ops.get(id(op)) or self._learn(op)):
            return op(*args, **(kwargs or {}))
        return shielded(self._part, known[0], known[1], args, kwargs or {})

    def _learn_op(self, op: Any) -> tuple[Callable[..., Any], Callable[..., Any], Any]:
        kind, recorder = kind_of(op), self.recorder

        def record(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            lane = recorder.session.lane
            # On a device, backward runs on a thread of autograd's. It belongs to the lane that made the forward pass.
            if not lane.is_native:
                self._lane = lane
            return recorder.run(kind, self._lane, sys._getframe(2).f_back, kernel, args, kwargs)

        return self._ops.setdefault(id(op), (record, internals.kernel_of(op), op))


class _Recorder:
    def __init__(self, session: Session, taper: Taper | None, part: Part) -> None:
        self.session, self._taper, self.part = session, taper, part
        self._recording = session.plan.ops or taper is not None
        self._deterministic = reductions.lines(session.plan)
        self._kept = KeptValues(session)
        self._places, self._replay = Places(), session.plan.replay
        self._digests = OpDigests(trusting="libraries" not in session.plan.control)

    def is_on(self, lane: Lane) -> bool:
        if self._taper is None:
            return self.session.folder is not None
        return lane.role in (MAIN, TASK) and self._taper.taping.has_ops(lane.step)

    @transparent
    def region(self, original: Callable[..., Any], graph: Any, inputs: list[Any]) -> Any:
        """Compiled kernels write behind the dispatcher's back, so a compiled graph counts as one op."""

        def call(_: object) -> Any:
            for tensor in _tensors(inputs, []):
                self._digests.forget(_storage_of(tensor))
            with internals.no_dispatch_modes():
                return original(graph, inputs)

        return self.run(COMPILED, self.session.lane, sys._getframe(), call, (inputs,), {})

    def run(
        self,
        kind: OpKind,
        lane: Lane,
        frame: FrameType | None,
        op: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if not self.is_on(lane) or (not kind.is_recorded and internals.next_node_number() - 1 in lane.nodes):
            return op(*args, **kwargs)
        (file, line, label, module), phase = self._places.find(lane, frame)
        if self._deterministic and f"{file}:{line}" in self._deterministic:
            op = reductions.deterministic(op)
        if not (self._recording and kind.is_recorded):
            return op(*args, **kwargs)

        if self._replay and self._replay == [
            lane.name,
            lane.step,
            *(at := (kind.name, label)),
            lane.counted_in_step(at),
        ]:
            # Guarded by itself, since what a replay returned must never be handed to the program.
            self.part.guard(lambda: self.session.fact("replays", replay(kind, op, args, kwargs)))()
        digest = self._digests.digest
        inputs: list[Any] = []
        written: list[torch.Tensor] = []
        scalars: list[Any] = []
        named = zip(kind.arguments, args, strict=False)
        for name, value in (*named, *kwargs.items()) if kwargs else named:
            if type(value) in _SIMPLE:
                scalars.append(value)
                continue
            for tensor in (value,) if type(value) in PLAIN_TYPES else _tensors(value, scalars):
                if name in kind.written:
                    written.append(tensor)
                if name not in kind.unread and (found := digest(tensor, True)):
                    inputs.append((name, *found))
                elif kind.flags == OPAQUE:
                    inputs.append((name, _storage_of(tensor), ""))
        before = _generator_state(args, kwargs) if kind.is_random else None

        result = op(*args, **kwargs)

        drew = before if before is not None and before != _generator_state(args, kwargs) else None
        produced = [result] if type(result) in PLAIN_TYPES else _tensors(result, [])
        flags = kind.flags
        if written:  # In-place foreach and fused ops return nothing; the others return what they wrote.
            if result is not written[0] or len(written) > 1:
                produced = written + [tensor for tensor in produced if not any(tensor is each for each in written)]
            if flags == IN_PLACE:
                flags = _flags_of_write(kind, written)
        if kind.may_copy_later and devices.HAS_CUDA_BUILD and produced[0].is_cpu:
            for source in filter(devices.uses_triton, _tensors(args, [])):
                torch.cuda.current_stream(source.device).synchronize()
        if kind.is_digested:
            outputs = [digest(tensor, False) or (0, "") for tensor in produced]
        else:
            outputs = [(_storage_of(tensor), "") for tensor in produced]
            for storage, _ in outputs if flags != VIEW else ():
                self._digests.forget(storage)
        if outputs:
            session = self.session
            key = (lane.name, lane.step, kind.name, label, lane.count_in_step((kind.name, label)))
            kept = self._kept.keep(key, produced) if kind.is_kept else None
            place = (session.last_rank, file, line, module, phase)
            row = (session.name, now(), *key, *place, flags, repr(scalars), drew, inputs, outputs, kept)
            if not devices.MAY_USE_TRITON:
                self._write(lane, row, flags)
            elif lane is session.main and (session.backlog or any(callable(each[-1]) for each in inputs + outputs)):
                session.backlog.add(lambda: self._write(lane, _settled(row), flags), backlog.OP)
            else:
                self._write(lane, _settled(row), flags)
        return result

    def _write(self, lane: Lane, row: tuple[Any, ...], flags: int) -> None:
        if self._taper:
            self._taper.add_op(lane, Op._make(row))
        else:
            self.session.emit_op(row, urgent=flags == OPAQUE)


def _settled(row: tuple[Any, ...]) -> tuple[Any, ...]:
    *head, inputs, outputs, kept = row
    return *head, *([(*each[:-1], settled(each[-1])) for each in group] for group in (inputs, outputs)), kept


def _tensors(value: Any, scalars: list[Any]) -> list[torch.Tensor]:
    """The tensors in an argument or a result. Whatever else has a stable text goes into `scalars`."""
    if type(value) in _SIMPLE:
        scalars.append(value)
    elif isinstance(value, (list, tuple)):
        return [tensor for member in value for tensor in _tensors(member, scalars)]
    elif isinstance(value, _Tensor):
        return [value]
    return []


def _storage_of(tensor: torch.Tensor) -> int:
    try:
        return internals.storage_identity(tensor.untyped_storage())
    except RuntimeError:  # A layout without one.
        return 0


def _flags_of_write(kind: OpKind, written: list[torch.Tensor]) -> int:
    try:
        flags = SHARED if written[0].is_cpu and written[0].untyped_storage().is_shared() else 0
        replaced = kind.written <= kind.unread and all(t.nbytes == t.untyped_storage().nbytes() for t in written)
    except RuntimeError:
        return IN_PLACE
    return flags if replaced else flags | IN_PLACE


def _generator_state(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    arguments = (*args, *kwargs.values())
    generator = next((value for value in arguments if isinstance(value, torch.Generator)), None)
    device = kwargs.get("device") or next((tensor.device for tensor in _tensors(arguments, [])), None)
    is_on_gpu = device is not None and device.type == "cuda" and torch.cuda.is_initialized()
    if is_on_gpu and devices.is_capturing():
        return None
    if generator is None and device is not None and is_on_gpu and not is_portable():  # That draws from the CPU's.
        generator = torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
    with internals.no_dispatch_modes():
        found = digest_tensor((generator or torch.default_generator).get_state())
    return found and found[1]
