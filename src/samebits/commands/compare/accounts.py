"""The verdict on the mathematics: whether each side's results are accounted for by the other side.

Two programs read their results out in different shapes and numbers, and one may log more than the other. So a result
that only one side has is listed, and a *mismatch* takes one on each side that stand for the same thing.
"""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy

from samebits.analysis.dataflow import FEW, Dataflow, Vertex, time_of
from samebits.analysis.match.by_value import added, distance
from samebits.commands.compare.agreement import Agreement
from samebits.commands.compare.offsets import Starts, constant_starts, moved_alike
from samebits.commands.compare.printed import Printed
from samebits.commands.compare.totals import Totals
from samebits.recording.model import OUTPUT, READOUT, SAVE, WATCH
from samebits.recording.nodes import COLLECTIVE, DRAWN, GRADIENT, LOADED, SCORE, START, WEIGHTS

#: What the program itself takes for results, and the results that matter only if nothing makes up for them.
REPORTED, INCIDENTAL = (READOUT, WATCH), (OUTPUT, SCORE, GRADIENT, SAVE)
_MOST_SOURCES = 64
#: For each side, the results that are not yet accounted for.
Unmatched = list[dict[Vertex, None]]


class Mismatch(NamedTuple):
    """Results of the two sides that should have been equal."""

    first: list[Vertex]
    second: list[Vertex]
    #: Whether they have the same elements, and differ in their order.
    is_order: bool = False
    #: Whether they are updates, and the second side's are right but leave these weights out.
    is_left_out: bool = False


class History:
    """What earlier stretches and runs have shown."""

    def __init__(self) -> None:
        #: By side, the starting weights that the other side does not have.
        self.own_weights: tuple[set[str], set[str]] = set(), set()
        self.constant_starts: tuple[Starts, Starts] = {}, {}
        #: Side, kind and site of results that were accounted for in a way that a run without detail does not show.
        self.excused: set[tuple[Any, ...]] = set()


