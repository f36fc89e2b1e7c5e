"""Walks back from results that differ to the op at which agreement is lost for good.

A rewrite has many stretches without partners, and most are harmless. Of the tensors that are lost and lead to the
result, the op that reads the deepest tensor that is still found is where the main path is lost. If that op also reads a
lost tensor, such as a mask or a table of positions, the search goes on in that branch.
"""

from __future__ import annotations

from typing import NamedTuple

from samebits.analysis.dataflow import Vertex, computed_by, reached
from samebits.commands.compare import factors, forks, nearby
from samebits.commands.compare.agreement import LOST, MULTIPLE, Agreement
from samebits.recording.model import Site, site_at
from samebits.recording.nodes import INNER, MOVED, SOURCE, WEIGHTS

_MOST_WEIGHED = 500
#: A branch that leaves the main path at most this many ops back is part of it.
_BESIDE = 3
_NEARLY = 0.1


class Blame(NamedTuple):
    """An op, and what it has led to."""

    op: Vertex
    #: The lost tensors on the way to the results, from the first that has no partner.
    lost: list[Vertex]
    #: If its output is only a multiple of the other side's.
    multiple: factors.Multiple | None = None
    #: Whether the function that the op is in is right, and the fault is in how it was called.
    is_in_call: bool = False

    @property
    def site(self) -> Site | None:
        """The line to change."""
        return site_at(*self.op.node.caller) if self.is_in_call else self.op.node.site


def blame(agreement: Agreement, results: list[Vertex]) -> Blame:
    """The results are of one side."""
    writers = [each for result in results for each in result.inputs] or results
    # Other choices may have the same sums, so the scores that they were made by count too.
    scores = [each for each in reached(writers, lambda x: [] if x.is_float else x.inputs) if each.is_float]
    for tensors in (writers, scores):
        if starts := [each for each in tensors if agreement.standing(each) == LOST]:
            found = _Search(agreement).back_from(starts)
            if found.op.node.phase == "backward" and (hidden := _cancelled(agreement, found.op)):
                return _Search(agreement).back_from(hidden)
            return found
    if multiples := [each for each in writers if agreement.standing(each) == MULTIPLE]:
        return _Search(agreement).scaled(multiples[0], [])
    return Blame(computed_by(results[0].maker), [])  # It lacks an op that the other side goes on to.


def _cancelled(agreement: Agreement, backward: Vertex) -> list[Vertex]:
    """Lost tensors of its forward pass that are subtracted from their equals, as at a policy's first step."""
    for vertex in backward.flow.vertices:
        node = vertex.node
        is_cancelled = vertex.is_void and node.base == "sub" and node.step == backward.node.step
        tracked = [each for each in vertex.inputs if is_cancelled and each.node.number in node.tracked]
        if lost := [each for each in tracked if agreement.standing(each) == LOST]:
            return lost
    return []


def blame_both(agreement: Agreement, first: list[Vertex], second: list[Vertex]) -> tuple[Blame, Blame]:
    """For the results of the two sides."""
    theirs, ours = blame(agreement, first), blame(agreement, second)
    if theirs.lost:
        ours = _beside(agreement, _like(agreement, ours, theirs.lost[0]), theirs.lost[0])
    alike = [each for each in ours.lost[:1] if each.node.site == ours.op.node.site]
    if any(forks.is_called_wrongly(agreement, op) for op in [ours.op, *alike]):
        ours = ours._replace(is_in_call=True)
    return theirs, ours


def _like(agreement: Agreement, ours: Blame, rival: Vertex) -> Blame:
    """Of several tables that this side works out by another route, the one that is nearly the other side's lost one."""
    if rival.inputs or not rival.is_telling or rival.node.flags & SOURCE:
        return ours
    near, gap = agreement.pairing.nearest(rival)
    if near is None or gap > _NEARLY or agreement.standing(near) != LOST or near in ours.lost:
        return ours
    return _Search(agreement).back_from([near])


def _beside(agreement: Agreement, ours: Blame, rival: Vertex) -> Blame:
    """The blame in the light of the other side's first lost op."""
    pairing, op = agreement.pairing, ours.op
    if not ours.multiple:
        if ours.lost and (term := factors.scaled_term(pairing, op, rival)):
            return Blame(computed_by(term[0]), ours.lost, term[1])
        if fork := forks.earlier_fork(pairing, next(iter(ours.lost), op), rival):
            return Blame(fork, ours.lost or [fork])
        if forks.has_other_argument(agreement, op, rival):
            return ours._replace(is_in_call=True)
    brings_factor = ours.multiple and op.node.base in ("mul", "div")
    has_counterpart = op.node.base == rival.node.base or agreement.overlaps.share_right(op)
    if not (brings_factor or has_counterpart) and (before := forks.left_out_after(pairing, op)):
        return ours._replace(op=before)
    return ours


