"""The verdict on the mathematics: whether each side's results are accounted for by the other side.

Two programs read their results out in different shapes and numbers, and one may log more than the other. So a result
that only one side has is listed, and a *mismatch* takes one on each side that stand for the same thing.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy

from samebits.analysis.dataflow import Dataflow, Vertex
from samebits.analysis.match.by_value import added, distance
from samebits.commands.compare.agreement import Agreement
from samebits.commands.compare.ledger import History, Ledger, Mismatch
from samebits.commands.compare.offsets import constant_starts, moved_alike
from samebits.commands.compare.printed import Printed
from samebits.commands.compare.reported import Reported
from samebits.recording.model import OUTPUT, SAVE
from samebits.recording.nodes import COLLECTIVE, GRADIENT, SCORE, START, WEIGHTS

#: The results that matter only if nothing makes up for them.
INCIDENTAL = OUTPUT, SCORE, GRADIENT, SAVE


class Accounts(Ledger):
    """A ledger with all results of the stretches at hand."""

    def __init__(self, agreement: Agreement, printed: Printed, history: History) -> None:
        super().__init__(agreement, history)
        self._weigh_weights()
        self._weigh_incidental()
        Reported(self, agreement, printed).weigh()
        self.mismatches.sort(key=lambda each: min(result.maker.node.time for result in each.second))
        steps = {each.second[0].node.kind: each.second[0].maker.node.step for each in reversed(self.mismatches)}
        if steps.get(WEIGHTS, math.inf) <= steps.get(GRADIENT, -1) + 1:  # The gradient may yet have been added up.
            self.mismatches = [each for each in self.mismatches if each.second[0].node.kind != GRADIENT]

    def _sets(self, kind: str) -> list[list[list[Vertex]]]:
        """For each side, the sets of weights or gradients that no set of the other side has the sums of."""
        sets = [_sets_of(flow, kind) for flow in self._flows]
        sums = [[added([each.node.sums for each in group]) for group in side] for side in sets]
        left = [dict(enumerate(side)) for side in sets]
        for (i, a), (j, b) in itertools.product(enumerate(sets[0]), enumerate(sets[1])):
            gap = distance(sums[0][i], sums[1][j])
            if gap < 1e-3 and gap <= numpy.median([self._pairing.tolerance(each) for each in a + b]):
                if i in left[0] and j in left[1]:
                    self.matched += [(a[-1], b[-1])] if kind != START else []
                    self.updates += [(a[-1], b[-1], gap)] if kind == WEIGHTS else []
                left[0].pop(i, None), left[1].pop(j, None)
        return [list(side.values()) for side in left]

    def _weigh_weights(self) -> None:
        own = self._history.own_weights
        for side, starts in enumerate(self._sets(START)):
            own[side].update(
                each.node.label for group in starts for each in group if each.is_telling and self.is_foreign(each)
            )
        sets = self._sets(WEIGHTS)
        shifted = self._shifted(sets)

        def is_foreign(weight: Vertex, side: int) -> bool:
            return weight.node.label not in own[side] and weight not in shifted and self.is_foreign(weight)

        foreign = [[[x for x in group if is_foreign(x, side)] for group in sets[side]] for side in (0, 1)]
        firsts = [next((at for at, group in enumerate(side) if group), None) for side in foreign]
        if firsts[0] is not None and firsts[1] is not None:
            ours, step = foreign[0][firsts[0]], foreign[0][firsts[0]][0].maker.node.step
            if firsts[0] < firsts[1] and (theirs := sets[1][firsts[0]])[0].maker.node.step == step:
                self.mismatches.append(Mismatch(ours, theirs, is_left_out=True))
            self.mismatches.append(Mismatch(foreign[0][firsts[0]], foreign[1][firsts[1]]))
            return
        for side, at in enumerate(firsts):
            if at is not None and at < len(sets[1 - side]):  # The other side has left these weights as they were.
                pair = [foreign[side][at], sets[1 - side][at]]
                self.mismatches.append(Mismatch(pair[side], pair[1 - side], is_left_out=not side))
            elif at is not None:
                self.lone += foreign[side][at][:1]

    def _shifted(self, sets: list[list[list[Vertex]]]) -> set[Vertex]:
        starts = self._history.constant_starts
        for flow, known in zip(self._flows, starts, strict=True):
            known.update(constant_starts(flow))
        pairs = ((a, b) for at, a in enumerate(sets[0]) for b in sets[1][max(0, at - 1) : at + 2])
        return {weight for pair in pairs for weight in moved_alike(self._pairing, pair, starts)}

    def _weigh_incidental(self) -> None:
        pairing = self._pairing
        for kind in INCIDENTAL:
            if kind == GRADIENT:
                results = [[x for group in side for x in group if not _is_partial(x)] for side in self._sets(kind)]
            else:
                results = [flow.results(kind) for flow in self._flows]
            for result in results[1]:
                twins = [each for each in pairing.partners(result) if each.node.kind == kind]
                if result.is_telling and twins:
                    self.matched.append((twins[0], result))
                    self._weigh_order(twins, result)
            if kind == OUTPUT:
                results = self._without_partial_losses(results)
            if kind == SCORE:
                results = self._without_equal_rankings(results)
            foreign = [[each for each in side if each.is_float and self.is_foreign(each)] for side in results]
            if kind == SAVE and (found := _saved_alike(*foreign)):
                self.mismatches.append(found)
            elif all(foreign) or (kind == SAVE and all(results)):
                first, second = ([x for x in side if not self._agreement.is_made_up_for(x.maker)] for side in foreign)
                if found := next(self._alike(first, second), None):
                    self.mismatches.append(found)
                elif kind in (OUTPUT, SAVE):
                    self.lone += first[:1] + second[:1]
            elif kind == GRADIENT and not any(flow.results(WEIGHTS) for flow in self._flows):
                counts = [sum(each.elements for each in side) for side in results]
                self.lone += foreign[counts[1] > counts[0]][:1] if counts[0] != counts[1] else []

    def _without_partial_losses(self, outputs: list[list[Vertex]]) -> list[list[Vertex]]:
        """A model may return its loss. If one side calls it more often, that is of a micro-batch or of one rank."""
        numbers = [[each for each in side if each.elements == 1 and each.is_float] for side in outputs]
        if not all(numbers):
            return outputs
        steps = [collections.Counter(each.node.step for each in side).most_common(1)[0][1] for side in numbers]
        if len(numbers[0]) == len(numbers[1]) and steps[0] == steps[1]:
            return outputs
        return [[each for each in side if each.elements > 1] for side in outputs]

    def _without_equal_rankings(self, scores: list[list[Vertex]]) -> list[list[Vertex]]:
        """Scores whose rows are a shift and a factor away from the other side's make the same choices."""
        profiles = [numpy.array([each.node.profile for each in side], float) for side in scores]

        def is_shared(score: Vertex, others: Any) -> bool:
            return bool(numpy.isclose(others, score.node.profile or math.nan, self._pairing.tolerance(score), 0).any())

        return [[each for each in scores[side] if not is_shared(each, profiles[1 - side])] for side in (0, 1)]

    def _weigh_order(self, twins: list[Vertex], result: Vertex) -> None:
        """An output that nothing reads must be in the same order too."""
        is_last = result.node.kind == OUTPUT and all(each.maker.users == [each] for each in [result, *twins])
        alike = [each for each in twins if each.node.shape == result.node.shape]
        if is_last and alike and not any(self._pairing.are_in_order(each, result) for each in alike):
            self.mismatches.append(Mismatch(alike[:1], [result], is_order=True))

    @staticmethod
    def _alike(first: list[Vertex], second: list[Vertex]) -> Iterator[Mismatch]:
        for b in second:
            for a in first:
                if a.elements == b.elements and (b.node.kind != SCORE or _may_be_same_scores(a, b)):
                    together = [
                        [x for x in side if _set_key(x) == _set_key(one)] for side, one in ((first, a), (second, b))
                    ]
                    yield Mismatch(together[0], together[1]) if b.node.kind == GRADIENT else Mismatch([a], [b])


def _may_be_same_scores(a: Vertex, b: Vertex) -> bool:
    """Those that are far apart may well rank alike, as a distance and its square do."""
    return distance(a.node.sums, b.node.sums) < 0.5


def _saved_alike(first: list[Vertex], second: list[Vertex]) -> Mismatch | None:
    """What both sides save under one name must agree, even if nothing reads it, as running statistics are not."""
    named = {(each.node.label, each.elements): each for each in reversed(first)}
    pairs = ((named.get((each.node.label, each.elements)), each) for each in second)
    return next((Mismatch([a], [b]) for a, b in pairs if a), None)


def _is_partial(gradient: Vertex) -> bool:
    """Whether a later pass or another rank adds to it."""
    users = gradient.maker.users
    return any(x.node.flags & COLLECTIVE or (x.node.base == "add" and x.node.phase == "backward") for x in users)


def _set_key(result: Vertex) -> tuple[str, int]:
    return result.samples, result.node.position


def _sets_of(flow: Dataflow, kind: str) -> list[list[Vertex]]:
    """The results of this kind that were taken at one time."""
    sets: dict[tuple[str, int], list[Vertex]] = {}
    for result in flow.results(kind):
        sets.setdefault(_set_key(result), []).append(result)
    return list(sets.values())
