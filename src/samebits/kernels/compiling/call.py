"""One call of a compiled graph, and its autograd node.

It keeps what is saved by itself, since a backward pass may neither check nor free more than eager mode's would.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from samebits import torch_internals
from samebits.kernels import refusal
from samebits.kernels.compiling import casts, rehearsal
from samebits.kernels.compiling.rehearsal import Arrival, Plan
from samebits.kernels.shortcut import CHANGED_INPUT, Gradients, Stretch, detached, independent
from samebits.torch_internals import autograd, version_of

if TYPE_CHECKING:
    from samebits.kernels.compiling.graphs import Compiled

_FREED = "Trying to backward through the graph a second time; specify retain_graph=True the first time"
_MODIFIED = "one of the variables needed for gradient computation has been modified by an inplace operation"


class Call(Stretch):
    def __init__(self, compiled: Compiled, form: Any, plan: Plan, inputs: list[Any]) -> None:
        self._compiled, self._form, self._plan, self._given = compiled, form, plan, inputs
        self._outputs: list[Any] = []
        self._saved: dict[int, Any] = {}
        self._versions: list[tuple[int, Tensor, int]] = []
        self._generator = torch.get_rng_state() if plan.differentiable and plan.draws else None
        if plan.differentiable and plan.written:  # What a rebuilt graph must start from.
            inputs = plan.spared(inputs)
        super().__init__(inputs, plan.uses)

    def outputs(self) -> list[Any]:
        """Run the forward pass."""
        given = self._given
        made = self.run() if self._plan.differentiable else self.forward()[0]
        outputs, self._outputs, self._given = self._outputs, [], []
        for at, each in zip(self._plan.differentiable, made, strict=True):
            outputs[at] = each
        for at, place in self._plan.handed_on.items():
            outputs[at] = given[place]
        for at in self._plan.aliases:
            outputs[at] = outputs[at].detach()
        return outputs

    def forward(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        plan, given = self._plan, self._given
        self._outputs, self._saved = plan.run_forward(given)
        if plan.written:
            torch.autograd.graph.increment_version([given[at] for at, is_new in plan.written.items() if is_new])
        seen = [(storage, self._saved[storage]) for storage in plan.saved_inputs]
        for at, storage in plan.saved_outputs.items():  # Holding the output itself would hold this node in a cycle.
            self._saved[storage] = self._saved[storage].detach()
            seen.append((storage, self._outputs[at].detach()))
        self._versions = [(storage, x, version_of(x)) for storage, x in seen if not x.is_inference()]
        return [self._outputs[at] for at in plan.differentiable], ()

    def _own_inputs(self) -> Sequence[Any]:
        if not self.inputs:
            raise RuntimeError(_FREED)
        return self.inputs[: len(self.inputs) - len(self._plan.cast)]

    def backward(self, node: Any, grads: Gradients) -> Gradients | None:
        arrival, arriving = Arrival.of(grads), [each for each in grads if each is not None]
        if not arriving:
            return [None] * sum(self.uses)
        if not all(map(torch_internals.is_ordinary, arriving)):
            return None
        plan: Plan | None = self._plan
        if arrival not in self._plan.backward:
            plan = self._compiled.covering(self._form, self._own_inputs(), self._plan, arrival)
        if plan is None:
            return None
        program, needed = plan.backward[arrival]
        if not self._saved.keys() >= needed.keys():
            raise RuntimeError(_FREED)
        if any(version_of(x) != version and storage in needed for storage, x, version in self._versions):
            raise RuntimeError(_MODIFIED)
        given = [*map(self._saved.__getitem__, needed), *arriving]
        if not autograd.keeps_graph() and len(arriving) == len(grads):
            self._saved, self._versions, self.inputs = {}, [], ()
        elif not autograd.keeps_graph():  # The other outputs may yet get gradients.
            shared = {storage for storage, _, _ in self._versions}
            self._saved = {each: x for each, x in self._saved.items() if each not in needed or each in shared}
        return rehearsal.run(program, given)

    def rebuild(self, node: Any, *, is_attached: bool) -> tuple[Sequence[Tensor], Sequence[Any]]:
        plan, inputs = self._plan, self._own_inputs()
        if is_attached:
            self._compiled.give_up("a backward pass through it has create_graph=True")
        if is_attached and plan.cast:
            refusal.warn_once("under autocast, this second derivative may have other bits than without torch.compile")
        own = plan.spared(independent(inputs) if is_attached else list(map(detached, inputs, plan.kinds)))
        start = torch.get_rng_state() if self._generator is None else self._generator
        with rehearsal.drawing_from(start):
            _, saved = plan.run_forward(plan.spared(self.inputs))
        is_modified = any(version_of(x) != version for _, x, version in self._versions)
        if is_modified or not all(
            x in plan.saved_inputs or rehearsal.is_same(y, saved[x]) for x, y in self._saved.items()
        ):
            raise RuntimeError(CHANGED_INPUT)
        with rehearsal.drawing_from(start), casts.restored(plan.autocast):
            kept, outputs = casts.kept(own, plan.cast), self._compiled.graph(*own)
        return [outputs[at] for at in plan.differentiable], own + kept