class _Search:
    def __init__(self, agreement: Agreement) -> None:
        self._agreement, self._pairing, self._standing = agreement, agreement.pairing, agreement.standing

    def back_from(self, starts: list[Vertex]) -> Blame:
        """These are lost."""
        cone = reached(starts, self._lost_inputs)
        # A tensor that is partly right has a true counterpart, so the fault is not behind it.
        surely_wrong = next((x for x in cone[:_MOST_WEIGHED] if self._agreement.overlaps.share_right(x)), None)
        op = first = max(reached([surely_wrong], self._lost_inputs) if surely_wrong else cone, key=self._deepest_found)
        while inputs := self._suspects(op):
            op = max(reached(inputs, self._suspects), key=self._deepest_found)
        among = {*cone, *reached([first], self._suspects)}
        lost = reached([op], lambda vertex: among.intersection(vertex.users))
        multiples = (each for each in op.inputs if self._standing(each) == MULTIPLE)
        scaled = next((self.scaled(x, lost) for x in multiples if factors.is_to_blame(self._agreement, x, lost)), None)
        if scaled and not scaled.multiple:  # Its factor is computed, and is lost.
            return scaled
        if not scaled and op.leads_to(WEIGHTS) and (other := self._scaled_elsewhere(op, cone)):
            return self.scaled(other, lost)
        later = nearby.with_other_option(self._pairing, lost)
        is_main = self._deepest_found(op)[0] >= self._deepest_found(first)[0] - _BESIDE
        if not later and (is_main or not any(each.is_telling for each in self._suspects(first))):
            later = nearby.most_nearly_right(self._agreement, first, among)
        if later:
            return Blame(later, lost)
        if scaled:
            return scaled
        likeliest = nearby.likeliest(self._agreement, lost)
        is_earlier = likeliest.node.time < op.node.time and not likeliest.is_void
        if is_earlier and self._standing(likeliest) == LOST and self._lost_inputs(likeliest):
            before = self.back_from([likeliest])  # As with rows of a table that a wrong token has picked.
            return before._replace(lost=before.lost + lost)
        return Blame(likeliest, lost)

    def scaled(self, vertex: Vertex, lost: list[Vertex]) -> Blame:
        """It is a multiple. Its factor may itself be computed, as the norm is in clipping."""
        vertex, multiple = factors.first_scaled(self._agreement, vertex)
        op = computed_by(vertex)
        inputs = self._lost_inputs(op)
        is_only_scaled = op.node.base in ("mul", "div") and len(op.inputs) == 1
        alike = [x for x in inputs if x.elements == op.elements and (x.node.flags & MOVED or is_only_scaled)]
        if earlier := [x for x in inputs if x.elements == 1 or x in alike]:
            before = self.back_from(earlier)
            return before._replace(lost=[*before.lost, op, *lost])
        return Blame(op, lost, multiple)

    def _scaled_elsewhere(self, op: Vertex, cone: list[Vertex]) -> Vertex | None:
        """A multiple that its line reads for another weight. The factor for its own may be 1, and leave no trace."""
        given = (each for x in cone if (x.node.site, x.node.op) == (op.node.site, op.node.op) for each in x.inputs)
        multiples = (each for each in given if self._standing(each) == MULTIPLE)
        return next((each for each in multiples if factors.has_computed_factor(self._agreement, each)), None)

    def _lost_inputs(self, vertex: Vertex) -> list[Vertex]:
        return [each for each in vertex.inputs if self._standing(each) == LOST]

    def _suspects(self, vertex: Vertex) -> list[Vertex]:
        """Its lost inputs, and a table that it reads beside the main path and that has more than the other side's."""
        inputs = self._lost_inputs(vertex)
        if vertex.node.dtype == "bool":  # The integers that a mask is made from come in too many forms.
            return [each for each in inputs if each.is_float or each.node.dtype == "bool"]
        is_padded, depth = self._agreement.overlaps.is_padded, max((each.depth for each in vertex.inputs), default=0)
        if vertex.node.base not in nearby.BY_ELEMENT:
            return inputs
        return inputs or [x for x in vertex.inputs if (x.depth < depth or is_padded(vertex)) and is_padded(x)]

    def _deepest_found(self, vertex: Vertex) -> tuple[int, int]:
        depths = [each.depth for each in vertex.inputs if self._standing(each) != LOST and each.is_telling]
        has_right_inputs = all(each.node.flags & INNER for each in self._lost_inputs(vertex))
        if has_right_inputs and nearby.is_term_by_itself(self._pairing, vertex):
            depths = []
        return max(depths, default=-1), -vertex.node.time
