"""From a graph and one call's inputs to a plan for all calls like it, which has been seen to give the eager bits."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits import torch_internals
from samebits.kernels.compiling import casts, programs
from samebits.kernels.compiling.fusion import fused
from samebits.kernels.compiling.programs import Program
from samebits.kernels.compiling.recorder import Recorder
from samebits.kernels.compiling.steps import Key, View, storages_in
from samebits.kernels.shortcut import Gradients, Uses, detached
from samebits.torch_internals import autograd, dynamo

Graph = Callable[..., Sequence[Any]]

#: Under a dispatch mode, such as the recorder, PyTorch computes these gradients by other ops, for some values.
_OTHER_WHEN_WATCHED = """
CumprodBackward0 LinalgDetBackward0 MaskedFillBackward1 MaxBackward1 MedianBackward0 MinBackward1 NanmedianBackward0
ProdBackward0 ProdBackward1
"""


class Unfit(Exception):
    """The graph must run eagerly. The text says why."""


class Arrival(NamedTuple):
    """A kind of backward pass: the strides of each output's gradient, or None if it gets none, and autocast's state."""

    strides: tuple[tuple[int, ...] | None, ...]
    autocast: casts.State

    @staticmethod
    def of(grads: Gradients) -> Arrival:
        return Arrival(tuple(None if each is None else each.stride() for each in grads), casts.state())


@dataclass
class Plan:
    """Its inputs are the graph's, and then the kept casts of some of those."""

    #: From the inputs that are tensors, the outputs and then what is saved.
    forward: Program
    tensors: list[int]
    outputs: int
    #: The outputs that are inputs, and which.
    handed_on: dict[int, int]
    #: For each kind of backward pass, a program and the saved storages that it takes before the gradients that arrive.
    #: It gives a gradient for each use of an input.
    backward: dict[Arrival, tuple[Program, dict[int, None]]]
    uses: list[int]
    #: The other outputs without a gradient that a program may give as the very tensor of an input or an output.
    aliases: list[int]
    #: The outputs that get a gradient.
    differentiable: list[int]
    #: The storages and keys that any backward pass may need, and among them those of inputs, and those of each output.
    saved: list[int]
    saved_inputs: set[int]
    saved_outputs: dict[int, int]
    #: See `shortcut.kind_of`.
    kinds: list[int]
    #: The inputs that are cast, and for each cast whether it gets a gradient.
    cast: list[int]
    cast_forms: list[bool]
    #: The inputs that it writes to, and whether that makes a new version.
    written: dict[int, bool]
    autocast: casts.State
    draws: bool = False

    def run_forward(self, inputs: Sequence[Any]) -> tuple[list[Any], dict[int, Any]]:
        """The outputs, and what is saved."""
        results = run(self.forward, [inputs[at] for at in self.tensors])
        return results[: self.outputs], dict(zip(self.saved, results[self.outputs :], strict=True))

    def spared(self, inputs: Sequence[Any]) -> list[Any]:
        """With copies in the place of those that the graph writes to."""
        return [copied(x) if at in self.written else x for at, x in enumerate(inputs)]


def run(program: Program, given: list[Any]) -> list[Any]:
    """Autograd and autocast have had their say in the rehearsal."""
    with autograd.bypassed(), torch_internals.no_autocast():
        return program(given)


def _extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def copied(x: Tensor) -> Tensor:
    """With the same strides, whatever they are."""
    return x.detach().as_strided((_extent(x.shape, x.stride()),), (1,)).clone().as_strided(x.shape, x.stride()).data


def _stand_ins(inputs: Sequence[Any], kinds: Sequence[int]) -> list[Any]:
    """No two share a storage. Only a parameter's is the program's own, and the recorder lets no op write there."""
    found, seen = [], set()
    for each, kind in zip(inputs, kinds, strict=True):
        if isinstance(each, Tensor):
            is_lent = isinstance(each, torch.nn.Parameter) and dynamo.weak_identity(each) not in seen
            seen.add(dynamo.weak_identity(each))
            with torch.inference_mode(False):
                each = detached(each if is_lent else copied(each), kind)
        found.append(each)
    return found


