"""Results from models: the outputs of outermost calls, the state at each step, and the state at the end."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from samebits import marks
from samebits import torch_internals as internals
from samebits.probe.contents import Part, parts_of, tensor_part
from samebits.probe.results import Results, label_of
from samebits.recording.events import BACKGROUND, FINAL, MAIN, OUTPUT, TASK
from samebits.runtime import patching, sites
from samebits.runtime.patching import on_undo, replace, transparent, wrap
from samebits.runtime.session import Lane, Session


def observe(session: Session, results: Results) -> None:
    models = _Models(session, results)
    # Not a global hook: `torch.compile` would trace it, and warns about it.
    wrap(torch.nn.Module, "__call__", models.call)
    wrap(torch.autograd, "backward", models.backward)
    wrap(torch.optim.Optimizer, "add_param_group", models.optimize)
    on_undo(register_optimizer_step_pre_hook(models.before_optimizer_step).remove)
    on_undo(register_optimizer_step_post_hook(models.after_optimizer_step).remove)
    session.at_end.append(models.finish)
    replace(marks, "on_step", models.mark_step)


class _Models:
    def __init__(self, session: Session, results: Results) -> None:
        self._session, self._results = session, results
        self._has_optimizer = False
        self._stop_releasing = replace(torch.nn.Module, "__del__", lambda module: self.release(module))

    @transparent
    def call(self, original: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        lane = self._session.lane
        lane.has_called_module = True
        lane.modules.append(module)
        try:
            output = original(module, *args, **kwargs)
        finally:
            lane.modules.pop()
        if not lane.modules:
            self._called(lane, module, output)
        return output

    def _called(self, lane: Lane, module: torch.nn.Module, output: object) -> None:
        recomputing = internals.running_backward_node() is not None
        if recomputing or internals.is_building_graph() or not self._results.wanted(OUTPUT):
            return
        site, route = sites.trace_back()
        if route == sites.THROUGH_IMPORT:
            return
        if torch.is_grad_enabled():
            lane.trained[id(module)] = module
        if id(module) not in lane.models:
            lane.models[id(module)] = module
            label = f"{type(module).__name__} {label_of(site)}"
            lane.model_labels[id(module)] = f"{label} #{lane.count(label)}"
        self._results.add(OUTPUT, parts_of(output) or parts_of(output, objects=True), site)

    def optimize(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._has_optimizer = True
        return original(*args, **kwargs)

    def before_optimizer_step(self, *_: object) -> None:
        if not patching.traced():
            self._session.lane.in_optimizer = True

    def after_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if patching.traced() or internals.is_building_graph() or _within_another_step():
            return
        self._has_optimizer = True
        lane = self._session.lane
        lane.in_optimizer = False
        names, parts = self._trained_state(lane)
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                # Not by position, which may differ between runs whose weights do not.
                name = names.get(id(parameter), "parameter")
                parts += tensor_part(name, parameter)
                for key, value in optimizer.state.get(parameter, {}).items():
                    if isinstance(value, torch.Tensor):
                        parts += tensor_part(f"{name} ({key})", value)
                    else:
                        parts += parts_of({f"{name} ({key})": value})
        self._results.end_step(parts)

    @transparent
    def backward(self, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        lane = self._session.lane
        ends_step = not (self._has_optimizer or lane.has_marked_step or lane.modules) and self._counts(lane)
        if not ends_step or internals.running_backward_node() is not None or internals.is_building_graph():
            return original(tensors, *args, **kwargs)
        original(tensors, *args, **kwargs)
        self._end_step_at_backward(lane, tensors)

    def _counts(self, lane: Lane) -> bool:
        return lane.role in (MAIN, TASK) or (lane.role == BACKGROUND and self._session.plan.background)

    def _end_step_at_backward(self, lane: Lane, tensors: Any) -> None:
        names, parts = self._trained_state(lane)
        parts += parts_of({"loss": tensors})
        for leaf in _leaves([tensors] if isinstance(tensors, torch.Tensor) else tensors):
            name = names.get(id(leaf), "parameter")
            parts += tensor_part(name, leaf)
            # Tasks that share a model add to its gradients in any order; what matters of that shows in the main lane.
            if leaf.grad is not None and lane.role == MAIN:
                parts += tensor_part(f"{name} (grad)", leaf.grad)
        self._results.end_step(parts)

    def mark_step(self) -> None:
        lane = self._session.lane
        lane.has_marked_step = True
        parts = [part for module in list(lane.trained.values()) for part in parts_of(module)]
        lane.trained.clear()
        self._results.end_step(parts)

    @staticmethod
    def _trained_state(lane: Lane) -> tuple[dict[int, str], list[Part]]:
        """The parameter names and the buffers of the models that ran with gradients during this step."""
        names: dict[int, str] = {}
        buffers: list[Part] = []
        for module in list(lane.trained.values()):
            for name, tensor in internals.module_state(module):
                name = f"{type(module).__name__}.{name}"
                if id(tensor) not in names and not isinstance(tensor, torch.nn.Parameter):
                    buffers += tensor_part(name, tensor)
                names[id(tensor)] = min(name, names.get(id(tensor), name))
        lane.trained.clear()
        return names, buffers

    def release(self, module: torch.nn.Module) -> None:
        """A model that is local to `main()` is gone by the time the process ends, so its last state is taken here.

        One that the garbage collector frees, at a time of its own choosing, has already left `lane.models`.
        """
        lane = self._session.lane
        if lane.role == MAIN and lane.models.get(id(module)) is module and not internals.is_building_graph():
            self._results.add(FINAL, parts_of(module), None, label=lane.model_labels[id(module)])

    def finish(self) -> None:
        self._stop_releasing()
        for module in list(self._session.lane.models.values()):
            self.release(module)


def _within_another_step() -> bool:
    """Whether this optimizer is stepping on behalf of a wrapper or a subclass, whose step is the one that counts."""
    stepping = sites.caller()
    frame = stepping.f_back if stepping else None
    while stepping and frame is not None:
        if frame.f_code is stepping.f_code:
            return True
        frame = frame.f_back
    return False


def _leaves(roots: Any) -> Iterator[torch.Tensor]:
    pending = [getattr(root, "grad_fn", None) for root in (roots if isinstance(roots, list | tuple) else [])]
    seen = {None}
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            if (leaf := getattr(node, "variable", None)) is not None:
                yield leaf
            pending += [following for following, _ in node.next_functions]  # type: ignore[union-attr]
