"""Tells a constant that one side rounds to float32 from a small fault, by the size of a difference where it begins."""

from __future__ import annotations

from samebits.analysis.dataflow import Vertex
from samebits.analysis.match.by_value import distance
from samebits.commands.compare.agreement import Agreement
from samebits.commands.compare.blame import Blame
from samebits.recording.nodes import MOVED, SOURCE

_LOOKED_AT, _ENOUGH = 24, 3
_NEAR = 1e-3


def is_slight(found: Blame, strict: Agreement, loose: Agreement) -> bool | None:
    """Whether the first tensors that come of the op are found with the loose tolerance. None if they do not show it."""
    if found.multiple:
        # The factor may be a matter of form, so the first tensor after it that has a counterpart decides.
        after = [each for each in found.lost[:_ENOUGH] if each.is_telling]
        end = next((at + 1 for at, each in enumerate(after) if _near_misses(each, strict)), None)
        return any(_is_close(each, strict, loose) for each in [found.op, *after[:end]] if each.is_telling)
    apart, computed = 0, [each for each in found.lost if each.is_telling and not each.node.flags & (MOVED | SOURCE)]
    for vertex in computed[:_LOOKED_AT]:
        if _is_close(vertex, strict, loose):
            return True
        apart += bool(_near_misses(vertex, strict))
        if apart == _ENOUGH:
            return False
    return None


def _near_misses(vertex: Vertex, strict: Agreement) -> list[Vertex]:
    others = [x for x in strict.pairing.as_large(vertex) if distance(vertex.node.sums, x.node.sums) < _NEAR]
    return [each for each in others if not strict.is_found(each)]


def _is_close(vertex: Vertex, strict: Agreement, loose: Agreement) -> bool:
    """Whether the loose tolerance gives it a counterpart that has no better partner."""
    if others := _near_misses(vertex, strict):
        pairing = loose.pairing
        return any(pairing.are_equal(vertex, each) and pairing.have_equal_elements(vertex, each) for each in others)
    if strict.pairing.containers(vertex) or vertex.elements == 1:
        return False
    return any(each.elements != vertex.elements for each in loose.pairing.containers(vertex))
