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
from samebits.kernels.compiling.call import Call
from samebits.kernels.compiling.pieces import in_pieces
from samebits.kernels.compiling.rehearsal import Arrival, Graph, Plan, Unfit
from samebits.kernels.refusal import say_once
from samebits.kernels.shortcut import is_plain_call, kind_of
from samebits.runtime import sites
from samebits.torch_internals import autograd, dynamo

_MOST_FORMS, _MOST_PLANS, _MOST_ARRIVALS = 4096, 256, 8
#: A rehearsal must not talk to other ranks or streams, and the last depend on where in its storage an input lies.
_NEVER_REHEARSED = ("c10d", "_c10d", "_dtensor", "torch.distributed", "streams", "call_module", "higher order")
_BY_OFFSET = ("as_strided", "storage_offset")
_NUMBERS = (int, float, bool)

#: How many calls of graphs have run "compiled" and "eagerly".
calls: collections.Counter[str] = collections.Counter()


def backend(graph: Any, _: Any) -> Graph:
    """For `torch.compile`."""
    if ("higher order", dynamo.CHECKPOINT) in set(dynamo.targets(graph)):  # In a graph it would keep all activations.
        say_once("torch.compile leaves activation checkpointing to eager mode, in portable mode")
        raise dynamo.SkipFrame
    return in_pieces(graph, _compiled)


def _compiled(graph: Any) -> Graph:
    compiled = Compiled(graph.forward)
    for kind, name in set(dynamo.targets(graph)) - {("higher order", dynamo.CUSTOM_FUNCTION)}:
        if kind.startswith(_NEVER_REHEARSED) or name.startswith(_BY_OFFSET):
            compiled.give_up(f"it calls {name}")
    return lambda *inputs: compiled.call(inputs)


def _state() -> tuple[Any, ...]:
    return torch.is_grad_enabled(), casts.state(), torch.get_default_dtype(), torch.is_inference_mode_enabled()


class Compiled:
    def __init__(self, graph: Graph) -> None:
        self.graph, self._is_eager = graph, False
        self._plans: dict[Any, Plan] = {}
        #: How often each form has run eagerly, with its backward pass if it has one.
        self._seen: collections.Counter[Any] = collections.Counter()

    def give_up(self, reason: str) -> None:
        """Run eagerly from now on."""
        if not self._is_eager:
            site = sites.user_site(sys._getframe())
            say_once(f"torch.compile runs a graph{f' at {site.file}:{site.line}' if site else ''} eagerly: {reason}")
        self._is_eager = True

    def call(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if not (self._is_eager or self._seen):  # The front end guards their kinds and devices from now on.
            for each in inputs:
                if not (torch_internals.is_ordinary(each) if isinstance(each, Tensor) else type(each) in _NUMBERS):
                    self.give_up(f"an input is no number and no plain, dense tensor, but this {type(each).__name__}")
        if self._is_eager or not is_plain_call() or autograd.has_saving_hooks() or devices.is_capturing():
            calls["eagerly"] += 1
            return self.graph(*inputs)
        state = _state()
        form = state, *[(x.shape, x.stride(), x.dtype, kind_of(x)) if isinstance(x, Tensor) else x for x in inputs]
        plan = self._plans.get(form)
        # A plan costs some calls' time, so the more there are, the more often a form must have come.
        if plan is None and _MOST_PLANS > len(self._plans) < self._seen[form]:
            plan = self._planned(form, inputs, list(map(kind_of, inputs)), ())
        kept = casts.kept(inputs, plan.cast) if plan and plan.cast else []
        if plan is None or [each.requires_grad for each in kept] != plan.cast_forms:
            return self._watched(form, inputs)
        calls["compiled"] += 1
        return Call(self, form, plan, [*inputs, *kept]).outputs()

    def _watched(self, form: Any, inputs: Sequence[Any]) -> Sequence[Any]:
        """An eager call, which shows whether the graph will do."""
        calls["eagerly"] += 1
        outputs = self.graph(*inputs)
        if _state() != form[0]:
            self.give_up("it leaves grad mode or autocast changed")
        if len(self._seen) > _MOST_FORMS:
            self._seen.clear()
        nodes = [x.grad_fn for x in outputs if isinstance(x, Tensor) and x.grad_fn]
        is_counted = False

        def on_backward(_: Any) -> None:
            nonlocal is_counted
            if torch.is_grad_enabled():
                self.give_up("a backward pass through it has create_graph=True")
            if not is_counted:
                self._seen[form] += 1
            is_counted = True

        for node in nodes:
            node.register_prehook(on_backward)
        if not nodes:
            self._seen[form] += 1
        return outputs

    def _planned(self, form: Any, inputs: Sequence[Any], kinds: list[int], arrivals: Sequence[Arrival]) -> Plan | None:
        state = _state()
        try:
            plan = self._plans[form] = rehearsal.planned(self.graph, inputs, kinds, arrivals)
        except Exception as problem:  # If the inputs are at fault, the eager run raises it again.
            torch.set_grad_enabled(state[0])
            casts.restore(state[1])
            self.give_up(str(problem) if isinstance(problem, Unfit) else f"its rehearsal raised {problem!r}")
            return None
        return plan

    def covering(self, form: Any, inputs: Sequence[Any], old: Plan, arrival: Arrival) -> Plan | None:
        """A plan that saves what the old one does, and has this kind of backward pass too."""
        plan: Plan | None = self._plans[form]
        if plan and arrival not in plan.backward and len(plan.backward) < _MOST_ARRIVALS:
            with torch.set_grad_enabled(form[0][0]), casts.restored(old.autocast):
                plan = self._planned(form, inputs, old.kinds, [*plan.backward, arrival])
        return plan if plan and arrival in plan.backward and plan.saved == old.saved else None