class Accounts:
    """Of the stretches at hand."""

    def __init__(self, agreement: Agreement, printed: Printed, history: History) -> None:
        self._agreement, self._printed, self._history = agreement, printed, history
        self._pairing, self._flows = agreement.pairing, agreement.pairing.flows
        #: Results that are equal, and the same for whole sets of weights, with their distance.
        self.matched: list[tuple[Vertex, Vertex]] = []
        self.updates: list[tuple[Vertex, Vertex, float]] = []
        #: Results that the other side has only as printed text, made of values that this side lacks.
        self.printed: list[Vertex] = []
        #: Results whose values the other side has nowhere.
        self.lone: list[Vertex] = []
        self.mismatches: list[Mismatch] = []
        self._totals = functools.cache(lambda side: Totals(self._flows[side]))
        self._weigh_weights()
        self._weigh_incidental()
        self._weigh_reported()
        self.mismatches.sort(key=lambda each: min(result.maker.node.time for result in each.second))
        steps = {each.second[0].node.kind: each.second[0].maker.node.step for each in reversed(self.mismatches)}
        if steps.get(WEIGHTS, math.inf) <= steps.get(GRADIENT, -1) + 1:  # The gradient may yet have been added up.
            self.mismatches = [each for each in self.mismatches if each.second[0].node.kind != GRADIENT]

    def key(self, result: Vertex) -> tuple[Any, ...]:
        """What it is excused by."""
        return self._side(result), result.node.kind, result.node.site

    def _side(self, vertex: Vertex) -> int:
        return self._flows.index(vertex.flow)

    def _is_foreign(self, result: Vertex) -> bool:
        return (
            not result.is_part
            and self.key(result) not in self._history.excused
            and not self._agreement.is_found(result)
        )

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
                each.node.label for group in starts for each in group if each.is_telling and self._is_foreign(each)
            )
        sets = self._sets(WEIGHTS)
        shifted = self._shifted(sets)

        def is_foreign(weight: Vertex, side: int) -> bool:
            return weight.node.label not in own[side] and weight not in shifted and self._is_foreign(weight)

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
            foreign = [[each for each in side if each.is_float and self._is_foreign(each)] for side in results]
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

    def _weigh_reported(self) -> None:
        left = [_distinct([x for x in flow.results(*REPORTED) if not self._is_data(x)]) for flow in self._flows]
        self._match_by_name(left)
        self._match_whole(left)
        self._match_pieces(left)
        self._match_totals(left)
        self._match_printed(left)
        self._weigh_rest(list(left[0]), list(left[1]))

    def _is_data(self, result: Vertex) -> bool:
        """Whether it is integers that were drawn or loaded on both sides, and that one hands to Python to work with."""
        is_source = (
            result.node.kind == READOUT and result.maker.node.flags & (DRAWN | LOADED) and not result.maker.inputs
        )
        return bool(is_source) and not result.is_float and self._agreement.is_found(result.maker)

    def _match_pieces(self, left: Unmatched) -> None:
        pieces = [(x, self._pairing.containers_among(x, left[1 - side])) for side in (0, 1) for x in left[side]]
        for result, containers in pieces:
            if containers and not (result.elements > 1 and any(x.node.shape == result.node.shape for x in containers)):
                del left[self._side(result)][result]
                self._add_matched(result, containers[0])

    def _match_totals(self, left: Unmatched) -> None:
        totals = [x for side in left for x in side if x.elements == 1 and x.is_telling and self._is_made_of_parts(x)]
        for side in left:
            for result in [x for x in side if x.is_part or self.key(x) in self._history.excused]:
                del side[result]
        for result in totals:
            left[self._side(result)].pop(result, None)

    def _match_printed(self, left: Unmatched) -> None:
        for result in [x for at in (0, 1) for x in left[at] if self._is_printed(x, left[1 - at])]:
            side = self._side(result)
            del left[side][result]
            self.printed += [result] if any(each.is_float for each in left[1 - side]) else []
            for source in [each for each in self._agreement.ancestry(result) if each.is_telling][-_MOST_SOURCES:]:
                for other in self._pairing.counterparts(source)[:1]:
                    self._add_matched(source, other)

    def _add_matched(self, *pair: Vertex) -> None:
        first, second = sorted(pair, key=self._side)
        self.matched.append((first, second))

    def _weigh_rest(self, first: list[Vertex], second: list[Vertex]) -> None:
        """Of the results that nothing accounts for, the first two that stand for the same thing are a mismatch."""
        foreign = {each for each in first + second if not each.is_float or self._is_foreign(each)}
        self.lone += [each for each in first + second if each in foreign and each.is_float]
        anchors = [each for each in self.matched if each[1].is_telling]
        updates = [sorted(each[:2][side].maker.node.time for each in self.updates) for side in (0, 1)]
        by_update: dict[int, dict[tuple[Any, ...], Vertex]] = collections.defaultdict(dict)
        for a in first:  # One of each line will do.
            alike = a.node.site, a.elements, a.is_float, a in foreign
            by_update[bisect.bisect(updates[0], a.maker.node.time)].setdefault(alike, a)
        ends = [max((pair[side].maker.node.time for pair in anchors), default=0) for side in (0, 1)]
        has_reported = any(each.node.kind in REPORTED for _, each in anchors)
        for b in second:
            at = bisect.bisect(updates[1], b.maker.node.time)
            for a in (each for near in (at, at - 1, at + 1) for each in by_update[near].values()):
                is_last = ends[0] <= a.node.time or ends[1] <= b.node.time
                if a.is_float == b.is_float and self._stand_for_the_same(a, b, foreign, is_last, has_reported):
                    is_order = a.node.shape == b.node.shape and self._pairing.are_equal(a, b)
                    self.mismatches.append(Mismatch([a], [b], is_order))
                    return

    def _match_by_name(self, left: Unmatched) -> None:
        """Values that both sides watch under one name, equally often, are equal in every way or are a mismatch."""
        named: list[dict[str, list[Vertex]]] = [collections.defaultdict(list), collections.defaultdict(list)]
        for side, flow in enumerate(self._flows):
            for result in flow.results(WATCH):
                named[side][result.node.label].append(result)
        for label, firsts in named[0].items():
            for a, b in zip(firsts, named[1][label], strict=True) if len(firsts) == len(named[1][label]) else ():
                left[0].pop(a, None), left[1].pop(b, None)
                is_equal = self._pairing.are_equal(a, b)
                if is_equal and (a.node.shape != b.node.shape or self._pairing.are_in_order(a, b)):
                    self.matched.append((a, b))
                else:
                    self.mismatches.append(Mismatch([a], [b], is_order=is_equal))

    def _match_whole(self, left: Unmatched) -> None:
        pairing = self._pairing
        for b in list(left[1]):
            if b.is_void:
                equals = [a for a in left[0] if a.is_void]
            else:
                equals = [a for a in pairing.partners(b) if a in left[0]]
            for a in equals:
                if a.node.shape != b.node.shape or pairing.are_in_order(a, b):
                    self.matched.append((a, b))
                    del left[0][a], left[1][b]
                    break

    def _is_made_of_parts(self, result: Vertex) -> bool:
        """Whether the other side has this number as the sum or the mean of several."""
        side = self._side(result)
        if self._pairing.counterparts(result):
            return False
        if parts := self._totals(1 - side).parts_of(result, self._pairing.tolerance(result)):
            for readout in (user for each in parts for user in each.users if user.node.kind in REPORTED):
                readout.is_part = True
            self._add_matched(result, parts[-1])
        return bool(parts)

    def _is_printed(self, result: Vertex, others: Iterable[Vertex]) -> bool:
        """Whether the other side has worked these numbers out in Python. A few printed digits alone show too little."""
        others = [each for each in others if each.is_float]
        if not (result.is_float and 0 < len(values := result.values()) <= FEW):
            return False
        if any(x.elements == result.elements and distance(x.node.sums, result.node.sums) < 1e-3 for x in others):
            return False
        if self._printed.agrees and self._goes_on_from(result, others):
            return True
        is_printed = all(self._printed.has(1 - self._side(result), value) for value in values)
        return is_printed and any(map(self._sums_up_found, [result, *others[:1]]))

    def _goes_on_from(self, result: Vertex, others: list[Vertex]) -> bool:
        """Whether it is computed from nothing but what the other side reads out, and may go on with in Python."""
        sources = [x for x in self._agreement.ancestry(result) if x.is_telling and self._agreement.is_found(x)]
        read = {each for each in others if each.node.kind == READOUT and each.elements == result.elements}
        return bool(sources) and all(read.intersection(self._pairing.partners(each)) for each in sources)

    def _sums_up_found(self, result: Vertex) -> bool:
        """Whether the other side has every large tensor that leads to it."""
        before = self._agreement.ancestry(result)
        return all(self._agreement.is_found(each) for each in before if each.is_telling and each.elements > FEW)

    def _have_common_source(self, a: Vertex, b: Vertex) -> bool:
        theirs = set(self._agreement.ancestry(b))
        ours = (each for each in self._agreement.ancestry(a) if each.is_telling)
        return any(theirs.intersection(self._pairing.counterparts(each)) for each in ours)

    def _stand_for_the_same(
        self, a: Vertex, b: Vertex, foreign: set[Vertex], is_last: bool, has_reported: bool
    ) -> bool:
        """Whether two results that nothing has accounted for are the two sides' answers to one question.

        `is_last` says that nothing agrees after them, and `has_reported` that some other value that is read out does.
        """
        printed, pair = self._printed, (a, b)
        if a.node.shape == b.node.shape and a.is_float and self._pairing.are_equal(a, b):
            return True
        is_cut = any(flow.recording.ending.how == "limit" or not flow.is_exhausted for flow in self._flows)
        is_shown = printed.has_same_words and any(
            x.elements == 1 and printed.has(side, x.node.sums.total, where_different=True)
            for side, x in enumerate(pair)
        )
        if sum(each in foreign for each in pair) < (2 if is_cut and is_last else 0 if is_shown else 1):
            return False
        if is_last and has_reported and a.is_float:
            is_last = self._have_common_source(a, b)  # Or else each side merely logs something of its own.
        if a.is_float and a.elements == b.elements:
            return is_last or is_shown or distance(a.node.sums, b.node.sums) < 0.1
        if printed.agrees and (not a.is_float or any(map(self._sums_up_found, pair))):
            return False
        return a in foreign and b in foreign and (is_last or is_shown)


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


def _distinct(results: list[Vertex]) -> dict[Vertex, None]:
    """Without those that a step reads twice, or on several ranks."""
    found = {
        (each.node.step, each.node.sums, each.node.order, each.maker.node.position): each for each in reversed(results)
    }
    return dict.fromkeys(sorted(found.values(), key=time_of))
