"""Results from models: the outputs of outermost calls, the state at each step, and the state at the end."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from samebits import marks
from samebits import torch_internals as internals
from samebits.probe.results.collector import Results
from samebits.probe.results.contents import Part, parts_of, tensor_part, tensor_parts
from samebits.recording.facts import Resumed
from samebits.recording.model import BACKGROUND, BEFORE, FINAL, MAIN, OUTPUT, STEP, TASK, WORKER, label_of
from samebits.runtime import patching, sites
from samebits.runtime.faults import guarded
from samebits.runtime.imports import when_imported
from samebits.runtime.patching import before, on_undo, replace, transparent, wrap
from samebits.runtime.session import Lane, Session, now
from samebits.runtime.sinks import VALUES

#: SHA-256 is slow, and some programs copy a model at every step. This many get one before the end, and as many then.
_MOST_FINGERPRINTS = 16
#: The frames that we add to each call of a module, and the depth of calls from which the program gets them back.
_FRAMES_PER_CALL, _USUAL_DEPTH = 4, 16


def observe(session: Session, results: Results) -> None:
    """Wrap the calls of modules, `backward`, and the steps of optimizers."""
    models = _Models(session, results)
    # Not a global hook: `torch.compile` would trace it, and warns about it.
    wrap(torch.nn.Module, "__call__", models.call)
    wrap(torch.autograd, "backward", models.backward)
    wrap(torch.optim.Optimizer, "add_param_group", before(models.optimize))
    wrap(torch.optim.Optimizer, "load_state_dict", before(models.resume))
    on_undo(register_optimizer_step_pre_hook(guarded(models.before_optimizer_step)).remove)
    on_undo(register_optimizer_step_post_hook(guarded(models.after_optimizer_step)).remove)
    module, cls, methods = internals.SHAPE_REHEARSAL
    when_imported(module, lambda found: [wrap(getattr(found, cls), name, models.rehearse) for name in methods])
    session.at_end.append(models.finish)
    replace(marks, "on_step", models.mark_step)


class _Models:
    def __init__(self, session: Session, results: Results) -> None:
        self._session, self._results = session, results
        self._has_optimizer = self._is_rehearsing = False
        self._fingerprints_left = _MOST_FINGERPRINTS
        self._stop_releasing = replace(torch.nn.Module, "__del__", guarded(self._freed))
        self._deepest = _USUAL_DEPTH

    @transparent
    def call(self, original: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        lane = self._session.lane
        lane.has_called_module = True
        if not lane.modules and getattr(module, "training", False) and torch.is_grad_enabled():
            lane.is_training = True
        if len(lane.modules) > self._deepest:  # A recursive model must get as deep as it does without us.
            self._deepest += 1
            sys.setrecursionlimit(sys.getrecursionlimit() + _FRAMES_PER_CALL)
        lane.modules.append(module)
        try:
            output = original(module, *args, **kwargs)
        finally:
            lane.modules.pop()
        if not lane.modules:
            self._called(lane, module, output)
        return output

    @transparent
    def rehearse(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._is_rehearsing = True
        try:
            return original(*args, **kwargs)
        finally:
            self._is_rehearsing = False

    def _called(self, lane: Lane, module: torch.nn.Module, output: object) -> None:
        recomputing = internals.running_backward_node() is not None
        if recomputing or self._is_rehearsing or internals.is_building_graph() or lane.role == WORKER:
            return
        site, route = sites.trace_back()
        if route == sites.THROUGH_IMPORT:
            return
        if torch.is_grad_enabled():
            lane.trained[id(module)], lane.survey = module, None
        if id(module) not in lane.models:
            lane.models[id(module)] = module
            label = f"{type(module).__name__} {label_of(site)}"
            lane.model_labels[id(module)] = f"{label} #{lane.count(label)}"
        if self._results.wanted(OUTPUT):
            self._results.shown(OUTPUT, output, "")
            self._results.add(OUTPUT, parts_of(output) or parts_of(output, objects=True), site)

    def optimize(self, *_: object, **__: object) -> None:
        self._has_optimizer = True

    def resume(self, optimizer: object, state_dict: Any = None, *_: object, **__: object) -> None:
        if self._session.is_launched and not self._session.lane.step and isinstance(state_dict, dict):
            self._session.report(Resumed(now(), sites.trace_back()[0], bool(state_dict.get("state"))))

    def before_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if patching.traced():
            return
        lane = self._session.lane
        lane.in_optimizer = True
        # After the step, a weight that was changed from outside is one among all whose gradients it changed.
        if self._results.wanted(BEFORE) and not (internals.is_building_graph() or _within_another_step()):
            lane.survey = _survey(lane)
            names = lane.survey[0]
            parameters = [each for group in optimizer.param_groups for each in group["params"]]
            parts = tensor_parts([(_name(names, each), each) for each in parameters])
            self._results.add(BEFORE, parts, sites.user_site(sites.caller()), label="")

    def after_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if patching.traced() or internals.is_building_graph() or _within_another_step():
            return
        self._has_optimizer = True
        lane = self._session.lane
        lane.in_optimizer = False
        if not self._results.wanted(STEP):
            return self._end_step(lane, [])
        names, buffers = lane.survey or _survey(lane)
        tensors, parts = list(buffers), []
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                # Not by position, which may differ between runs whose weights do not.
                name = _name(names, parameter)
                tensors.append((name, parameter))
                for key, value in optimizer.state.get(parameter, {}).items():
                    if isinstance(value, torch.Tensor):
                        tensors.append((f"{name} ({key})", value))
                    else:
                        parts += parts_of({f"{name} ({key})": value})
        self._end_step(lane, parts + tensor_parts(tensors))

    def _end_step(self, lane: Lane, parts: list[Part]) -> None:
        lane.trained.clear()
        lane.survey = None
        self._results.end_step(parts)

    @transparent
    def backward(self, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        lane = self._session.lane
        lane.is_training = True
        if internals.running_backward_node() is None:
            self._results.add_loss(tensors)
        ends_step = not (self._has_optimizer or lane.has_marked_step or lane.modules) and self._counts(lane)
        if not ends_step or internals.running_backward_node() is not None or internals.is_building_graph():
            return original(tensors, *args, **kwargs)
        original(tensors, *args, **kwargs)
        self._end_step_at_backward(lane, tensors)

    def _counts(self, lane: Lane) -> bool:
        return lane.role in (MAIN, TASK) or (lane.role == BACKGROUND and self._session.plan.observe.background)

    def _end_step_at_backward(self, lane: Lane, tensors: Any) -> None:
        if not self._results.wanted(STEP):
            return self._end_step(lane, [])
        names, buffers = _survey(lane)
        parts = tensor_parts(buffers) + parts_of({"loss": tensors})
        for leaf in internals.leaves_of([tensors] if isinstance(tensors, torch.Tensor) else tensors):
            name = _name(names, leaf)
            parts += tensor_part(name, leaf)
            # Tasks that share a model add to its gradients in any order; what matters of that shows in the main lane.
            if leaf.grad is not None and lane.role == MAIN:
                parts += tensor_part(f"{name} (grad)", leaf.grad)
        self._end_step(lane, parts)

    def mark_step(self) -> None:
        lane = self._session.lane
        lane.has_marked_step = True
        modules = list(lane.trained.values()) if self._results.wanted(STEP) else []
        self._end_step(lane, [part for module in modules for part in parts_of(module)])

    def _freed(self, module: torch.nn.Module) -> None:
        if not self._session.has_ended:
            self.release(module)

    def release(self, module: torch.nn.Module) -> None:
        """A model that is local to `main()` is gone by the time the process ends, so its last state is taken here.

        One that the garbage collector frees, at a time of its own choosing, has already left `lane.models`.
        """
        lane = self._session.lane
        if lane.role == MAIN and lane.models.get(id(module)) is module and not internals.is_building_graph():
            parts = parts_of(module)
            sha256 = self._fingerprint(module) if parts and self._results.wanted(VALUES) else None
            self._results.add(FINAL, parts, None, lane.model_labels[id(module)], sha256)

    def _fingerprint(self, module: torch.nn.Module) -> str | None:
        from samebits.recording.fingerprints import fingerprint

        self._fingerprints_left -= 1
        with contextlib.suppress(ValueError):
            return fingerprint(internals.saved_state(module)) if self._fingerprints_left >= 0 else None
        return None

    def finish(self) -> None:
        self._stop_releasing()
        self._fingerprints_left = _MOST_FINGERPRINTS
        for module in list(self._session.lane.models.values()):
            self.release(module)


def _survey(lane: Lane) -> tuple[dict[int, str], list[tuple[str, torch.Tensor]]]:
    """Of the models that ran with gradients during this step: the name of each tensor by its `id`, and the buffers."""
    names: dict[int, str] = {}
    buffers = []
    for module in list(lane.trained.values()):
        prefix = type(module).__name__ + "."
        for name, tensor in internals.module_state(module):
            name, known = prefix + name, names.get(id(tensor))
            if known is None and not isinstance(tensor, torch.nn.Parameter):
                buffers.append((name, tensor))
            if known is None or name < known:
                names[id(tensor)] = name
    return names, buffers


def _name(names: dict[int, str], parameter: torch.Tensor) -> str:
    if name := names.get(id(parameter)):
        return name
    return "parameter" if torch.nn.parameter.is_lazy(parameter) else f"parameter{list(parameter.shape)}"


def _within_another_step() -> bool:
    """Whether this optimizer is stepping on behalf of a wrapper or a subclass, whose step is the one that counts."""
    stepping = sites.caller()
    frame = stepping.f_back if stepping else None
    while stepping and frame is not None:
        if frame.f_code is stepping.f_code:
            return True
        frame = frame.f_back
    return False
