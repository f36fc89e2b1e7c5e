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
from samebits.probe.ops.places import NOWHERE, Places
from samebits.probe.ops.replay import replay
from samebits.recording.device import settled
from samebits.recording.digest import PLAIN_TYPES, digest_tensor
from samebits.recording.facts import RECORDED_OPS
from samebits.recording.model import IN_PLACE, OPAQUE, SHARED, VIEW, Op
from samebits.runtime import backlog
from samebits.runtime.faults import Part, current_part
from samebits.runtime.imports import wrap_on_import
from samebits.runtime.patching import on_undo, shielded, transparent
from samebits.runtime.portability import is_portable
from samebits.runtime.session import Lane, Session, now
from samebits.runtime.sinks import OPS
from samebits.sources import reductions

_SIMPLE = {int, float, bool, str, complex, type(None), torch.dtype, torch.layout, torch.memory_format}
_Tensor = torch.Tensor


def observe(session: Session) -> None:
    """Record the ops that the sink wants, and run those of the plan's lines with deterministic algorithms."""
    is_experiment = bool(session.plan.observe.ops or reductions.lines(session.plan))
    if not (is_experiment or session.sink.may_want_ops()):
        return
    # A recorded run still tells whether runs agree without its ops. An experiment is made for them.
    part, mode = current_part().part(RECORDED_OPS, is_needed=is_experiment), None
    with part:
        mode = _install(session, part, is_experiment=is_experiment)
    if mode:  # This goes on if that part fails, so that the mode is left after the last step.
        _follow_the_range(session, mode)


def _install(session: Session, part: Part, *, is_experiment: bool) -> _Mode:
    recorder = _Recorder(session, part)
    mode = _Mode(recorder)
    session.lane.nodes[internals.next_node_number() - 1] = NOWHERE  # In process, earlier runs have made nodes.
    session.in_new_thread.append(lambda: _Mode(recorder).enter_for_good() if recorder.is_on(session.lane) else None)
    if session.plan.observe.ops and variables.TRIAL in os.environ:  # It cannot be undone, so not in the user's process.
        _keep_freed_memory()
    if session.plan.observe.ops or not is_experiment:
        wrap_on_import(internals.COMPILED_GRAPH_MODULE, "CompiledFxGraph.__call__", recorder.region)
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
    session.in_new_process.append(follow)
    on_undo(lambda: mode.leave() if is_entered else None)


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
        #: Before Python 3.12, the tracing of lines slows every function down, and costs nothing to switch.
        self._pauses_tracing = sys.version_info < (3, 12) and recorder.session.plan.observe.ops
        self._learn = self._part.guard(self._learn_op)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._part.is_off or not (known := self._ops.get(id(op)) or self._learn(op)):
            return op(*args, **(kwargs or {}))
        if self._pauses_tracing and (tracer := sys.gettrace()):
            sys.settrace(None)
            try:
                return shielded(self._part, known[0], known[1], args, kwargs or {})
            finally:
                sys.settrace(tracer)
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
    def __init__(self, session: Session, part: Part) -> None:
        self.session, self.part = session, part
        self._deterministic = reductions.lines(session.plan)
        self._kept = KeptValues(session)
        self._places, self._replay = Places(), session.plan.observe.replay
        self._digests = OpDigests(trusting="libraries" not in session.plan.inputs.control)

    def is_on(self, lane: Lane) -> bool:
        return bool(self._deterministic) or self.session.sink.wants(lane, OPS)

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
        session = self.session
        is_wanted = session.sink.wants(lane, OPS)
        if not (is_wanted or self._deterministic):
            return op(*args, **kwargs)
        if not kind.is_recorded and internals.next_node_number() - 1 in lane.nodes:
            return op(*args, **kwargs)
        (file, line, label, module), phase = self._places.find(lane, frame)
        if self._deterministic and f"{file}:{line}" in self._deterministic:
            op = reductions.deterministic(op, kind.name)
        if not (is_wanted and kind.is_recorded):
            return op(*args, **kwargs)

        name_and_line = kind.name, label
        if self._replay and self._replay == [lane.name, lane.step, *name_and_line, lane.counted_in_step(name_and_line)]:
            # Guarded by itself, since what a replay returned must never be handed to the program.
            self.part.guard(lambda: session.report(replay(kind, op, args, kwargs)))()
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
        produced = [result] if type(result) in PLAIN_TYPES else _tensors(kind.without_scratch(result), [])
        flags = kind.flags
        if written:  # In-place foreach and fused ops return nothing; the others return what they wrote.
            if result is not written[0] or len(written) > 1:
                produced = written + [tensor for tensor in produced if not any(tensor is each for each in written)]
            if flags == IN_PLACE:
                flags = _flags_of_write(kind, written)
        if kind.may_copy_later and devices.HAS_CUDA_BUILD and produced[0].is_cpu:
            for source in filter(devices.uses_triton, _tensors(args, [])):
                torch.cuda.current_stream(source.device).synchronize()
        outputs: list[Any]
        if kind.is_digested:
            outputs = [digest(tensor, False) or (0, "") for tensor in produced]
        else:
            outputs = [(_storage_of(tensor), "") for tensor in produced]
            if flags != VIEW:
                for storage, _ in outputs:
                    self._digests.forget(storage)
        if outputs:
            key = (lane.name, lane.step, kind.name, label, lane.count_in_step(name_and_line))
            kept = self._kept.keep(key, produced) if kind.is_kept else None
            place = (session.last_rank, file, line, module, phase)
            event = Op(*key, session.name, now(), *place, flags, repr(scalars), drew, inputs, outputs, kept)
            if not devices.MAY_USE_TRITON:
                session.sink.add_op(lane, event)
            elif lane is session.main and (session.backlog or any(callable(each[-1]) for each in inputs + outputs)):
                session.backlog.add(lambda: session.sink.add_op(lane, _settled(event)), backlog.OP)
            else:
                session.sink.add_op(lane, _settled(event))
        return result


def _settled(op: Op) -> Op:
    """With the digests that were still on a device."""
    inputs = [(name, storage, settled(digest)) for name, storage, digest in op.inputs]
    return op._replace(inputs=inputs, outputs=[(storage, settled(digest)) for storage, digest in op.outputs])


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
