"""Where two programs take different routes, the first op without a partner may be only another form of the other's.

Values alone cannot tell then. These rules move the blame to a likelier op nearby, and list the others that it may be.
Each takes the *lost* tensors that come of that first op, in order, with the op itself at their head.
"""

from __future__ import annotations

from samebits.analysis.dataflow import Vertex, computed_by, reached, whole_op
from samebits.analysis.match.by_value import ByValue
from samebits.commands.compare.agreement import FOUND, LOST, PRODUCTS, Agreement
from samebits.commands.compare.detached import is_written_by_hand
from samebits.commands.compare.detours import SHALLOW, after_detour, has_counterpart, is_folding
from samebits.commands.compare.masks import wrong_mask
from samebits.recording.nodes import INNER, MOVED, SLICE, SOURCE

_LOOKED_AT, _IN_ANOTHER_ORDER, _ROW_BY_ROW = 24, 4, 6
_REARRANGING = {"clone", "index", "index_select", "gather", "roll", "flip", "repeat", "cat", "stack", "constant_pad_nd"}
_WITH_CONSTANT = ("mul", "div", "add", "sub")
BY_ELEMENT = {
    *("add", "sub", "rsub", "mul", "div", "neg", "addcmul", "addcdiv", "lerp", "exp", "log", "pow", "sqrt"),
    *("cos", "sin", "clamp", "minimum", "maximum", "index_put", "polar"),
}


def with_other_option(pairing: ByValue, lost: list[Vertex]) -> Vertex | None:
    """One of the first lost ops that the other side has too, but never with these switches, such as align_corners.

    Ops that commute may stand in another order, and then agreement is lost a little before the fault.
    """
    other = pairing.flows[lost[0].flow is pairing.flows[0]]
    for vertex in [each for each in lost if not each.node.flags & (MOVED | INNER)][:_IN_ANOTHER_ORDER]:
        theirs = {each.node.switches for each in other.vertices if each.node.op == vertex.node.op}
        if theirs and vertex.node.switches not in theirs:
            return vertex
    return None


def most_nearly_right(agreement: Agreement, op: Vertex, lost: set[Vertex]) -> Vertex | None:
    """If ops that work element by element go on to get more values right, the last that treats elements unequally."""

    def following(vertex: Vertex) -> list[Vertex]:
        # An op that broadcasts would have more right values only for having more values.
        users = [each for each in vertex.users if each in lost]
        alike = [x for x in users if x.node.base in BY_ELEMENT and x.elements == vertex.elements]
        return [x for x in users if x.node.flags & MOVED or x.node.base == "index_put" or x in alike]

    stretch = reached([op], following)[:_LOOKED_AT]
    partly = max(stretch, key=agreement.overlaps.share_right)
    if op.node.flags & MOVED or agreement.overlaps.share_right(partly) <= 1.5 * agreement.overlaps.share_right(op):
        return None
    before = reached([partly], lambda vertex: [each for each in vertex.inputs if each in stretch])
    picking = [x for x in before if any(each.node.flags & SLICE or not each.is_float for each in x.inputs)]
    if picking:
        return picking[-1]
    # A constant is right only for some elements, if the other side has one for each kind of them.
    first = next(each for each in before if agreement.overlaps.share_right(each))
    return first if first is not op and len(first.inputs) == 1 and first.node.base in _WITH_CONSTANT else None


def is_term_by_itself(pairing: ByValue, op: Vertex) -> bool:
    """Whether it sums up a term of a loss, which the other side first adds to other terms or has more of."""
    if op.node.base.startswith("nll_loss"):
        return any(x.node.flags & INNER and is_term_by_itself(pairing, x) for x in op.inputs)
    if op.elements > 1 or op.node.base not in ("sum", "mean"):
        return False
    if op.node.base == "sum" and not any(map(pairing.partners, op.inputs)):
        return True
    users = [user for each in op.inputs for other in pairing.partners(each) for user in other.users]
    users = [each for each in users if each.node.phase != "backward"]
    return bool(users) and all(each.node.base in ("add", "sub") for each in users)


