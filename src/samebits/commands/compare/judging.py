"""Reads two shadowed runs side by side, a stretch at a time, until they are seen to differ or have ended."""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from samebits.analysis.dataflow import Dataflow, Vertex, reached
from samebits.analysis.details import Layer
from samebits.analysis.findings import Finding
from samebits.analysis.match.by_value import AS_FLOAT32, EXACT, ByValue, distance
from samebits.commands.compare import words
from samebits.commands.compare.accounts import Accounts
from samebits.commands.compare.agreement import Agreement
from samebits.commands.compare.blame import blame, blame_both
from samebits.commands.compare.detached import find_detached, is_written_by_hand
from samebits.commands.compare.layers import layers
from samebits.commands.compare.ledger import History, Mismatch
from samebits.commands.compare.nearby import other_suspects
from samebits.commands.compare.precision import lost_precision, shared_roundings
from samebits.commands.compare.printed import Printed
from samebits.commands.compare.slight import is_slight
from samebits.recording.model import Site
from samebits.recording.nodes import LOADED, SOURCE, START, UNFOLLOWED, WEIGHTS
from samebits.recording.scratch import ScratchRecording

#: Code that cannot be followed may be this many times as far off as the tensors that it was given.
_BLUR_TIMES = 4
#: With a wider tolerance than this, agreement shows too little.
_WIDEST_FLOOR = 1e-5
#: Two runs in float64 have drifted apart if they were this near the tolerance already, after this many steps.
_NEAR, _DRIFT_STEPS = 1 / 30, 10
_OPS_IN_WINDOW = 20_000


class Window(NamedTuple):
    """For each side, the positions of the first and the last op that a closer look needs, and the steps up to them."""

    positions: list[list[int]]
    steps: int

    def widened(self) -> Window:
        """As far back as a closer look can go."""
        return self._replace(positions=[[max(0, last - _OPS_IN_WINDOW), last] for _, last in self.positions])


@dataclass
class Judgement:
    """What two runs have shown."""

    finding: Finding | None = None
    #: Why nothing can be concluded.
    doubt: str | None = None
    #: Where the finding lies, and whether these runs did not look closely there.
    window: Window | None = None
    lacks_detail: bool = False
    #: Where the first difference lies, if it is small and these runs did not look closely enough to tell its cause.
    slight: Window | None = None
    #: For each side, the positions of the ops of the first stretch that round the same weights and data to 16 bits.
    roundings: list[list[int]] = field(default_factory=list)
    #: What `History.excused` is to get if a closer look shows no difference, and each in words.
    suspects: dict[tuple[object, ...], str] = field(default_factory=dict)
    #: How many results of each kind agree, their greatest distance in float64, and each side's greatest error.
    matched: collections.Counter[str] = field(default_factory=collections.Counter)
    distance: float | None = None
    errors: list[float] = field(default_factory=lambda: [0.0, 0.0])
    floor: float = 0.0
    #: By side, op and line: how many choices rounding flips, and the greatest margin.
    flips: dict[tuple[int, str, Site | None], tuple[int, float]] = field(default_factory=dict)
    not_observed: dict[str, None] = field(default_factory=dict)
    layers: list[Layer] = field(default_factory=list)


