"""One autograd node in the place of a stretch of ordinary ops, with the gradients that those would give, bit for bit.

Autograd adds a tensor's gradients in the order in which they arrive. So the node takes an input once for each of its
uses, and hands back a gradient for each, in that order. Whatever the quick backward pass does not cover, such as a
second derivative, is done by building the ordinary graph after all.
"""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from samebits import torch_internals
from samebits.kernels.parts import setting
from samebits.runtime import patching
from samebits.torch_internals import autograd

Gradients = Sequence[Tensor | None]
CHANGED_INPUT = (
    "in portable mode this backward pass must compute a part of the forward pass again, but an input of that part has "
    "been modified or frozen since; do so only after the backward pass"
)
_NO_GRADIENT, _COMPUTED, _LEAF = range(3)


class Stretch(abc.ABC):
    """One call of such a stretch."""

    def __init__(self, inputs: Sequence[Any], uses: Sequence[int]) -> None:
        """`uses` has a number for each input. It is 0 for those that get no gradient."""
        self.inputs, self.uses = inputs, uses

    @abc.abstractmethod
    def forward(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The outputs, and what `backward` needs."""

    @abc.abstractmethod
    def backward(self, node: Any, grads: Gradients) -> Gradients | None:
        """One gradient for each use. None leaves it to the ordinary graph."""

    @abc.abstractmethod
    def rebuild(self, node: Any, *, is_attached: bool) -> tuple[Sequence[Tensor], Sequence[Any]]:
        """The outputs by ordinary ops, and what stood for each input in those. See `independent` and `detached`."""

    def run(self) -> tuple[Tensor, ...]:
        """The outputs, with the node."""
        slots = [each for each, count in zip(self.inputs, self.uses, strict=True) for _ in range(count)]
        return _Shortcut.apply(self, *slots)  # type: ignore[no-untyped-call,no-any-return]


def is_plain_call() -> bool:
    """Whether nothing watches or transforms the ops that run now."""
    return not (torch_internals.has_modes() or torch_internals.under_transform() or torch_internals.in_forward_mode())


class _Pass:
    """A backward pass that is running."""

    def __init__(self, roots: Any) -> None:
        self._roots = roots

    @functools.cached_property
    def first_senders(self) -> dict[tuple[Any, int], Any]:
        """For each edge, the node that was made last of those that send along it."""
        if not all(getattr(each, "grad_fn", None) for each in self._roots):
            return {}
        nodes = sorted(torch_internals.graph_nodes(self._roots), key=torch_internals.node_number)
        return {edge: node for node in nodes for edge in node.next_functions}


_running: ContextVar[_Pass | None] = ContextVar("running", default=None)


def install(changes: contextlib.ExitStack) -> None:
    """Until `changes` is closed, `is_first_sender` can answer."""

    @patching.transparent
    def backward(original: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        with setting(_running, _Pass(roots)):
            return original(roots, *args, **kwargs)

    changes.callback(patching.wrap(*torch_internals.BACKWARD_ENTRY, backward))


def is_first_sender(node: Any, slot: int) -> bool:
    """Whether no gradient has come to that input before the node's. Then it may add up those of its uses itself."""
    running = _running.get()
    return running is not None and running.first_senders.get(node.next_functions[slot]) is node


class Uses:
    """The edges from a graph to its inputs."""

    def __init__(self, outputs: Sequence[Tensor], inputs: Sequence[Any]) -> None:
        self._outputs, self._inputs = outputs, [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
        places = {autograd.edge_of(x): at for at, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad}
        self.counts = [0] * len(inputs)
        #: For each node between them, which of its edges lead to which input.
        self.nodes: dict[Any, list[tuple[int, int]]] = {}
        pending = [each.grad_fn for each in outputs]
        while pending:
            if (node := pending.pop()) is None or node in self.nodes:
                continue
            self.nodes[node] = []
            for position, edge in enumerate(node.next_functions):
                if edge in places:
                    self.nodes[node].append((position, places[edge]))
                    self.counts[places[edge]] += 1
                else:
                    pending.append(edge[0])

    def gradients(self, grads: Gradients, *, create_graph: bool = False) -> list[Tensor | None]:
        """For each input in turn, those of its uses, in the order in which they are made. The graph is kept."""
        found: list[list[Tensor | None]] = [[] for _ in self.counts]

        def note(edges: list[tuple[int, int]], made: Gradients, _: Gradients) -> Gradients:
            for position, place in edges:
                found[place].append(made[position])
            taken = dict(edges)
            return tuple(None if position in taken else each for position, each in enumerate(made))

        hooks = [node.register_hook(functools.partial(note, edges)) for node, edges in self.nodes.items() if edges]
        given = {x: grad for x, grad in zip(self._outputs, grads, strict=True) if grad is not None and x.requires_grad}
        try:
            if given:
                torch.autograd.grad(
                    list(given), self._inputs, list(given.values()), True, create_graph, allow_unused=True
                )
        finally:
            for hook in hooks:
                hook.remove()
        return [each for own, count in zip(found, self.counts, strict=True) for each in (own + [None] * count)[:count]]


class _Shortcut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stretch: Stretch, *slots: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = stretch.forward()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        ctx.stretch, ctx.ordinary = stretch, None
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        stretch = ctx.stretch
        if ctx.ordinary is not None and ctx.ordinary.takes_over(grads):
            return (None,) * (1 + sum(stretch.uses))
        found = stretch.backward(ctx, grads) if is_plain_call() and not torch.is_grad_enabled() else None
        if found is None:
            ordinary = ctx.ordinary or _Ordinary(stretch, ctx)
            ctx.ordinary = ordinary if torch.is_grad_enabled() else ctx.ordinary
            found = ordinary.gradients(grads)
        return None, *found


class _Ordinary:
    """The ordinary graph of a stretch.

    A second derivative reaches it from the first one's graph, and the shortcut from the outputs. Both must meet in it
    as they would have, so the shortcut passes its share to a gate, which holds the graph back until then.
    """

    def __init__(self, stretch: Stretch, shortcut: Any) -> None:
        self._passed: list[Gradients] = []
        is_attached = torch.is_grad_enabled()
        with torch.enable_grad():
            outputs, inputs = stretch.rebuild(shortcut, is_attached=is_attached)
            self._uses, self._gate = Uses(outputs, inputs), _Gate.apply(self._passed, *outputs)  # type: ignore[no-untyped-call]
        if self._uses.counts != list(stretch.uses):
            raise RuntimeError(CHANGED_INPUT)
        autograd.run_just_after(self._gate.grad_fn, shortcut)

    def gradients(self, grads: Gradients) -> Gradients:
        found = self._uses.gradients(grads, create_graph=torch.is_grad_enabled())
        return _Tied.apply(self._gate, *found) if torch.is_grad_enabled() else found  # type: ignore[no-untyped-call]

    def takes_over(self, grads: Gradients) -> bool:
        if is_reached := autograd.will_run(self._gate.grad_fn):
            self._passed.append(grads)
        return is_reached


def kind_of(x: Any) -> int:
    """Whether it gets a gradient, and if so whether autocast keeps its cast."""
    if not (isinstance(x, Tensor) and x.requires_grad):
        return _NO_GRADIENT
    return _LEAF if autograd.is_cast_once(x) else _COMPUTED


def detached(x: Any, kind: int) -> Any:
    """A tensor of that kind on the memory of `x`, with no part in its graph."""
    if not isinstance(x, Tensor):
        return x
    own = x.data.requires_grad_(kind != _NO_GRADIENT)
    return _Tied.apply(None, own)[0] if kind == _COMPUTED else own  # type: ignore[no-untyped-call]


def independent(inputs: Sequence[Any]) -> list[Any]:
    """An input that another was computed from gets a stand-in, so that asking for it runs none of the outer graph."""
    tensors = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
    earlier = {edge for node in torch_internals.graph_nodes(tensors) for edge in node.next_functions}
    needs_one = {id(x) for x in tensors if autograd.edge_of(x) in earlier}
    return [x.view_as(x) if id(x) in needs_one else x for x in inputs]


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passed: list[Gradients], *outputs: Tensor) -> Tensor:
        ctx.passed, ctx.count = passed, len(outputs)
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(ctx.passed.pop() if ctx.passed else [None] * ctx.count)


class _Tied(torch.autograd.Function):
    """Makes the gate a part of every backward pass that comes by these gradients."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor | None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.set_materialize_grads(False)
        return tuple(None if each is None else each.detach() for each in grads)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *grads