def likeliest(agreement: Agreement, lost: list[Vertex]) -> Vertex:
    """By the kinds of the ops, where no value speaks for one."""
    op = lost[0]
    if op.node.base == "to_copy" and op.is_float and op.inputs and not any(each.is_float for each in op.inputs):
        return lost[:2][-1]  # The cast of a mask picks nothing.
    if earlier := _outer_broadcast(agreement, op) or wrong_mask(agreement, op) or _given_by_hand(agreement, op):
        return earlier
    if op.node.base == "unbind" and not any(map(agreement.is_found, op.inputs)):  # It has no choice to get wrong.
        return computed_by(op)
    if op.node.flags & MOVED:
        return _other_labels(agreement, op) or _first_copy(agreement, op)
    if op.node.base in ("mul", "div") and len(op.inputs) == 1 and op.inputs[0].node.dtype.startswith("int"):
        # With a wrong scale for these integers, it would be a multiple of the other side's.
        return op.inputs[0] if agreement.overlaps.share_right(op) else op
    picked = _other_roll(agreement, op) or _other_choice(agreement, op) or _other_labels(agreement, op)
    return picked or _rearranging(agreement, op) or after_detour(agreement, lost) or op


def _outer_broadcast(agreement: Agreement, op: Vertex) -> Vertex | None:
    """A column that meets a row gives a square, whose diagonal has all that the other side computes there."""
    pairing = agreement.pairing

    def sources(vertex: Vertex) -> list[Vertex]:
        return [x for x in vertex.inputs if x.is_telling and not (pairing.as_large(x) or agreement.is_harmless(x))]

    def is_outer(vertex: Vertex) -> bool:
        sides = [each for each in vertex.inputs if each.elements > 1]
        is_square = len(sides) > 1 and all(each.elements**2 == vertex.elements for each in sides)
        return is_square and vertex.node.base in BY_ELEMENT and not pairing.as_large(vertex)

    return next((x for x in reached([op], sources) if is_outer(x) and agreement.overlaps.share_right(x)), None)


def _given_by_hand(agreement: Agreement, op: Vertex) -> Vertex | None:
    """Autograd makes no mistakes. A `backward` of the program's may give it right values, but not all of them."""
    # The line of a custom `Function`'s call has no op but the sum of its gradient and others.
    is_sum = op.node.base == "add" and not all(map(is_written_by_hand, op.inputs))
    if op.node.phase != "backward" or (is_written_by_hand(op) and not is_sum):
        return None
    given = (x for x in op.inputs if x.is_telling and not agreement.pairing.partners(x))
    return next(filter(is_written_by_hand, given), None)


def _other_roll(agreement: Agreement, op: Vertex) -> Vertex | None:
    """If the line of `op` has been right before, a roll on the way to it whose shifts have not."""

    def sources(vertex: Vertex) -> list[Vertex]:
        # An op that works row by row has the right values, wherever the rows stand.
        is_near = vertex is op or (vertex.depth >= op.depth - _ROW_BY_ROW and agreement.standing(vertex) == FOUND)
        return vertex.inputs if is_near else []

    rolls = [each for each in reached([op], sources) if each.node.base == "roll" and not was_right(agreement, each)]
    return rolls[-1] if rolls and was_right(agreement, op) else None


def _other_choice(agreement: Agreement, op: Vertex) -> Vertex | None:
    """The op may read values that the other side has, but not the ones that it has here. Where were they picked?"""

    def picked_otherwise(vertex: Vertex) -> list[Vertex]:
        is_plain = vertex is op or vertex.node.flags & MOVED or vertex.node.base in BY_ELEMENT
        return list(filter(agreement.overlaps.has_other_choice, vertex.inputs)) if is_plain else []

    def is_by_lost_index(vertex: Vertex) -> bool:
        indices = [each for each in vertex.inputs if not each.is_float and not each.node.flags & SOURCE]
        return _is_own_copy(agreement, vertex) and any(agreement.standing(each) == LOST for each in indices)

    if op.node.phase != "optimizer" and (first := reached([op], picked_otherwise)[0]) is not op:
        return first
    return next(filter(is_by_lost_index, op.inputs), None)


def _other_labels(agreement: Agreement, op: Vertex) -> Vertex | None:
    """A loss of the right scores may have other labels. The op that shifts them, or else the first that copies them."""
    op = whole_op(op)
    if not op.node.base.startswith("nll_loss"):
        return None
    partners, flows = agreement.pairing.partners, agreement.pairing.flows
    integers = [each for each in flows[op.flow is flows[0]].vertices if not each.is_float]

    def is_own(vertex: Vertex) -> bool:
        is_copy = vertex.node.flags & MOVED and vertex.node.dtype.startswith("int")
        return bool(is_copy) and not (partners(vertex) or agreement.overlaps.has_partner_together(vertex, integers))

    copies = reached(filter(is_own, op.inputs), lambda each: filter(is_own, each.inputs))
    slices = [each for each in copies if each.node.base == "slice"]
    return slices[-1] if slices else next(iter(copies), None)


