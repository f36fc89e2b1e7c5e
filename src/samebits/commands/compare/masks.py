"""Follows a wrong mask from the op that it spoils to the line that made it.

Masks come in too many forms to be paired. But the scores that one leaves can be, and tell whether it is the same.
"""

from __future__ import annotations

from samebits.analysis.dataflow import Vertex, reached, whole_op
from samebits.commands.compare.agreement import PRODUCTS, Agreement
from samebits.recording.nodes import INNER, SOURCE

#: A softmax, even a running one, takes no more ops than this.
_IN_A_SOFTMAX = 8
_SOFTMAX_BEGINS = {"amax", "max", "exp", "logsumexp", "softmax", "safe_softmax", "log_softmax"}


def wrong_mask(agreement: Agreement, op: Vertex) -> Vertex | None:
    """The op that made a mask, if `op` applies it or goes on from it to a softmax, and the other side's is another."""
    pairing = agreement.pairing

    def sources(vertex: Vertex) -> list[Vertex]:
        if _mask_of(vertex) or vertex.node.base in PRODUCTS or vertex.depth < op.depth - _IN_A_SOFTMAX:
            return []
        return [each for each in vertex.inputs if each.is_telling and not pairing.partners(each)]

    for masked in reached([op], sources) if op.node.phase != "backward" else ():
        if not (mask := _mask_of(masked)) or mask.node.flags & (SOURCE | INNER) or pairing.partners(masked):
            continue
        are_scores_right = all(_are_scores(x) and agreement.is_found(x) for x in masked.inputs if x.is_telling)
        theirs = [each for each in pairing.holders(masked) if _mask_of(each)]
        if are_scores_right and theirs and not agreement.overlaps.has_partner_together(masked, theirs):
            return _as_given(mask, masked)
    return None


def _as_given(mask: Vertex, masked: Vertex) -> Vertex:
    """Attention makes zeros and -inf of the truth values that it is given."""
    truths = [x for x in mask.inputs if x.node.dtype == "bool" and not x.node.flags & SOURCE]
    return truths[0] if truths and mask.node.base == "where" and mask.node.site == masked.node.site else mask


def _are_scores(vertex: Vertex) -> bool:
    """Values that were looked up in a table are found whether or not they are the right ones."""
    return vertex.node.base not in ("index", "index_select", "embedding", "gather")


def _mask_of(vertex: Vertex) -> Vertex | None:
    """That which it applies to the scores of a softmax: one of truth values, or one of zeros and -inf that it adds."""
    masks = [each for each in vertex.inputs if each.elements > 1 and (each.node.dtype == "bool" or each.is_void)]
    if not (masks and vertex.is_telling):
        return None
    if not any(user.node.base in _SOFTMAX_BEGINS for user in [*vertex.users, *whole_op(vertex).users]):
        return None
    if vertex.node.base == "add":
        return masks[0] if masks[0].inputs else None
    return masks[0] if vertex.node.base == "masked_fill" else None
