"""A graph of `torch.compile`, with a plan for each form of its inputs that comes often enough to pay for one."""

from __future__ import annotations

import collections
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits import devices, torch_internals
from samebits.kernels.compiling import casts, rehearsal
from samebits.kernels.compiling.rehearsal import Arrival, Graph, Plan, Unfit
from samebits.kernels.refusal import say_once
from samebits.kernels.shortcut import Gradients, StandIns, Stretch, is_plain_call
from samebits.runtime import sites
from samebits.torch_internals import autograd, dynamo

_MOST_FORMS, _MOST_PLANS, _MOST_ARRIVALS = 4096, 256, 4
#: A rehearsal must not talk to other ranks or streams, and these depend on where in its storage an input lies.
_NEVER_REHEARSED = ("c10d", "_c10d", "_dtensor", "torch.distributed", "streams", "call_module", "higher order")
_NUMBERS = (int, float, bool)
_BY_OFFSET = ("as_strided", "storage_offset")

#: How many calls of graphs have run "compiled" and "eagerly".
calls: collections.Counter[str] = collections.Counter()


def backend(graph: Any, _: Any) -> Graph:
    """For `torch.compile`."""
    targets = set(dynamo.targets(graph))
    if ("higher order", dynamo.CHECKPOINT) in targets:  # As a part of a graph it would keep all activations.
        say_once("torch.compile leaves activation checkpointing to eager mode, in portable mode")
        raise dynamo.SkipFrame
    compiled = _Compiled(graph.forward)
    for kind, name in targets - {("higher order", dynamo.CUSTOM_FUNCTION)}:
        if kind.startswith(_NEVER_REHEARSED) or name.startswith(_BY_OFFSET):
            compiled.give_up(f"it calls {name}")
    return compiled.call


def _forms_of(inputs: Sequence[Any]) -> list[Any]:
    return [(x.shape, x.stride(), x.dtype, x.requires_grad) if isinstance(x, Tensor) else x for x in inputs]


def _state() -> tuple[Any, ...]:
    return torch.is_grad_enabled(), casts.state(), torch.get_default_dtype(), torch.is_inference_mode_enabled()


class _Compiled:
    def __init__(self, graph: Graph) -> None:
        self.graph, self._is_eager = graph, False
        self._seen: collections.Counter[Any] = collections.Counter()
        self._plans: dict[Any, Plan] = {}
        self._arrivals: dict[Any, list[Arrival]] = {}

    def give_up(self, reason: str) -> None:
        if not self._is_eager:
            site = sites.user_site(sys._getframe())
            say_once(f"torch.compile runs a graph{f' at {site.file}:{site.line}' if site else ''} eagerly: {reason}")
        self._is_eager = True

    def call(self, *inputs: Any) -> Sequence[Any]:
        if self._is_eager or not is_plain_call() or autograd.has_saving_hooks() or devices.is_capturing():
            return self._eagerly(inputs)
        if not self._seen:  # The front end guards their kinds and devices from now on.
            for each in inputs:
                if not (torch_internals.is_ordinary(each) if isinstance(each, Tensor) else type(each) in _NUMBERS):
                    self.give_up(f"it has an input of type {type(each).__name__}, or of an unusual layout")
                    return self._eagerly(inputs)
        state = _state()
        form = (*state, *_forms_of(inputs), *(casts.places_of_weights(inputs) if state[1] else ()))
        try:
            plan = self._plans.get(form) or self._plan(form, inputs)
        except Exception as problem:  # If the inputs are at fault, the eager run raises it again.
            torch.set_grad_enabled(state[0])
            casts.restore(state[1])
            self.give_up(str(problem) if isinstance(problem, Unfit) else f"its rehearsal raised {problem!r}")
            plan = None
        kept = casts.kept(inputs, plan.cast) if plan and plan.cast else []
        if plan is None or [each.requires_grad for each in kept] != plan.cast_forms:
            outputs = self._eagerly(inputs)
            if _state() != state:
                self.give_up("it leaves grad mode or autocast changed")
            return outputs
        calls["compiled"] += 1
        results = _Call(self, form, plan, [*inputs, *kept]).outputs()
        for at, place in plan.handed_on.items():
            results[at] = inputs[place]
        return results

    def _eagerly(self, inputs: Sequence[Any]) -> Sequence[Any]:
        calls["eagerly"] += 1
        return self.graph(*inputs)

    def _plan(self, form: Any, inputs: Sequence[Any]) -> Plan | None:
        """A plan costs some calls' time, so the more there are, the more often a form must have come."""
        if len(self._seen) > _MOST_FORMS:
            self._seen.clear()
        self._seen[form] += 1
        if form not in self._arrivals and (self._seen[form] < 2 + len(self._plans) or len(self._plans) >= _MOST_PLANS):
            return None
        self._plans[form] = rehearsal.planned(self.graph, inputs, self._arrivals.setdefault(form, []))
        return self._plans[form]

    def learn(self, form: Any, arrival: Arrival, plan: Plan) -> None:
        """That backward passes are of this kind too. The first plan's was a guess, and stays if it was right."""
        known = self._arrivals[form]
        known += plan.backward if plan.has_served and not known else ()
        if arrival not in known and len(known) < _MOST_ARRIVALS:
            known.append(arrival)
            self._plans.pop(form, None)


