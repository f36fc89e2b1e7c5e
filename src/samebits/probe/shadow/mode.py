"""The dispatch mode that shadows each op, and what puts it on a process."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from samebits import devices
from samebits import torch_internals as internals
from samebits.probe.shadow import compiled, results, slices
from samebits.probe.shadow.calls import Call, dense
from samebits.probe.shadow.graph import Graph
from samebits.probe.shadow.kinds import Kind, kind_of, tensors_in
from samebits.probe.shadow.places import Locator, Where
from samebits.probe.shadow.twins import Slice, geometry_of
from samebits.recording.digest import PLAIN_TYPES
from samebits.recording.model import WORKER
from samebits.recording.nodes import UNFOLLOWED
from samebits.runtime.faults import Part, current_part
from samebits.runtime.patching import on_undo, shielded, transparent, wrap
from samebits.runtime.session import Lane, Session


def observe(session: Session) -> None:
    """Shadow every op from now on."""
    graph, locator, part = Graph(session), Locator(), current_part()
    mode = _Mode(session, graph, locator, part)
    mode.enter_for_good()
    on_undo(mode.leave)
    session.in_new_thread.append(lambda: _Mode(session, graph, locator, part).enter_for_good())
    session.in_new_process.append(graph.restart)
    results.observe(session, graph, locator)
    compiled.observe(session, graph, locator)
    session.after_step.append(graph.flush)
    session.at_end.append(graph.flush)
    _avoid_fused_kernels(session)


def _avoid_fused_kernels(session: Session) -> None:
    """Those of whole layers have no float64 form, or would hide every tensor inside."""
    on_undo(functools.partial(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()))
    torch.backends.mha.set_fastpath_enabled(False)

    @transparent
    def unfused(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with _switched_off(internals.FUSION_SWITCHES[:2]):
            return original(*args, **kwargs)

    for layer in (torch.nn.RNN, torch.nn.LSTM, torch.nn.GRU):
        wrap(layer, "forward", unfused)
    if devices.HAS_CUDA_BUILD and torch.cuda.is_available():
        cuda: Any = torch.backends.cuda
        names = ("flash_sdp", "mem_efficient_sdp", "cudnn_sdp")
        stack = contextlib.ExitStack()
        stack.enter_context(
            _switched_off([(getattr(cuda, f"{x}_enabled"), getattr(cuda, f"enable_{x}")) for x in names])
        )
        on_undo(stack.close)
        session.cannot_observe("the rounding of fused attention kernels: on a GPU, attention is run op by op")


@contextlib.contextmanager
def _switched_off(switches: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for read, write in switches:
            stack.callback(write, read())
            write(False)
        yield


class _Mode(internals.DispatchMode):
    def __init__(self, session: Session, graph: Graph, locator: Locator, part: Part) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._session, self._graph, self._locator, self._part = session, graph, locator, part
        self._lane = session.lane
        self._kind_of = part.guard(kind_of)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        kind = self._kind_of(op)
        if kind is None or self._session.role == WORKER or internals.is_building_graph():
            return op(*args, **kwargs)
        if any(each not in PLAIN_TYPES for each in types):
            return NotImplemented  # A subclass such as DTensor first turns this into ops on plain tensors.
        if kind.is_composite:
            with self.entered():
                return internals.run_composite(op, *args, **kwargs)
        kernel = functools.partial(self._run_custom, op) if kind.is_custom else internals.kernel_of(op)
        return shielded(self._part, functools.partial(self._run, op, kind), kernel, args, kwargs)

    def _run_custom(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The ops that its kernel calls are shadowed one by one."""
        tensors = tensors_in([*args, *kwargs.values()])
        if not tensors or not all(map(_is_plain, tensors)) or not (kernel := internals.backend_kernel(op, tensors)):
            return op(*args, **kwargs)
        with self.entered():
            return kernel(*args, **kwargs)

    def _current_lane(self) -> Lane:
        """On a device, backward runs on a thread of autograd's. It belongs to the lane that made the forward pass."""
        if not (lane := self._session.lane).is_native:
            self._lane = lane
        return self._lane

    def _run(self, op: Any, kind: Kind, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        graph, lane = self._graph, self._current_lane()
        if kind.is_view:
            return self._run_view(kind, kernel, lane, args, kwargs)
        where = self._locator.find(lane)
        graph.position += 1
        tensors = tensors_in([*args, *kwargs.values()])
        if kind.base == "copy" and _are_storages(tensors):  # As by copy.deepcopy.
            result = kernel(*args, **kwargs)
            graph.twins.copy_storage(tensors[1], tensors[0])
            return result
        is_usual = all(map(_is_followed, tensors)) and str(kwargs.get("device")) != "meta" and "mkldnn" not in kind.base
        if is_usual and not (kind.is_fresh or kind.is_import or kind.is_custom):
            return Call(graph, op, kind, where, args, kwargs).run(kernel)
        inputs = []
        if not kind.is_fresh:
            inputs = [node for each in filter(_is_followed, tensors) for node in graph.read(dense(each), where)[1]]
        result = kernel(*args, **kwargs)
        for tensor in filter(_is_plain, tensors_in(result)):
            if kind.is_fresh:
                graph.twins.copy_of(tensor).is_fresh = True
            else:
                self._take_as_it_is(kind, tensor, inputs, where)
        return result

    def _run_view(self, kind: Kind, kernel: Callable[..., Any], lane: Lane, args: Any, kwargs: Any) -> Any:
        if internals.next_node_number() - 1 not in lane.nodes:
            self._locator.find(lane)
        result = kernel(*args, **kwargs)
        if self._graph.sample_size and args and _is_plain(args[0]):
            op = functools.cache(lambda: (kind.name, kind.scalars(args, kwargs), self._locator.find(lane)))
            slices.note(self._graph, args[0], list(filter(_is_plain, tensors_in(result))), lambda: Slice(*op()))
            if kind.base == "detach" and args[0].requires_grad:
                self._graph.twins.copy_of(args[0]).detached = op()[2]
        return result

    def _take_as_it_is(self, kind: Kind, tensor: torch.Tensor, inputs: list[Any], where: Where) -> None:
        """The output of an op that could not be run on twins, unless ops that could have made it."""
        graph = self._graph
        copy = graph.twins.copy_of(tensor)
        if tensor.numel() and (graph.twins.is_stale(tensor, copy) or not copy.writers) and not kind.is_import:
            twin = graph.twins.view(tensor, copy) if tensor.is_floating_point() else tensor
            blur = max((node.error for node in inputs), default=0.0)
            graph.wrote(tensor, graph.add(kind.name, UNFOLLOWED, inputs, where, tensor, twin, blur=blur))


def _are_storages(tensors: list[torch.Tensor]) -> bool:
    are_bytes = all(_is_plain(x) and x.dtype == torch.uint8 and x.dim() == 1 and not geometry_of(x) for x in tensors)
    return are_bytes and len(tensors) == 2 and tensors[0].shape == tensors[1].shape


def _is_followed(tensor: torch.Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and internals.has_plain_values(tensor)


def _is_plain(tensor: torch.Tensor) -> bool:
    return _is_followed(tensor) and tensor.layout == torch.strided