def _slopes(outputs: Sequence[Tensor], arrival: Arrival) -> list[Tensor | None]:
    def made(x: Tensor, strides: Sequence[int]) -> Tensor:
        numbers = torch.arange(_extent(x.shape, strides), dtype=torch.int32, device=x.device)
        return ((numbers % 61 - 41) / 29).to(x.dtype).as_strided(x.shape, strides)

    return [None if each is None else made(x, each) for x, each in zip(outputs, arrival.strides, strict=True)]


@contextlib.contextmanager
def drawing_from(state: Tensor) -> Iterator[None]:
    """Inside, the generator goes on from there. In portable mode it is the CPU's for every device."""
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(state)
        yield


def _expected(outputs: Sequence[Tensor]) -> list[Arrival]:
    """Gradients for all outputs, which need all that is saved. And if there is a loss, one for that alone."""
    whole = Arrival(tuple(x.stride() for x in outputs), ())
    of_loss = Arrival(tuple(None if x.dim() else () for x in outputs), ())
    return [whole, of_loss] if () in of_loss.strides and of_loss != whole else [whole]


def _recorded(graph: Graph, inputs: Sequence[Any], kinds: list[int], arrivals: Sequence[Arrival]) -> Plan:
    recorder, own = Recorder(), _stand_ins(inputs, kinds)
    weights = casts.places_of_weights(own)
    own += casts.kept(own, weights)
    held = {at: recorder.hold(x) for at, x in enumerate(own) if isinstance(x, Tensor)}
    for at, view in held.items():
        if own[at].requires_grad or at >= len(inputs) or isinstance(inputs[at], torch.nn.Parameter):
            recorder.guarded.add(view.storage)
    with recorder:
        outputs = graph(*own[: len(inputs)])
    results, forward, given = recorder.noted(outputs), recorder.steps, storages_in(held)
    if any(recorder.view(own[at]) != view for at, view in held.items()):
        raise Unfit("it changes the shape of an input")
    places = {id(x): at for at, x in enumerate(own[: len(inputs)]) if isinstance(x, Tensor)}
    handed_on = {at: places[id(x)] for at, x in enumerate(outputs) if id(x) in places}
    differentiable = [at for at, x in enumerate(outputs) if getattr(x, "requires_grad", False) and at not in handed_on]
    ends, storages = [outputs[at] for at in differentiable], [results[at].storage for at in differentiable]
    if not recorder.obstacle and len(set(storages) - given) < len(ends):
        raise Unfit("an output that gets a gradient shares its memory with an input or another output")
    uses = Uses(ends, own if ends else [None] * len(own))
    for node in uses.nodes:
        if node.name() in _OTHER_WHEN_WATCHED.split() or hasattr(node, "variable"):
            raise Unfit(f"the ops of {node.name()} cannot be recorded")
    written = {at: recorder.written[view.storage] for at, view in held.items() if view.storage in recorder.written}
    earlier, passes, saved = given | _made_by(recorder, forward), {}, set[int]()
    for arrival in (arrivals or _expected(ends)) if ends and not recorder.obstacle else ():
        slopes, recorder.steps = _slopes(ends, arrival), []
        arriving = [recorder.hold(each).storage for each in slopes if each is not None]
        recorder.guarded |= earlier | set(arriving)
        with casts.restored(arrival.autocast), recorder:
            found = uses.gradients(slopes)
        gradients = recorder.noted(found)
        steps, needed = fused(recorder.steps, earlier, storages_in(gradients))
        taken = sorted(needed & earlier)
        passes[arrival] = programs.written(steps, recorder.holders, taken + arriving, gradients), dict.fromkeys(taken)
        saved.update(taken)
    if recorder.obstacle:
        raise Unfit(recorder.obstacle)
    steps, needed = fused(forward, given, storages_in(results) | saved)
    used = [at for at in held if at < len(inputs) or held[at].storage in needed or uses.counts[at]]
    cast, holders, kept = [at for at in used if at >= len(inputs)], recorder.holders, sorted(saved)
    results += [holders.get(each, Key(each)) for each in kept]
    made = {at: x.storage for at, x in enumerate(results[: len(outputs)]) if isinstance(x, View)}
    return Plan(
        forward=programs.written(steps, holders, [held[at].storage for at in used], results),
        tensors=[at for at in used if at < len(inputs)] + list(range(len(inputs), len(inputs) + len(cast))),
        outputs=len(outputs),
        handed_on=handed_on,
        aliases=[at for at in made.keys() - {*handed_on, *differentiable} if made[at] in given | set(storages)],
        backward=passes,
        uses=uses.counts[: len(inputs)] + [uses.counts[at] for at in cast],
        differentiable=differentiable,
        saved=kept,
        saved_inputs=saved & given,
        saved_outputs={at: storage for at, storage in made.items() if storage in saved - given},
        kinds=kinds,
        cast=[weights[at - len(inputs)] for at in cast],
        cast_forms=[own[at].requires_grad for at in cast],
        written=written,
        autocast=casts.state(),
    )