class _Call(Stretch):
    def __init__(self, compiled: _Compiled, form: Any, plan: Plan, inputs: list[Any]) -> None:
        self._compiled, self._form, self._plan = compiled, form, plan
        self._outputs: list[Any] = []
        self._given = [inputs[at] for at in plan.tensors]
        self._changed = [inputs[at] for at, is_new_version in plan.written.items() if is_new_version]
        if plan.differentiable:  # What a rebuilt graph must start from.
            self._generator = torch.get_rng_state() if plan.draws else None
            for at in plan.written:
                inputs[at] = rehearsal.copied(inputs[at])
        super().__init__(inputs, plan.uses)

    def outputs(self) -> list[Any]:
        if not self._plan.differentiable:
            return self._results()
        made = self.run()
        outputs, self._outputs = self._outputs, []
        for at, each in zip(self._plan.differentiable, made, strict=True):
            outputs[at] = each
        return outputs

    def _results(self) -> list[Any]:
        results = rehearsal.run(self._plan.forward, self._given)
        if self._changed:
            torch.autograd.graph.increment_version(self._changed)
        return results

    def forward(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        plan, results = self._plan, self._results()
        self._outputs, saved = results[: plan.outputs], results[plan.outputs :]
        self._keys: list[tuple[int, int]] | None = [(at, each) for at, each in enumerate(saved) if type(each) is int]
        tensors = [each for each in saved if type(each) is not int]
        return [results[at] for at in plan.differentiable], tensors + [results[at] for at in plan.saved_outputs]

    def backward(self, node: Any, grads: Gradients) -> Gradients | None:
        plan, arrival = self._plan, Arrival.of(grads)
        arriving = [each for each in grads if each is not None]
        if not all(map(torch_internals.is_ordinary, arriving)) or not arriving or self._keys is None:
            return None
        if arrival not in plan.backward:
            self._compiled.learn(self._form, arrival, plan)
            return None
        plan.has_served = True
        given = autograd.take_saved(node)
        del given[len(given) - len(plan.saved_outputs) :]
        for at, key in self._keys:
            given.insert(at, key)
        if not autograd.keeps_graph():
            self._keys = None  # Another output may yet get a gradient, which the ordinary graph would allow.
            self.inputs = self.inputs if len(arriving) < len(grads) else ()
        given += arriving
        return rehearsal.run(plan.backward[arrival], given)

    def rebuild(self, stand_ins: StandIns) -> tuple[Sequence[Tensor], Sequence[Any]]:
        plan = self._plan
        if not self.inputs:
            raise RuntimeError("Trying to backward through the graph a second time; specify retain_graph=True")
        own = stand_ins(self.inputs[: len(self.inputs) - len(plan.cast)])
        own = [rehearsal.copied(x) if at in plan.written else x for at, x in enumerate(own)]
        start = torch.get_rng_state() if self._generator is None else self._generator
        with rehearsal.drawing_from(start), casts.restored(plan.autocast):
            kept, outputs = casts.kept(own, plan.cast), self._compiled.graph(*own)
        return [outputs[at] for at in plan.differentiable], own + kept
