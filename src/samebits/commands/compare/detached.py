"""Finds a tensor that passes a gradient on in one program, and is a constant in the other.

A `detach` or a `no_grad` too many or too few changes no value in the forward pass, and leaves no op of its own in the
backward pass. So the first gradient that differs says little about its line.
"""

from __future__ import annotations

from typing import NamedTuple

from samebits.analysis.dataflow import Vertex, computed_by, reached
from samebits.analysis.match.by_value import ByValue
from samebits.recording.model import Site, site_at
from samebits.recording.nodes import GRADIENT, INNER

#: The ops that find the maximum for a softmax, of rows or of a graph's edges.
_MAXIMA = {"max", "amax", "scatter_reduce", "index_reduce", "segment_reduce"}


class Detached(NamedTuple):
    """The op at which one side stops the gradient, and the op of the other side that does not."""

    op: Vertex
    counterpart: Vertex
    #: The line that stops it.
    site: Site | None


def is_written_by_hand(op: Vertex) -> bool:
    """Whether it is in the `backward` of a custom `Function`, which decides for itself what gets a gradient."""
    alike = (each.node for each in op.flow.vertices if each.node.site == op.node.site)
    return op.node.phase == "backward" and all(x.phase == "backward" for x in alike)


def find_detached(pairing: ByValue, backward: Vertex) -> Detached | None:
    """In the forward pass of this op of a backward pass, or in the other side's of the same step."""
    for flow in pairing.flows:
        for vertex in flow.vertices:
            node = vertex.node
            if node.step == backward.node.step and node.phase != "backward" and _enters_as_constant(vertex):
                stretch = reached([vertex], lambda x: [] if _has_gradient(x) else [y for y in x.inputs if y.is_float])
                if found := _detached_in(pairing, stretch):
                    return found
    return None


def _detached_in(pairing: ByValue, stretch: list[Vertex]) -> Detached | None:
    """`stretch` ends in a constant, and begins with the tensors that it is computed from and that have a gradient."""
    if not any(_has_gradient(each) for each in stretch):
        return None
    last = stretch[-1]
    for vertex in reversed([each for each in stretch if each is last or not _has_gradient(each)]):
        others = [
            x
            for x in pairing.counterparts(vertex)
            if not (x.node.flags & INNER or x.node.kind or x.node.phase == "backward")
        ]
        if computed_by(vertex).node.base in _MAXIMA or (others and not all(_has_gradient(x) for x in others)):
            return None  # The maximum cancels out of a softmax.
        if others and vertex.is_telling:
            if any(map(_enters_as_constant, others)):
                return None
            if _has_gradient(last):
                return _at_the_read(pairing, last, others[0])
            op = next(x for x in stretch if not _has_gradient(x) and any(_has_gradient(y) for y in x.inputs))
            return Detached(op, others[0], _site_of(op, [op]))
    return None


def _at_the_read(pairing: ByValue, vertex: Vertex, other: Vertex) -> Detached:
    """The tensor has a gradient, and an op reads it without. If all do, it was detached where it was made."""
    readers = [each for each in vertex.users if each.node.tracked]
    if not any(vertex.node.number in each.node.tracked for each in readers):
        return Detached(vertex, other, _site_of(vertex, vertex.users))
    op = next(each for each in readers if vertex.node.number not in each.node.tracked)
    return Detached(op, next(iter(pairing.partners(op)), other), _site_of(op, [op]))


def _site_of(op: Vertex, readers: list[Vertex]) -> Site | None:
    """That of the `detach` or `.data` through which these read, or of an `autograd.grad` without `create_graph`."""
    if op.node.phase == "backward":
        after = reached([op], lambda vertex: vertex.users if vertex.node.phase == "backward" else [])
        return next((each.node.site for each in after if each.node.kind == GRADIENT), op.node.site)
    return next((site_at(*each.node.detached) for each in readers if each.node.detached), op.node.site)


def _enters_as_constant(vertex: Vertex) -> bool:
    """Whether an op that autograd records reads it, and passes it no gradient."""
    is_real = vertex.is_float and not vertex.node.flags & INNER
    return is_real and any(x.node.tracked and vertex.node.number not in x.node.tracked for x in vertex.users)


def _has_gradient(vertex: Vertex) -> bool:
    """A slice, and the output of a custom `Function`, show that only where they are read."""
    return bool(vertex.node.tracked) or any(vertex.node.number in each.node.tracked for each in vertex.users)
