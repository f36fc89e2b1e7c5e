"""Adds a node for each result. Weights and gradients are found through autograd, so they need no optimizer."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import torch

from samebits import torch_internals as internals
from samebits.probe.results.contents import tensors_of
from samebits.probe.shadow import sums
from samebits.probe.shadow.calls import dense
from samebits.probe.shadow.graph import BRIEF, DETAILED, Graph
from samebits.probe.shadow.places import Locator
from samebits.recording.digest import PLAIN_TYPES, Quiet
from samebits.recording.model import OUTPUT, READOUT, WATCH, WORKER
from samebits.recording.nodes import GRADIENT, HANDED, MOVED, START, WEIGHTS, Node, WentToNumpy
from samebits.runtime import sites
from samebits.runtime.patching import transparent, wrap
from samebits.runtime.session import Session


def observe(session: Session, graph: Graph, locator: Locator) -> None:
    """Take those that the probe finds, and wrap the entry to autograd's engine."""
    results = _Results(session, graph, locator)
    session.shared["results"].shown = results.show
    session.after_step.append(results.add_weights)
    session.at_end.append(results.add_weights)
    wrap(*internals.BACKWARD_ENTRY, results.backward)
    wrap(torch.Tensor, "tolist", results.as_list)
    wrap(torch.Tensor, "numpy", results.as_array)


def _has_values(tensor: Any) -> bool:
    return type(tensor) in PLAIN_TYPES and internals.has_plain_values(tensor) and dense(tensor).numel() > 0


class _Results:
    def __init__(self, session: Session, graph: Graph, locator: Locator) -> None:
        self._session, self._graph, self._locator = session, graph, locator
        #: By `id`, the leaves of the latest backward pass, and the nodes that had written each.
        self._weights: dict[int, tuple[torch.Tensor, list[int]]] = {}
        #: The label of each: a number, a space, and its name in its model.
        self._known = internals.weak_tensor_dict()

    def _is_on(self) -> bool:
        return self._session.role != WORKER and internals.is_dispatching() and not internals.is_building_graph()

    def show(self, kind: str, value: object, label: str) -> None:
        """Each tensor in `value` is a result."""
        if self._is_on():
            for name, tensor in tensors_of(value):
                self._add(kind, tensor, f"{label}.{name}".strip(".") if kind not in (READOUT, HANDED) else "")

    def _add(self, kind: str, tensor: Any, label: str = "") -> Node | None:
        with Quiet():
            if not _has_values(tensor):
                return None
            graph, real = self._graph, dense(tensor).detach()
            where = self._locator.find(self._session.lane)
            twin, writers = graph.read(real, where)
            fields: dict[str, Any] = {"kind": kind, "label": label, "size": BRIEF}
            if len(writers) == 1 and writers[0].elements == real.numel() and 0 not in real.stride():
                fields["like"] = writers[0]
            if kind in (READOUT, WATCH):
                fields |= {"size": DETAILED, "like": None, "order": sums.order_of(sums.as_numbers(twin))}
            elif kind == WEIGHTS:  # Adam makes a full step of a gradient that is only noise, in a few elements.
                fields["error"] = sums.error_of(real, twin, is_typical=True)
            elif kind == OUTPUT:
                fields["order"] = sums.order_of(sums.as_numbers(twin))
            return graph.add("result", MOVED, writers, where, real, twin, **fields)

    def _writers(self, tensor: torch.Tensor) -> list[int]:
        with Quiet():
            return [node.number for node in self._graph.twins.copy_of(tensor).writers.values()]

    def add_weights(self) -> None:
        """Those that have been written since they were last looked at."""
        for key, (tensor, writers) in list(self._weights.items()):
            if (latest := self._writers(tensor)) != writers:
                self._add(WEIGHTS, tensor, self._known[tensor])
                self._weights[key] = tensor, latest

    @transparent
    def backward(self, original: Callable[..., Any], outputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_on() or internals.running_backward_node() is not None:
            return original(outputs, *args, **kwargs)
        self.add_weights()
        leaves = [leaf for leaf in internals.leaves_of(outputs) if _has_values(leaf) and leaf.layout == torch.strided]
        if new := [leaf for leaf in leaves if leaf not in self._known]:
            models = list(self._session.lane.models.values())
            names = {id(tensor): name for model in models for name, tensor in internals.module_state(model)}
            for leaf in new:
                self._known[leaf] = f"{self._session.lane.count(START)} {names.get(id(leaf), '')}"
                self._add(START, leaf, self._known[leaf])
        # Two optimizers may step after two passes. Inputs that ask for a gradient must not pile up.
        kept = {key: each for key, each in self._weights.items() if isinstance(each[0], torch.nn.Parameter)}
        self._weights = kept | {id(leaf): (leaf, self._writers(leaf)) for leaf in leaves}
        returned = original(outputs, *args, **kwargs)
        if kwargs.get("accumulate_grad"):
            gradients = [(leaf.grad, self._known[leaf]) for leaf in leaves]
        else:
            gradients = [(each, "") for each in returned]
        for gradient, name in gradients:
            self._add(GRADIENT, gradient, name)
        return returned

    @transparent
    def as_list(self, original: Callable[..., Any], tensor: torch.Tensor) -> Any:
        """As with `item`, Python gets the exact values."""
        values = original(tensor)
        if not (self._is_on() and _has_values(tensor) and tensor.is_floating_point()):
            return values
        with Quiet():
            twin, _ = self._graph.read(tensor.detach(), self._locator.find(self._session.lane))
            return internals.plain_list(twin.where(tensor.detach().double().isfinite(), tensor.detach().double()))

    @transparent
    def as_array(self, original: Callable[..., Any], tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        array = original(tensor, *args, **kwargs)
        if self._is_on() and _has_values(tensor) and tensor.is_floating_point():
            with Quiet():
                _, writers = self._graph.read(tensor.detach(), self._locator.find(self._session.lane))
            error = max((node.error for node in writers if math.isfinite(node.error)), default=0.0)
            if error and (site := sites.user_site(sys._getframe(1))):
                self._graph.exported_error = error
                self._session.report_once(WentToNumpy(site))
        return array
