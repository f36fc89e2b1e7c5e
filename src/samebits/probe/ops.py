"""Records every op with the digests of what it read and wrote, its line, its module and its phase.

Only the trials that locate a difference do this. A dispatch mode can change bits, so no verdict rests on one.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch

from samebits import torch_internals as internals
from samebits.probe.kept_values import KeptValues
from samebits.probe.module_paths import ModulePaths
from samebits.probe.results import label_of
from samebits.recording.digest import digest_tensor
from samebits.recording.events import COMPILED_REGION, FRESH, IMPORTED, IN_PLACE, OPAQUE, SHARED, VIEW, WORKER, Site
from samebits.recording.hashing import hash_bytes
from samebits.runtime import sites
from samebits.runtime.imports import when_imported
from samebits.runtime.patching import transparent, wrap
from samebits.runtime.session import Lane, Session, now
from samebits.sources import reductions

_FRESH = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_VIEWS = {"_unsafe_view", "set_", "resize_", "resize_as_", "detach_", "record_stream"}
#: Views that pick elements. Other indices give other values, so theirs are worth keeping.
_SELECTING = {"aten.slice.Tensor", "aten.select.int"}
#: These never read what their first argument held, which is often garbage.
_OVERWRITING = {"copy_", "fill_", "zero_", "uniform_", "normal_", "bernoulli_", "random_", "exponential_", "cauchy_"}
#: A collective may still be writing when it returns, so it is recorded without digests.
_COLLECTIVES = {"c10d", "_c10d_functional", "_c10d_functional_autograd"}
_SIMPLE = {int, float, bool, str, complex, type(None), torch.dtype, torch.layout, torch.memory_format}
_DENSE = (torch.Tensor, torch.nn.Parameter)
_NODES_REMEMBERED = 1 << 16


class _Kind(NamedTuple):
    """What can be worked out once for each op."""

    name: str
    flags: int
    arguments: list[str]
    written: frozenset[str]
    unread: frozenset[str]
    is_random: bool
    is_ignored: bool = False


def _kind_of(op: Any) -> _Kind:
    namespace = getattr(op, "namespace", "")
    base = op.__name__.partition(".")[0]
    schema = internals.schema_arguments(op)
    written = frozenset(name for name, writes, _ in schema if writes)
    unread = {name for name, _, is_out in schema if is_out}
    if base in _OVERWRITING or (base.endswith("_like") or base.startswith("new_")):
        unread.add("self")
    tags = getattr(op, "tags", ())
    if base in ("lift_fresh", "lift_fresh_copy"):
        flags = IMPORTED
    elif base in _FRESH:
        flags = FRESH
    elif base in _VIEWS or getattr(op, "is_view", False) or torch.Tag.inplace_view in tags:
        flags = VIEW
    elif namespace in _COLLECTIVES:
        flags = OPAQUE
    else:
        flags = IN_PLACE if written else 0
    names = [name for name, _, _ in schema]
    random = torch.Tag.nondeterministic_seeded in tags
    return _Kind(str(op), flags, names, written, frozenset(unread), random, namespace in ("profiler", "prim"))


def observe(session: Session) -> None:
    if not session.plan.ops and not reductions.lines(session.plan):
        return
    recorder = _Recorder(session)
    _Mode(recorder).enter_for_good()
    session.in_new_thread.append(lambda: _Mode(recorder).enter_for_good())
    if session.plan.ops:
        when_imported(
            internals.COMPILED_GRAPH_MODULE, lambda module: wrap(module.CompiledFxGraph, "__call__", recorder.region)
        )


class _Mode(internals.DispatchMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder = recorder
        self._forward_lane: Lane | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # On a device, backward runs on a thread of autograd's. It belongs to the lane that made the forward pass.
        lane = self._recorder.session.lane
        if lane.name.endswith("/native"):
            lane = self._forward_lane or lane
        else:
            self._forward_lane = lane
        return self._recorder.run(op, lane, args, kwargs or {})


class _Recorder:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._kinds: dict[Any, _Kind] = {}
        self._deterministic = reductions.lines(session.plan)
        self._kept = KeptValues(session)
        self._paths = ModulePaths()

    def run(self, op: Any, lane: Lane, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind = self._kinds.get(op) or self._kinds.setdefault(op, _kind_of(op))
        if kind.is_ignored:
            return op(*args, **kwargs)
        place = self._place(lane)
        if self._deterministic and str(place[0]) in self._deterministic:
            op = reductions.deterministic(op)
        if not self.session.plan.ops:
            return op(*args, **kwargs)
        return self._record(kind, lane, place, op, args, kwargs)

    @transparent
    def region(self, original: Callable[..., Any], graph: Any, inputs: list[Any]) -> Any:
        """Compiled kernels write behind the dispatcher's back, so a compiled graph counts as one op."""
        lane = self.session.lane
        kind = _Kind(COMPILED_REGION, 0, ["input"], frozenset(), frozenset(), is_random=True)

        def call(_: object) -> Any:
            with internals.no_dispatch_modes():
                return original(graph, inputs)

        return self._record(kind, lane, self._place(lane), call, (inputs,), {})

    def _place(self, lane: Lane) -> tuple[Site | None, str | None, str]:
        """The line, the module and the phase of the op about to run."""
        node = internals.running_backward_node()
        if node is not None and not lane.modules:
            if made := lane.nodes.get(internals.node_number(node)):
                return made[0], made[1], "backward"
            return sites.user_site(sys._getframe(1)) or lane.site, None, "backward"
        site = sites.user_site(sys._getframe(1)) or lane.site
        module = self._paths.path(lane.modules) if lane.modules else None
        # Autograd numbers an op's node just before the op reaches us.
        number = internals.next_node_number() - 1
        made_node = number >= 0 and number not in lane.nodes
        if made_node:
            lane.nodes[number] = (site if torch.is_grad_enabled() else _where_applied() or site), module
            lane.nodes.pop(number - _NODES_REMEMBERED, None)
            if len(lane.nodes) > 2 * _NODES_REMEMBERED:
                lane.nodes = {n: made for n, made in lane.nodes.items() if n > number - _NODES_REMEMBERED}
        if node is not None:
            return site, module, "backward"
        if lane.role == WORKER:
            return site, module, "data"
        if lane.in_optimizer and not module and not torch.is_grad_enabled():
            return site, module, "optimizer"
        lane.has_called_module |= made_node and torch.is_grad_enabled() and number > 0
        return site, module, "forward" if lane.has_called_module or lane.step else "setup"

    def _record(
        self,
        kind: _Kind,
        lane: Lane,
        place: tuple[Site | None, str | None, str],
        op: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        flags = kind.flags
        digested = not flags & (VIEW | FRESH | OPAQUE)
        inputs: list[Any] = []
        written: list[torch.Tensor] = []
        scalars: list[Any] = []
        names = kind.arguments or map(str, range(len(args)))
        for name, value in (*zip(names, args, strict=False), *kwargs.items()):
            if type(value) in _SIMPLE:
                scalars.append(value)
                continue
            for tensor in _tensors(value, scalars):
                if name in kind.written or flags & OPAQUE:
                    written.append(tensor)
                reads = digested and not flags & IMPORTED and name not in kind.unread
                if reads and (found := digest_tensor(tensor, any_order=True)):
                    inputs.append((name, *found))
        before = _generator_state(args, kwargs) if kind.is_random else None

        result = op(*args, **kwargs)

        drew = before if before is not None and before != _generator_state(args, kwargs) else None
        returned = _tensors(result, [])
        # In-place foreach and fused ops return nothing; the others return what they wrote.
        produced = written + [t for t in returned if not any(t is w for w in written)] if written else returned
        if digested:
            digests = [(tensor, found) for tensor in produced if (found := digest_tensor(tensor))]
            produced, outputs = [tensor for tensor, _ in digests], [found for _, found in digests]
            if written and type(written[0]) in _DENSE and written[0].is_cpu and _is_shared(written[0]):
                flags |= SHARED
            if written and kind.written <= kind.unread and all(map(_fills_its_storage, written)):
                flags &= ~IN_PLACE  # Nothing that was there before survives.
        else:
            outputs = [(_storage_of(tensor), "") for tensor in produced]
        if outputs:
            site, module, phase = place
            label = label_of(site)
            key = (lane.name, lane.step, kind.name, label, lane.count_in_step((kind.name, label)))
            kept = self._kept.keep(key, produced) if digested or kind.name in _SELECTING else None
            where = (self.session.rank, *(site or (None, None)), module, phase)
            self.session.emit("ops", now(), *key, *where, flags, repr(scalars), drew, inputs, outputs, kept)
        return result


def _where_applied() -> Site | None:
    """The line that applied the custom `autograd.Function` whose forward is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not torch.autograd.Function.apply.__code__:
        frame = frame.f_back
    return sites.user_site(frame)


def _tensors(value: Any, scalars: list[Any]) -> list[torch.Tensor]:
    """The tensors in an argument or a result. Whatever else has a stable text goes into `scalars`."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for member in value for tensor in _tensors(member, scalars)]
    if type(value) in _SIMPLE:
        scalars.append(value)
    return []


def _storage_of(tensor: torch.Tensor) -> int:
    try:
        return internals.storage_identity(tensor.untyped_storage())
    except RuntimeError:  # A layout without one.
        return 0


def _fills_its_storage(tensor: torch.Tensor) -> bool:
    dense = type(tensor) in _DENSE and tensor.layout == torch.strided and not tensor.is_nested
    return dense and tensor.nbytes == tensor.untyped_storage().nbytes()


def _is_shared(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.untyped_storage().is_shared()


def _generator_state(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    arguments = (*args, *kwargs.values())
    generator = next((value for value in arguments if isinstance(value, torch.Generator)), None)
    device = kwargs.get("device") or next((t.device for t in _tensors(arguments, [])), None)
    if generator is None and device is not None and device.type == "cuda":
        generator = torch.cuda.default_generators[device.index or 0] if torch.cuda.is_initialized() else None
    with internals.no_dispatch_modes():
        found = digest_tensor((generator or torch.default_generator).get_state())
    return found[1] if found else hash_bytes(b"")