class Judge:
    """Of one pair of runs."""

    def __init__(
        self,
        recordings: tuple[ScratchRecording, ScratchRecording],
        printed: Printed,
        history: History,
        detail_from: tuple[int, int] | None = None,
    ) -> None:
        """`detail_from` has the first position of each side's closer look, if these runs are that."""
        self._flows = Dataflow(recordings[0]), Dataflow(recordings[1])
        self._printed, self._history = printed, history
        for flow, position in zip(self._flows, detail_from or (0, 0), strict=True):
            flow.detail_from = position
        self._judgement = Judgement()

    def judge(self, *, with_layers: bool) -> Judgement:
        """`with_layers` gathers what a page shows."""
        judgement = self._judgement
        while True:
            for flow in self._flows:
                flow.read()
            agreement, accounts, mismatch = self._settle()
            is_last = all(flow.is_exhausted for flow in self._flows)
            anchors = [pair for pair in accounts.matched if pair[1].is_telling]
            cut = max(anchors, key=lambda pair: pair[1].node.time) if anchors and not is_last else None
            if mismatch and cut and mismatch.second[0].node.time > cut[1].node.time and self._may_wait(mismatch):
                mismatch = None  # The results that account for it may be in the next stretch.
            marked, is_over = self._conclude(agreement, accounts, mismatch, cut)
            if with_layers and (marked or not judgement.layers) and self._flows[1].vertices:
                judgement.layers = layers(agreement, marked)
            if is_last or is_over:
                return judgement
            for side, flow in enumerate(self._flows):
                flow.forget(cut[side].node.time if cut else max((x.node.time for x in flow.vertices), default=0))

    def _may_wait(self, mismatch: Mismatch) -> bool:
        results = mismatch.first[0], mismatch.second[0]
        return any(not x.flow.is_exhausted and x.node.step >= x.flow.vertices[-1].node.step - 1 for x in results)

    def _settle(self) -> tuple[Agreement, Accounts, Mismatch | None]:
        """The first mismatch that no rounded constant explains."""
        strict = Agreement(ByValue(self._flows))
        accounts = Accounts(strict, self._printed, self._history)
        if not accounts.mismatches:
            return strict, accounts, None
        mismatch = accounts.mismatches[0]
        if self._has_drifted(accounts, mismatch, strict.pairing):
            return strict, accounts, mismatch
        floor = max(AS_FLOAT32, min(_WIDEST_FLOOR, self._blur(strict, mismatch)))
        loose = Agreement(strict.pairing.with_floor(floor))
        slight: bool | None = True
        if self._has_detail(mismatch):
            slight = is_slight(blame(strict, mismatch.second), strict, loose)
        elif self._judgement.floor <= EXACT:
            self._judgement.slight = _window([mismatch.first[-1], mismatch.second[-1]])
        if slight is False:
            return strict, accounts, mismatch
        loosely = Accounts(loose, self._printed, self._history)
        remaining = next(iter(loosely.mismatches), None)
        if remaining and slight is None and remaining.second[0].node.step == mismatch.second[0].node.step:
            return strict, accounts, mismatch  # That tells the op more sharply.
        return loose, loosely, remaining

    def _has_detail(self, mismatch: Mismatch) -> bool:
        return all(side[0].flow.has_detail_of(side[0].maker) for side in mismatch[:2])

    def _blur(self, agreement: Agreement, mismatch: Mismatch, *, only_unfollowed: bool = False) -> float:
        """How far off the tensors may be that lead to it, were not computed in float64, and have no partner."""
        before = reached(mismatch.first + mismatch.second, lambda vertex: vertex.inputs)
        sources = [x for x in before if x.node.flags & SOURCE and not agreement.pairing.partners(x) and x.is_telling]
        sources = [x for x in sources if _is_unfollowed(x) or not only_unfollowed]
        return _BLUR_TIMES * max((each.node.blur for each in sources), default=0.0)

    def _has_drifted(self, accounts: Accounts, mismatch: Mismatch, pairing: ByValue) -> bool:
        """Training magnifies every difference, and in the end those of float64 too."""
        earlier = [each for each in accounts.updates if each[1].node.time < mismatch.second[0].node.time]
        if not earlier or earlier[-1][1].node.step < _DRIFT_STEPS:
            return False
        a, b, _ = earlier[-1]
        gaps = [
            distance(x.node.sums, y.node.sums) / pairing.tolerance(x, y)
            for x, y in accounts.matched
            if y.node.step in (b.node.step - 1, b.node.step - 2)
            and y.is_telling
            and y.node.kind != WEIGHTS
            and x.elements == y.elements
        ]
        return max([earlier[-1][2] / pairing.tolerance(a, b), *(gap for gap in gaps if gap <= 1)]) > _NEAR

    def _conclude(
        self, agreement: Agreement, accounts: Accounts, mismatch: Mismatch | None, cut: tuple[Vertex, Vertex] | None
    ) -> tuple[Vertex | None, bool]:
        """Returns the op of the second side that is to blame, and whether there is no point in reading on."""
        judgement, pairing = self._judgement, agreement.pairing
        if mismatch and not self._has_drifted(accounts, mismatch, pairing):
            return self._explain(agreement, accounts, mismatch), True
        self._take_stock(agreement, accounts, cut, mismatch)
        judgement.roundings = judgement.roundings or shared_roundings(pairing)
        if loss := lost_precision(pairing):
            judgement.finding = words.less_accurate(pairing, loss)
            pair = [next(iter(pairing.counterparts(loss.result)), loss.counterpart), loss.result]
            judgement.window = _window(sorted(pair, key=lambda each: self._flows.index(each.flow)))
            judgement.lacks_detail = not loss.op.flow.has_detail_of(
                loss.result.maker if loss.result.flow is loss.op.flow else loss.shown
            )
            return loss.op if loss.op.flow is self._flows[1] else loss.counterpart, True
        if mismatch:
            step = mismatch.second[0].node.step
            why = "training has magnified even the rounding of float64 by then, bit by bit, beyond the tolerance"
            judgement.not_observed[f"everything from step {step:,} on: {why}"] = None
        return None, mismatch is not None

    def _explain(self, agreement: Agreement, accounts: Accounts, mismatch: Mismatch) -> Vertex:
        judgement, pairing = self._judgement, agreement.pairing
        first, second = blame_both(agreement, mismatch.first, mismatch.second)
        others = [] if second.multiple or second.is_in_call else other_suspects(agreement, second.op, second.lost)
        judgement.finding = words.different(pairing, mismatch, first, second, others)
        backward = [x for each in (first, second) for x in (each.op, *each.lost[:1]) if x.node.phase == "backward"]
        if mismatch.is_left_out:
            judgement.finding = words.left_out(mismatch)
        elif backward and not is_written_by_hand(second.op) and (detached := find_detached(pairing, backward[-1])):
            judgement.finding = words.detached(pairing, judgement.finding, mismatch, detached)
        judgement.window = _window([mismatch.first[-1], mismatch.second[-1]])
        judgement.lacks_detail = not self._has_detail(mismatch)
        judgement.suspects = {accounts.key(x): words.result_words(x) for x in mismatch.first + mismatch.second}
        blur = self._blur(agreement, mismatch, only_unfollowed=True)
        if blur > _WIDEST_FLOOR and pairing.nearest(result := mismatch.second[0])[1] <= blur * result.gain:
            judgement.finding = None
            judgement.doubt = (
                f"{words.result_words(result)} differs, but by no more than rounding may in code that cannot be run in "
                "float64; compare the two in float32"
            )
        self._list_unfollowed(pairing)
        return second.op

    def _take_stock(
        self, agreement: Agreement, accounts: Accounts, cut: tuple[Vertex, Vertex] | None, mismatch: Mismatch | None
    ) -> None:
        """Of the stretch, up to the mismatch or the cut."""
        last = (mismatch.first[0], mismatch.second[0]) if mismatch else cut
        ends = [float(each.node.time) for each in last] if last else [math.inf, math.inf]
        self._judgement.floor = max(self._judgement.floor, agreement.pairing.floor)
        self._count_matched(agreement.pairing, accounts, ends)
        self._count_flips(ends)
        self._list_lone(accounts, ends)
        self._list_unfollowed(agreement.pairing)

    def _count_matched(self, pairing: ByValue, accounts: Accounts, ends: list[float]) -> None:
        judgement = self._judgement
        for a, b in accounts.matched:
            if b.node.time <= ends[1]:
                judgement.matched[b.node.kind or a.node.kind] += 1
                if b.is_telling and a.elements == b.elements and pairing.are_equal(a, b):
                    judgement.distance = max(judgement.distance or 0.0, distance(a.node.sums, b.node.sums))
                if b.is_telling:
                    judgement.errors = [max(x, y.node.error) for x, y in zip(judgement.errors, (a, b), strict=True)]
        judgement.matched.update(each.node.kind for each in accounts.printed)
        for result in accounts.printed:
            what = f"more of {words.result_words(result)} than the digits that the other program prints"
            judgement.not_observed[what] = None

    def _count_flips(self, ends: list[float]) -> None:
        flips = self._judgement.flips
        for side, flow in enumerate(self._flows):
            for node in (each.node for each in flow.vertices):
                if node.flips and flow.judged_until < node.time <= ends[side]:
                    count, margin = flips.get(key := (side, node.op, node.site), (0, 0.0))
                    flips[key] = count + node.flips, max(margin, node.margin)

    def _list_lone(self, accounts: Accounts, ends: list[float]) -> None:
        judgement = self._judgement
        for result in accounts.lone:
            side, is_update = self._flows.index(result.flow), result.node.kind == WEIGHTS
            if result.node.time >= ends[side] or (is_update and result.flow.recording.ending.how == "limit"):
                continue
            step = result.maker.node.step
            what = f"the update of step {step}" if is_update else words.result_words(result)
            judgement.not_observed[f"{what}: only {words.SIDES[side]} has that"] = None
            if is_update and not judgement.doubt and all(flow.results(WEIGHTS, START) for flow in self._flows):
                hint = f"; --steps {step} compares the steps that both take" if step else ""
                judgement.doubt = f"{words.SIDES[side]} goes on to update weights after the other has ended{hint}"

    def _list_unfollowed(self, pairing: ByValue) -> None:
        for side, flow in enumerate(self._flows):
            for vertex in (each for each in flow.vertices if each.node.flags & UNFOLLOWED and each.is_float):
                if not (vertex.node.phase == "setup" and pairing.partners(vertex)):
                    self._judgement.not_observed[words.unfollowed(vertex, side)] = None


def _window(results: list[Vertex]) -> Window:
    """The step of each side's result, and the one before."""
    positions = []
    for result in results:
        node = result.node
        ops = (x.node.position for x in result.flow.vertices if x.rank == result.rank and x.node.step >= node.step - 1)
        positions.append([max(next(ops) if node.step > 1 else 0, node.position - _OPS_IN_WINDOW), node.position])
    return Window(positions, max(each.node.step for each in results) + 2)


def _is_unfollowed(vertex: Vertex) -> bool:
    """Whether it comes from native code, or may have been through NumPy."""
    node = vertex.node
    has_returned = node.flags & LOADED and node.blur > 1.01 * node.grain
    return bool(node.flags & UNFOLLOWED or has_returned)