def _made_by(recorder: Recorder, steps: Sequence[Any]) -> set[int]:
    """The storages and keys so far."""
    return set(recorder.holders) | {x.results for x in steps if isinstance(getattr(x, "results", None), int)}


def _eagerly(graph: Graph, inputs: Sequence[Any], plan: Plan) -> Iterator[Any]:
    own = _stand_ins(inputs, plan.kinds)
    own += casts.kept(own, plan.cast)
    outputs = graph(*own[: len(inputs)])
    yield [*outputs, *(own[at] for at in plan.written), torch.get_rng_state()]
    ends = [outputs[at] for at in plan.differentiable]
    for arrival in plan.backward:
        with casts.restored(arrival.autocast):
            gradients = Uses(ends, own).gradients(_slopes(ends, arrival))
        yield gradients


def _as_planned(inputs: Sequence[Any], plan: Plan) -> Iterator[Any]:
    own = _stand_ins(inputs, plan.kinds)
    own += casts.kept(own, plan.cast)
    outputs, saved = plan.run_forward(own)
    yield [*outputs, *(own[at] for at in plan.written), torch.get_rng_state()]
    for arrival, (program, needed) in plan.backward.items():
        slopes = _slopes([outputs[at] for at in plan.differentiable], arrival)
        yield run(program, [saved[each] for each in needed] + [each for each in slopes if each is not None])


def is_same(a: Any, b: Any) -> bool:
    """Where PyTorch's own kernels make a NaN of 16 bits, its sign depends on its position."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return type(a) is type(b) and bool(a == b)
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    a, b = (x.detach().resolve_conj().reshape(-1).clone(memory_format=torch.contiguous_format) for x in (a, b))
    if torch.equal(a.view(torch.uint8), b.view(torch.uint8)):
        return True
    return a.dtype.itemsize == 2 and torch.equal(*(x.masked_fill(x != x, 1).view(torch.uint8) for x in (a, b)))


def planned(graph: Graph, inputs: Sequence[Any], kinds: list[int], arrivals: Sequence[Arrival]) -> Plan:
    """Raises Unfit. It changes no input, and leaves the generator as it was."""
    start = torch.get_rng_state()
    with drawing_from(start):
        plan = _recorded(graph, inputs, kinds, arrivals)
        plan.draws = not torch.equal(start, torch.get_rng_state())
    with drawing_from(start):
        expected = list(_eagerly(graph, inputs, plan))
    with drawing_from(start):
        for ours, theirs in zip(_as_planned(inputs, plan), expected, strict=True):
            if len(ours) != len(theirs) or not all(map(is_same, ours, theirs)):
                raise Unfit("its recorded ops gave other bits in a trial")
    return plan
