"""Ops that are only a step on another route than the other side's, and so have no partner even where they are right.

Each rule takes the *lost* tensors that come of the first such op, in order, and may name a later one in its place.
"""

from __future__ import annotations

import itertools

from samebits.analysis.dataflow import Vertex, reached
from samebits.analysis.match.by_value import distance
from samebits.commands.compare.agreement import PRODUCTS, Agreement
from samebits.recording.nodes import SOURCE

#: A tensor that is no more ops than this from the inputs is a weight or a batch.
SHALLOW = 3
_LOOKED_AT, _ALIKE = 24, 0.2


def after_detour(agreement: Agreement, lost: list[Vertex]) -> Vertex | None:
    """The op to name, if the first is such a step."""
    rules = _masked_table, _after_sums, _after_folding, _after_shift
    return next(filter(None, (rule(agreement, lost) for rule in rules)), None)


def _after_sums(agreement: Agreement, lost: list[Vertex]) -> Vertex | None:
    """A sum or a square that the other side has nothing like is a step on the way. The op that uses it is meant."""
    if lost[0].node.base not in ("sum", "pow") or has_counterpart(agreement, lost[0]):
        return None
    return next((each for each in lost if each.node.base not in ("sum", "pow", "add", "neg", "stack")), None)


def is_folding(agreement: Agreement, op: Vertex) -> bool:
    """Whether it multiplies two weights that the other side has, and applies one after the other."""
    if op.node.base not in PRODUCTS or len(op.inputs) != 2 or op.depth > SHALLOW:
        return False
    first, second = ({x for other in agreement.pairing.partners(each) for x in other.users} for each in op.inputs)
    return bool(first and second) and not any(each.node.base in PRODUCTS for each in first & second)


def _after_folding(agreement: Agreement, lost: list[Vertex]) -> Vertex | None:
    """Such a product has no partner, right or wrong. Its scale is likelier to be at fault."""
    scales = (x for x in lost[0].users if x.node.base in ("mul", "div") and x in lost)
    return next(scales, None) if is_folding(agreement, lost[0]) else None


def _after_shift(agreement: Agreement, lost: list[Vertex]) -> Vertex | None:
    """A running maximum, or that of all scores, does as well as a row's to keep the exponentials of a softmax small."""
    shifts = [each for each in lost[0].inputs if lost[0].node.base == "sub"][1:]
    is_harmless = any(x.node.base == "maximum" or (x.elements == 1 and "max" in x.node.base) for x in shifts)
    powers = [each for each in lost[0].users if is_harmless and each.node.base in ("exp", "exp2")]
    return next((user for each in powers for user in each.users if user in lost), None)


def _masked_table(agreement: Agreement, lost: list[Vertex]) -> Vertex | None:
    """A table of constants that gives some right results is less suspect than a mask that the data puts on it."""

    def is_table(vertex: Vertex) -> bool:
        floats = reached([vertex], lambda x: [each for each in x.inputs if each.is_float])
        return not any(each.node.flags & SOURCE for each in floats)

    tables = list(itertools.takewhile(is_table, lost[:_LOOKED_AT]))
    is_partly_right = any(agreement.overlaps.share_right(x) for each in tables[-1:] for x in each.users)
    masked = (x for x in tables[1:] if any(each.node.dtype == "bool" and each.has_data for each in x.inputs))
    return next(masked, None) if is_partly_right else None


def has_counterpart(agreement: Agreement, vertex: Vertex) -> bool:
    """Whether the other side gets similar values from the same op, which this side lacks."""
    near = (x for x in agreement.pairing.as_large(vertex) if distance(vertex.node.sums, x.node.sums) < _ALIKE)
    return any(x.node.base == vertex.node.base and not agreement.is_found(x) for x in near)
