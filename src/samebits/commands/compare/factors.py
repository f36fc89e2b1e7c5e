"""Follows a tensor that is a multiple of the other side's back to the op that brought the factor in."""

from __future__ import annotations

import math

from samebits.analysis.dataflow import Vertex, reached
from samebits.analysis.match.by_value import ByValue
from samebits.commands.compare.agreement import FOUND, LOST, MULTIPLE, Agreement
from samebits.commands.compare.nearby import BY_ELEMENT
from samebits.recording.nodes import COLLECTIVE, MOVED

#: A tensor of the other side, and the factor.
Multiple = tuple[Vertex, float]

#: So many ops between two multiples may have no counterpart, or another factor, as a matter of form.
_BETWEEN = 8
_LOOKED_AT, _LEAST_LOSS_SCALE = 24, 8


def is_to_blame(agreement: Agreement, scaled: Vertex, lost: list[Vertex]) -> bool:
    """Unless the other side does with its tensor what the first of `lost` does, the factor may be a matter of form."""
    if has_computed_factor(agreement, scaled):
        return True
    multiples, op = agreement.pairing.multiples(scaled), lost[0].node
    if any(_is_loss_scale(scaled, abs(factor)) for _, factor in multiples):
        return False
    is_base_2 = any(math.isclose(abs(factor), 1 / math.log(2), rel_tol=1e-6) for _, factor in multiples)
    if is_base_2 and any(each.node.base == "exp2" for each in lost[:_LOOKED_AT]):
        return False
    alike = [user.node for other, _ in multiples for user in other.users if user.node.base == op.base]
    return not alike or any(each.scalars == op.scalars for each in alike)


def _is_loss_scale(scaled: Vertex, factor: float) -> bool:
    """Whether its side multiplies the loss by this, and divides by it again after the backward pass."""

    def scales(vertex: Vertex, by: float) -> bool:
        sizes = (each.node.sums.absolute for each in vertex.inputs if each.is_telling)
        return any(math.isclose(vertex.node.sums.absolute, size * by, rel_tol=1e-9) for size in sizes)

    if factor < _LEAST_LOSS_SCALE:
        return False
    ops = [x for x in scaled.flow.vertices if x.node.step >= scaled.node.step and x.node.phase != "backward"]
    loss = next((each for each in ops if each.elements == 1 and scales(each, factor)), None)
    return loss is not None and any(x.node.time > loss.node.time and scales(x, 1 / factor) for x in ops)


def has_computed_factor(agreement: Agreement, vertex: Vertex) -> bool:
    return any(each.elements == 1 and agreement.standing(each) == LOST for each in vertex.inputs)


def first_scaled(agreement: Agreement, vertex: Vertex) -> tuple[Vertex, Multiple]:
    """The earliest tensor whose factor explains that of this one."""
    while not vertex.node.flags & COLLECTIVE and (sources := _explaining(agreement, vertex)):
        vertex = next((each for each in reversed(sources) if each.node.flags & COLLECTIVE), sources[0])
    multiples = agreement.pairing.multiples(vertex)
    return vertex, max(multiples, key=lambda pair: (agreement.standing(pair[0]) != FOUND, -pair[0].node.time))


def _explaining(agreement: Agreement, vertex: Vertex) -> list[Vertex]:
    multiples = agreement.pairing.multiples

    def before(each: Vertex) -> list[Vertex]:
        is_near = each.depth > vertex.depth - _BETWEEN
        is_between = agreement.standing(each) == LOST and (each.node.flags & MOVED or each.node.base in BY_ELEMENT)
        if has_computed_factor(agreement, each):
            return []
        return each.inputs if is_near and (is_between or agreement.standing(each) == MULTIPLE) else []

    def explains(source: Vertex) -> bool:
        powers = [abs(factor) ** power for _, factor in multiples(source) for power in (1, 2, 0.5, -1)]
        return any(math.isclose(abs(factor), x, rel_tol=1e-6) for _, factor in multiples(vertex) for x in powers)

    if has_computed_factor(agreement, vertex):
        return []
    return [each for each in reached(vertex.inputs, before) if agreement.standing(each) == MULTIPLE and explains(each)]


def scaled_term(pairing: ByValue, op: Vertex, counterpart: Vertex) -> tuple[Vertex, Multiple] | None:
    """A term of a sum that the other side has only somewhere else, while its own op reads a multiple of it."""
    read = set(reached(counterpart.inputs, lambda each: each.inputs if each.node.flags & MOVED else []))
    for term in op.inputs if op.node.base in ("add", "sub") else ():
        others, multiples = pairing.counterparts(term), [pair for pair in pairing.multiples(term) if pair[0] in read]
        if others and multiples and read.isdisjoint(others):
            return term, multiples[0]
    return None
