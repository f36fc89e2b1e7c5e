"""Where the fault lies before the first op that is lost, in one whose output only seems to be found.

An op that moves, masks or changes nothing computes no new values, so the other side has them whether or not it is
right. But the programs part on both sides, and the other side's first lost op, the *rival*, shows what was meant.
"""

from __future__ import annotations

from samebits.analysis.dataflow import Vertex, computed_by, reached
from samebits.analysis.match.by_value import ByValue
from samebits.commands.compare.agreement import Agreement
from samebits.commands.compare.detached import is_written_by_hand
from samebits.commands.compare.nearby import BY_ELEMENT, right_before, was_right
from samebits.recording.nodes import INNER, MOVED, SLICE, SOURCE

_MASKING = ("where", "masked_fill", "scatter", "tril", "triu")
#: The ops of each group may stand for each other.
_ALIKE = ("mul", "div", *_MASKING), ("add", "sub")
#: A tensor that is no more ops than this from the inputs is a weight or a batch.
_SHALLOW = 2
_MOST_SINCE_PICK = 16


def earlier_fork(pairing: ByValue, op: Vertex, rival: Vertex) -> Vertex | None:
    """`op` is this side's first lost op. If the rival is the same call, what they read must differ."""
    is_same = (op.node.base, op.node.scalars, op.elements) == (rival.node.base, rival.node.scalars, rival.elements)
    unshared = [each for each in _operands(op) if set(pairing.partners(each)).isdisjoint(rival.inputs)]
    if is_same and op.node.base in BY_ELEMENT and not unshared:  # The same values stand in other places.
        copies = [x for x in _operands(op) if _only_copies(x) and not x.node.flags & (SLICE | INNER)]
        return max((x for x in copies if x.node.base != "to_copy"), key=lambda each: each.depth, default=None)
    if is_same and op.node.base.endswith("_backward"):  # What autograd has saved may have been written over.
        written_over = (x for x in unshared if x.node.phase != "backward" and x.node.is_in_place)
        return next(written_over, None) or next(filter(is_written_by_hand, unshared), None)
    return _idle_reader(pairing, op, rival) or _earlier_pick(pairing, op, rival)


def _earlier_pick(pairing: ByValue, op: Vertex, rival: Vertex) -> Vertex | None:
    """The rival picks rows that this side lacks. So this side has picked others, and computed only with those."""
    sources = {each.node.site for each in _operands(rival)}
    has_same_source = any(x.node.site in sources for each in _operands(op) for x in pairing.containers(each))
    if not (_picks(rival) and has_same_source) or op.node.flags & MOVED:
        return None
    vertex = op
    for _ in range(_MOST_SINCE_PICK):
        vertex = max(_operands(vertex), key=lambda each: each.depth, default=op)
        if vertex is op or pairing.partners(vertex) or not pairing.containers(vertex):
            return None
        if _picks(vertex):
            return vertex
    return None


def _picks(vertex: Vertex) -> bool:
    """Whether it takes a few of the elements, and leaves the others unused."""
    is_copy = _only_copies(vertex) and not vertex.node.base.startswith(("split", "unbind"))
    return is_copy and any(2 * vertex.elements <= each.elements for each in _operands(vertex))


def _idle_reader(pairing: ByValue, op: Vertex, rival: Vertex) -> Vertex | None:
    """An op on the way to `op` that is like the rival and reads what that reads, but makes nothing new of it."""

    def is_idle(vertex: Vertex) -> bool:
        return vertex.is_float and not vertex.node.flags & SOURCE and pairing.repeats(vertex)

    read = reached(_operands(rival), lambda each: each.inputs if _only_copies(each) else [])
    ours = {counterpart for each in read for counterpart in pairing.counterparts(each)}
    for vertex in reached(op.inputs, lambda each: each.inputs if is_idle(each) else []):
        is_like = vertex.node.base in _kinds_like(rival) and not _only_copies(vertex)
        if is_like and ours.intersection(vertex.inputs) and is_idle(vertex):
            return vertex
    return None


def has_other_argument(agreement: Agreement, op: Vertex, rival: Vertex) -> bool:
    """Whether its line has been right before, and its function is now handed another tensor than the rival reads."""
    pairing, operands = agreement.pairing, _operands(op)
    if not (op.node.caller and op.node.base == rival.node.base and operands):
        return False
    others = [x for x in operands if set(pairing.counterparts(x)).isdisjoint(rival.inputs)]
    is_handed_in = all(agreement.is_found(x) and x.node.caller != op.node.caller for x in others)
    return bool(others) and is_handed_in and was_right(agreement, op)


def is_called_wrongly(agreement: Agreement, op: Vertex) -> bool:
    """Whether its function has been right wherever else it was called from, and never from here."""
    callers = {tuple(each.node.caller) for each in right_before(agreement, op)}
    return bool(op.node.caller and callers) and tuple(op.node.caller) not in callers


def left_out_after(pairing: ByValue, op: Vertex) -> Vertex | None:
    """The op before this one, if the other side takes a step between the two, on the line of the earlier one."""
    first = reached([op], lambda vertex: [each for each in vertex.inputs if each.node.flags & INNER])[0]

    def is_extra(step: Vertex, before: Vertex) -> bool:
        is_beside = (step.node.site, step.node.phase) == (before.node.site, before.node.phase)
        is_other = not step.node.flags & (MOVED | INNER) and step.node.base not in _kinds_like(op)
        return is_beside and is_other and not pairing.partners(step)

    for source in map(_made_by, _operands(first)):
        if source.node.site == op.node.site or (source.depth <= _SHALLOW and not source.node.flags & MOVED):
            continue
        for other in map(_made_by, pairing.counterparts(source) or pairing.holders(source)):
            following = [user for step in other.users if is_extra(step, other) for user in step.users]
            following = reached(following, lambda each: each.users if each.node.flags & (MOVED | INNER) else [])
            if any(each.node.base == op.node.base and each.node.site != other.node.site for each in following):
                return source
    return None


def _made_by(vertex: Vertex) -> Vertex:
    """The op that computed it, or that looked it up in a table."""
    return vertex if vertex.node.base in ("index", "index_select", "embedding") else computed_by(vertex)


def _kinds_like(op: Vertex) -> tuple[str, ...]:
    return next((each for each in _ALIKE if op.node.base in each), (op.node.base,))


def _operands(vertex: Vertex) -> list[Vertex]:
    """Its telling inputs, less its own pieces if it was opened."""
    return [x for x in vertex.inputs if x.is_telling and (vertex.node.flags & INNER or not x.node.flags & INNER)]


def _only_copies(vertex: Vertex) -> bool:
    if vertex.node.flags & INNER and vertex.node.scalars == "other=1":  # The alpha and beta of addmm.
        return True
    return bool(vertex.node.flags & MOVED) and vertex.node.base not in _MASKING