def _is_own_copy(agreement: Agreement, vertex: Vertex) -> bool:
    return bool(vertex.node.flags & MOVED) and vertex.is_telling and not agreement.pairing.partners(vertex)


def _first_copy(agreement: Agreement, op: Vertex) -> Vertex:
    """Of a chain of copies, the first picks the elements."""
    while True:
        copies = [each for each in op.inputs if _is_own_copy(agreement, each) and not agreement.is_harmless(each)]
        if len(copies) != 1:
            return op
        op = copies[0]


def _rearranging(agreement: Agreement, op: Vertex) -> Vertex | None:
    """If the line of `op` has been right before, the copy on the way to it that may have misplaced the elements."""
    if not (right := right_before(agreement, op)):
        return _permuted_for_product(agreement, op)
    cleared = {copy for each in right for copy in _copies_before(each)}
    copies = [x for x in _copies_before(op) if x.node.base in _REARRANGING and x.is_telling and x not in cleared]
    if new := [each for each in copies if not was_right(agreement, each)]:
        return new[-1]
    return next((each for each in copies if not _is_embedding(each)), None)


def _permuted_for_product(agreement: Agreement, op: Vertex) -> Vertex | None:
    """A product of the right values that gets no element right has them in the wrong places."""
    if op.node.base not in PRODUCTS or op.node.phase == "backward" or agreement.overlaps.share_right(op):
        return None
    if is_folding(agreement, op):
        return None
    before = reached(op.inputs, lambda each: each.inputs if each.node.flags & MOVED else [])
    copies = [x for x in before if x.node.base == "clone" and x.node.site != op.node.site and x.is_telling]
    return copies[-1] if copies and agreement.pairing.partners(copies[-1]) else None


def _is_embedding(vertex: Vertex) -> bool:
    tables = [each for each in vertex.inputs if each.is_float]
    return len(tables) < len(vertex.inputs) and all(each.depth <= 1 for each in tables) and not _by_position(vertex)


def _by_position(vertex: Vertex) -> bool:
    """Whether it looks rows up by indices that the program counts out, as opposed to those in its data."""
    indices = [each for each in vertex.inputs if each.node.dtype.startswith("int")]
    return bool(indices) and not any(each.has_data for each in indices)


def _copies_before(op: Vertex) -> list[Vertex]:
    before = reached(op.inputs, lambda each: each.inputs if each.node.flags & MOVED else [])
    copies = [each for each in before if each.node.flags & MOVED]
    return [x for x in copies if x.depth > SHALLOW or x.node.base == "constant_pad_nd" or _by_position(x)]


def was_right(agreement: Agreement, vertex: Vertex) -> bool:
    """Whether an earlier such call on this line has led to something that the other side has."""
    return bool(right_before(agreement, vertex))


def right_before(agreement: Agreement, vertex: Vertex) -> list[Vertex]:
    """Those calls."""

    def call(each: Vertex) -> tuple[object, ...]:
        is_alike = each.node.flags & MOVED and each.node.base != "roll"  # The bounds of a slice change in a loop.
        return each.node.line, each.node.file, each.node.op, is_alike or each.node.scalars

    earlier = (each for each in vertex.flow.vertices if each.node.time < vertex.node.time)
    alike = (x for x in earlier if call(x) == call(vertex) and x.is_telling)
    return [x for x in alike if agreement.is_harmless(x) or (agreement.is_found(x) and not x.node.flags & MOVED)]


def other_suspects(agreement: Agreement, op: Vertex, lost: list[Vertex]) -> list[Vertex]:
    """The copies that lead to the op that is blamed, and the lost ops as far as the first that has a counterpart."""
    suspects = [each for each in _copies_before(op) if each.node.base != "to_copy"]
    for vertex in [each for each in lost if each.is_telling][:_LOOKED_AT]:
        suspects.append(vertex)
        if has_counterpart(agreement, vertex):
            break
    return suspects
