"""Accounts for the values that the programs read out or watch, in whatever shapes and numbers they do so."""

from __future__ import annotations

import bisect
import collections
import functools
from collections.abc import Iterable
from typing import Any

from samebits.analysis.dataflow import FEW, Vertex, time_of
from samebits.analysis.match.by_value import distance
from samebits.commands.compare.agreement import Agreement
from samebits.commands.compare.ledger import Ledger, Mismatch
from samebits.commands.compare.printed import Printed
from samebits.commands.compare.totals import Totals
from samebits.recording.model import READOUT, WATCH
from samebits.recording.nodes import DRAWN, LOADED

REPORTED = READOUT, WATCH
_MOST_SOURCES, _CLOSE = 64, 0.1
#: For each side, the results that are not yet accounted for.
Unmatched = list[dict[Vertex, None]]


class Reported:
    """Of the stretches at hand, once the ledger has their other results."""

    def __init__(self, ledger: Ledger, agreement: Agreement, printed: Printed) -> None:
        self._ledger, self._agreement, self._printed = ledger, agreement, printed
        self._pairing, self._flows = agreement.pairing, agreement.pairing.flows
        self._totals = functools.cache(lambda side: Totals(self._flows[side]))

    def weigh(self) -> None:
        """Enter them in the ledger."""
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
                del left[self._ledger.side(result)][result]
                self._add_matched(result, containers[0])

    def _match_totals(self, left: Unmatched) -> None:
        totals = [x for side in left for x in side if x.elements == 1 and x.is_telling and self._is_made_of_parts(x)]
        for side in left:
            for result in [x for x in side if x.is_part or self._ledger.is_excused(x)]:
                del side[result]
        for result in totals:
            left[self._ledger.side(result)].pop(result, None)

    def _match_printed(self, left: Unmatched) -> None:
        for result in [x for at in (0, 1) for x in left[at] if self._is_printed(x, left[1 - at])]:
            side = self._ledger.side(result)
            del left[side][result]
            self._ledger.printed += [result] if any(each.is_float for each in left[1 - side]) else []
            for source in [each for each in self._agreement.ancestry(result) if each.is_telling][-_MOST_SOURCES:]:
                for other in self._pairing.counterparts(source)[:1]:
                    self._add_matched(source, other)

    def _add_matched(self, *pair: Vertex) -> None:
        first, second = sorted(pair, key=self._ledger.side)
        self._ledger.matched.append((first, second))

    def _weigh_rest(self, first: list[Vertex], second: list[Vertex]) -> None:
        """Of the results that nothing accounts for, the first two that stand for the same thing are a mismatch."""
        foreign = {each for each in first + second if not each.is_float or self._ledger.is_foreign(each)}
        self._ledger.lone += [each for each in first + second if each in foreign and each.is_float]
        anchors = [each for each in self._ledger.matched if each[1].is_telling]
        updates = [sorted(each[:2][side].maker.node.time for each in self._ledger.updates) for side in (0, 1)]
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
                    self._ledger.mismatches.append(Mismatch([a], [b], is_order))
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
                    self._ledger.matched.append((a, b))
                else:
                    self._ledger.mismatches.append(Mismatch([a], [b], is_order=is_equal))

    def _match_whole(self, left: Unmatched) -> None:
        pairing = self._pairing
        for b in list(left[1]):
            if b.is_void:
                equals = [a for a in left[0] if a.is_void]
            else:
                equals = [a for a in pairing.partners(b) if a in left[0]]
            for a in equals:
                if a.node.shape != b.node.shape or pairing.are_in_order(a, b):
                    self._ledger.matched.append((a, b))
                    del left[0][a], left[1][b]
                    break

    def _is_made_of_parts(self, result: Vertex) -> bool:
        """Whether the other side has this number as the sum or the mean of several."""
        side = self._ledger.side(result)
        if self._pairing.counterparts(result):
            return False
        if self._is_shown(result) and self._has_agreed(result):  # As a running loss does that is never reset.
            return False
        if parts := self._totals(1 - side).parts_of(result, self._pairing.tolerance(result)):
            for readout in (user for each in parts for user in each.users if user.node.kind in REPORTED):
                readout.is_part = True
            self._add_matched(result, parts[-1])
        return bool(parts)

    def _has_agreed(self, result: Vertex) -> bool:
        """Whether its line has read out the very number that the other side has read out."""
        pairs = (pair for pair in self._ledger.matched if all(x.node.kind == READOUT and x.is_telling for x in pair))
        return any(self._ledger.key(pair[self._ledger.side(result)]) == self._ledger.key(result) for pair in pairs)

    def _is_printed(self, result: Vertex, others: Iterable[Vertex]) -> bool:
        """Whether the other side has worked these numbers out in Python. A few printed digits alone show too little."""
        others = [each for each in others if each.is_float]
        if not (result.is_float and 0 < len(values := result.values()) <= FEW):
            return False
        if any(x.elements == result.elements and distance(x.node.sums, result.node.sums) < 1e-3 for x in others):
            return False
        if others and self._printed.agrees and self._is_finished_in_python(result, others):
            return True
        is_printed = all(self._printed.has(1 - self._ledger.side(result), value) for value in values)
        return is_printed and any(map(self._sums_up_found, [result, *others[:1]]))

    def _is_finished_in_python(self, result: Vertex, others: list[Vertex]) -> bool:
        """Whether sides that print the same sum up equal tensors, and read quite different numbers out."""
        if any(x.elements == result.elements and distance(x.node.sums, result.node.sums) < _CLOSE for x in others):
            return False
        common = [x.node.sums.total for x, _ in self._ledger.matched if x.node.kind == READOUT and x.elements == 1]
        return self._printed.ends_with_more_than(common) and all(map(self._sums_up_found, [result, *others[:FEW]]))

    def _is_shown(self, result: Vertex) -> bool:
        """Whether it is printed where the other side prints another number."""
        printed, value = self._printed, result.node.sums.total
        return (
            printed.has_same_words
            and result.elements == 1
            and printed.has(self._ledger.side(result), value, where_different=True)
        )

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
        is_shown = any(map(self._is_shown, pair))
        if sum(each in foreign for each in pair) < (2 if is_cut and is_last else 0 if is_shown else 1):
            return False
        if is_last and has_reported and a.is_float:
            is_last = self._have_common_source(a, b)  # Or else each side merely logs something of its own.
        if a.is_float and a.elements == b.elements:
            return is_last or is_shown or distance(a.node.sums, b.node.sums) < _CLOSE
        if printed.agrees and (not a.is_float or any(map(self._sums_up_found, pair))):
            return False
        return a in foreign and b in foreign and (is_last or is_shown)


def _distinct(results: list[Vertex]) -> dict[Vertex, None]:
    """Without those that a step reads twice, or on several ranks."""
    found = {
        (each.node.step, each.node.sums, each.node.order, each.maker.node.position): each for each in reversed(results)
    }
    return dict.fromkeys(sorted(found.values(), key=time_of))
