"""For two .sbr files, of which the second may still be growing.

The runs may come from different commits, so results are not matched by line. Within a step, those of one kind agree if
the reference's sequence is contained in the other's: a commit that logs or evaluates more changes no number.
"""

from __future__ import annotations

import bisect
import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from samebits.analysis.describe import result_words, weights_first
from samebits.analysis.ignoring import Ignored
from samebits.analysis.match import DECISIVE, Difference, Matching, OpMatching, Sequence, Skipped
from samebits.analysis.match.by_text import OpsByText
from samebits.analysis.match.containment import always_kept, covers, without_ignored
from samebits.analysis.match.saves import find_loss
from samebits.plan import LAST_STEP
from samebits.recording.model import BEFORE, FINAL, OUTPUT, READOUT, STEP, WATCH, Result
from samebits.recording.sbr.layout import KEY
from samebits.recording.sbr.reader import SbrLane, SbrRecording

#: A result that the other run lacks may be a line of logging, and a readout that differs may be a timing. Neither must
#: hide where the training begins to differ.
LACKING, READOUT_ONLY = DECISIVE + 1, DECISIVE + 2
_MOST_LISTED = 10

Lanes = tuple[SbrLane, SbrLane]


class Scope(NamedTuple):
    """The options of `diff` and `verify` that narrow what is compared."""

    steps: int | None = None
    ignore: tuple[str, ...] = ()
    ignore_readouts: bool = False


class ByOrder(Matching[SbrRecording]):
    """The other run must have every result of the reference, within the scope."""

    is_one_program = False

    def __init__(self, reference: SbrRecording, other: SbrRecording, scope: Scope) -> None:
        super().__init__(reference, other)
        self.recordings, self.limit = (reference, other), scope.steps or LAST_STEP
        self.ignored, self.has_readouts = Ignored(scope.ignore), not scope.ignore_readouts
        #: Whether each is known to hold its whole run.
        self.complete = [reference.is_complete, False]
        #: Why it is no pass even if nothing differs.
        self.doubt: str | None = None
        self.unmatched: dict[str, None] = {}
        self.blind_spots: list[str] = []
        #: By lane: the frames that are next, and the step of a decisive difference.
        self._cursors: dict[str, tuple[int, int]] = {}
        self._diverged: dict[str, int] = {}
        self._has_lack = False

    def sequences(self, *, is_final: bool) -> Iterator[Sequence]:
        a, b = self.recordings
        yield from (self._steps((a.lanes[name], b.lanes[name]), self.complete) for name in b.lanes if name in a.lanes)
        if not is_final:
            return
        yield from ([lone] for lone in self._lone_lanes())
        is_whole = all(whole or each.has_reached(self.limit) for each, whole in zip((a, b), self.complete, strict=True))
        if is_whole and any(b.lanes.values()):
            yield from self._side_lanes()
            yield self._lost_save()

    def agree(self, reference: Result, other: Result) -> bool:
        if not covers(reference, other):
            return False
        if len(reference.names) != len(other.names):
            what = "the state" if other.kind in (STEP, BEFORE) else result_words(other)
            name = weights_first(self.differing_names(reference, other))[0] or "one without a name"
            self._list(f"some tensors of {what}, such as {name}", self.other)
        return True

    def severity(self, difference: Difference) -> int:
        if difference.is_lacking:
            return LACKING
        return READOUT_ONLY if difference.kind == READOUT else DECISIVE

    def order(self, difference: Difference) -> tuple[int, ...]:
        """Within a step, a difference in the state at its end may have come from another rank."""
        a, b, kind, place = difference.reference, difference.other, difference.kind, 4
        if a and b:
            place = 0 if self._is_in_given_weights(a, b) else {STEP: 2, FINAL: 3}.get(a.kind, 1)
        return difference.is_lacking and kind == READOUT, difference.step, place, difference.rank

    def _is_in_given_weights(self, a: Result, b: Result) -> bool:
        if a.kind == STEP and any(name.endswith("(grad)") for name in a.names):  # It ended before any update.
            return any(f"{name} (grad)" in a.names for name in weights_first(self.differing_names(a, b))[:1])
        return a.kind == BEFORE

    def later_steps(self) -> Iterator[tuple[str, int]]:
        for name, start in self._diverged.items():
            a, b = (_digests_by_step(each.lanes.get(name)) for each in self.recordings)
            yield from ((name, step) for step, digest in a.items() if step > start and b.get(step, digest) != digest)

    def match_ops(self, *, of_other: bool) -> OpMatching:
        return OpsByText(self.other, self.reference) if of_other else OpsByText(self.reference, self.other)

    def _diverges(self, lane: SbrLane, step: int, words: str) -> Difference:
        self._diverged[lane.name] = step
        return Difference(lane.name, lane.rank, step, words=words)

    def _lone_lanes(self) -> Iterator[Difference]:
        for ours, theirs, they_ended in zip(self.recordings, self.recordings[::-1], self.complete[::-1], strict=True):
            for name, lane in ours.lanes.items():
                if name in theirs.lanes or not (they_ended and theirs.lanes):
                    continue
                if lane.is_main and lane.steps:
                    yield self._diverges(lane, 0, f"only {ours.label} has {name}")
                else:
                    self._list(_lane_words(lane), ours)

    def _side_lanes(self) -> Iterator[Sequence]:
        """Those of the reference that take no steps, and ended within the limit."""
        a, b = self.recordings
        # A thread or a pool that only one run starts changes the names of those after it.
        renamed = Counter(lane.link for name, lane in b.lanes.items() if name not in a.lanes)
        for lane in _ended_within(a, self.limit):
            if lane.name in b.lanes:
                if not self.complete[1]:
                    yield self._unless_cut_short(lane, self._steps((lane, b.lanes[lane.name]), [True, True]))
            elif renamed[lane.link]:
                renamed[lane.link] -= 1
            else:
                words = f"{_lane_words(lane)}, which {b.label} lacks"
                yield self._unless_cut_short(lane, [Difference(lane.name, lane.rank, 0, words=words, is_lacking=True)])

    def _unless_cut_short(self, lane: SbrLane, sequence: Sequence) -> Sequence:
        """What the other run lacks is only a doubt if it was stopped."""
        had_lack = self._has_lack
        for found in sequence:
            if isinstance(found, Difference) and found.is_lacking:
                self._has_lack = had_lack or self.complete[1]
                if not self.complete[1]:
                    self.doubt = f"{self.other.label} was stopped without some of {_lane_words(lane)}"
                    continue
            yield found

    def _lost_save(self) -> Sequence:
        if self._diverged or self._has_lack:
            return
        loss, self.blind_spots = find_loss(self.recordings, self.limit, self.ignored)
        if loss and loss.is_certain:
            yield Difference(loss.save.lane, loss.save.rank, loss.save.step, site=loss.save.site, words=loss.words)
        elif loss:
            self.doubt = loss.words

    def _steps(self, lanes: Lanes, complete: list[bool]) -> Sequence:
        """Those that both have ended since the last time."""
        name, lengths = lanes[0].name, [lane.steps for lane in lanes]
        ends = [bisect.bisect_left(range(len(lane)), self.limit, key=lane.step) for lane in lanes]
        at = self._cursors.get(name, (0, 0))
        while name not in self._diverged:
            if not self.ignored:  # What is left out must be neither counted nor missing from the report.
                count, skipped = _equal_frames(lanes, at, min(ends[0] - at[0], ends[1] - at[1]))
                at = at[0] + count, at[1] + count
                yield skipped
            self._cursors[name] = at
            waiting = [lane.step(i) for lane, i, end in zip(lanes, at, ends, strict=True) if i < end]
            step = min(waiting, default=0)
            if not waiting or not all(n > step or whole for n, whole in zip(lengths, complete, strict=True)):
                return
            if min(lengths) <= step and lengths[0] != lengths[1]:
                shorter, longer = self.recordings if lengths[0] < lengths[1] else self.recordings[::-1]
                words = f"{shorter.label} ends after {min(lengths):,} steps, and {longer.label} goes on"
                yield self._diverges(lanes[0], min(lengths), words)
                return
            frames = [_frames_of(lane, i, step) for lane, i in zip(lanes, at, strict=True)]
            yield from self._step(lanes[0], step, *map(self._results, self.recordings, lanes, frames))
            if lanes[0].is_main and not any(lengths) and name not in self._diverged:
                yield from self._shorter_loops(lanes)
            at = frames[0].stop, frames[1].stop

    def _results(self, recording: SbrRecording, lane: SbrLane, frames: range) -> list[Result]:
        kept = (without_ignored(result, recording, self.ignored) for result in recording.results(lane, frames))
        return [result for result in kept if result and (self.has_readouts or result.kind != READOUT)]

    def _shorter_loops(self, lanes: Lanes) -> Iterator[Difference]:
        """Without steps, a loop that ends early shows only in how often its line has a result."""
        sides = [self._results(each, lane, range(len(lane))) for each, lane in zip(self.recordings, lanes, strict=True)]
        counts = [Counter((x.kind, x.label, x.site) for x in side if x.kind in (OUTPUT, WATCH)) for side in sides]
        for line, ours in counts[0].items():
            lines = [[n for key, n in side.items() if key[:2] == line[:2]] for side in counts]
            totals = list(map(sum, lines))
            # Lines move between commits, so they are matched by order. A run with more of them does more besides.
            if len(lines[0]) == len(lines[1]) and totals[0] != totals[1] and ours not in lines[1]:
                what = result_words(next(x for x in sides[0] if (x.kind, x.label, x.site) == line))
                words = f"{what}: {self.reference.label} has {totals[0]:,} such results, and the other {totals[1]:,}"
                yield self._diverges(lanes[0], 0, words)

    def _step(self, lane: SbrLane, step: int, a: list[Result], b: list[Result]) -> Sequence:
        groups: dict[tuple[str, str], tuple[list[Result], list[Result]]] = {}
        for side, results in enumerate((a, b)):
            for result in results:
                key = result.kind, result.label if result.kind == WATCH else ""
                groups.setdefault(key, ([], []))[side].append(result)
        sampled, misfits = [each.options.samples(step) for each in self.recordings], []
        for (kind, _), (ours, theirs) in groups.items():
            if sampled == [True, False]:
                ours = always_kept(ours, len(theirs), is_last_step=step == lane.steps)
            pairs, extras = self._fit(ours, theirs)
            if extras is None:
                misfits.append(Difference.between(*pairs[-1]))
                continue
            yield from pairs
            # A model that the garbage collector frees has no final state, and when it does so is a matter of chance.
            if len(ours) > len(theirs) and kind != FINAL:
                words, self._has_lack = f"{result_words(extras[0])}, which {self.other.label} lacks", True
                if theirs:
                    words += f" (it has {len(theirs):,} of that step's {len(ours):,} such results)"
                yield Difference(lane.name, lane.rank, step, kind, extras[0].site, words, is_lacking=True)
            elif all(sampled) and not (kind == STEP and ours and theirs):
                for result in extras:
                    self._list(result_words(result), self.recordings[len(theirs) > len(ours)])
        if any(self.severity(misfit) == DECISIVE for misfit in misfits):
            self._diverged[lane.name] = step
        yield from sorted(misfits, key=lambda each: (self.order(each), a.index(each.reference or each.result)))

    def _fit(self, a: list[Result], b: list[Result]) -> tuple[list[tuple[Result, Result]], list[Result] | None]:
        """The pairs, and the rest of the longer list. If the shorter does not fit: the pair in the way, and None."""
        b_is_longer = len(b) > len(a)
        longer, shorter = (b, a) if b_is_longer else (a, b)

        def pair(of_longer: Result, of_shorter: Result) -> tuple[Result, Result]:
            return (of_shorter, of_longer) if b_is_longer else (of_longer, of_shorter)

        pairs, extras = list[tuple[Result, Result]](), list[Result]()
        for result in longer:
            if len(pairs) < len(shorter) and covers(*(tried := pair(result, shorter[len(pairs)]))):
                pairs.append(tried)
            elif len(extras) == len(longer) - len(shorter):
                return [pair(longer[len(pairs)], shorter[len(pairs)])], None
            else:
                extras.append(result)
        return pairs, extras

    def _list(self, what: str, recording: SbrRecording) -> None:
        if len(self.unmatched) < _MOST_LISTED:
            self.unmatched[f"{what}, which only {recording.label} has"] = None


def _equal_frames(lanes: Lanes, at: tuple[int, int], most: int) -> tuple[int, Skipped]:
    """How many frames from there on have equal keys, and what they hold."""

    def keys(side: int, start: int, count: int) -> bytearray:
        return lanes[side].keys[(at[side] + start) * KEY.size : (at[side] + start + count) * KEY.size]

    count, stride, steps, results = 0, 1, 0, 0
    while stride := min(stride, most - count):
        if (ours := keys(0, count, stride)) == keys(1, count, stride):
            _, ended, counts, _, _ = zip(*KEY.iter_unpack(ours), strict=True)
            steps, results = steps + sum(ended), results + sum(counts)
            count, stride = count + stride, min(2 * stride, 1 << 12)
        else:
            stride //= 2
    return count, Skipped(lanes[0].name, steps, results)


def _digests_by_step(lane: SbrLane | None) -> dict[int, bytes]:
    found: dict[int, bytes] = {}
    for step, _, _, digest, _ in KEY.iter_unpack(lane.keys if lane else b""):
        found[step] = hashlib.sha256(found[step] + digest).digest() if step in found else digest
    return found


def _ended_within(recording: SbrRecording, steps: int) -> list[SbrLane]:
    """The other lanes with results, of which the last was written before any rank ended that many steps."""
    ends: dict[int, float] = defaultdict(lambda: math.inf)  # Each host's file has an order of its own.
    for lane in recording.stepping_lanes():
        if lane.steps >= steps:
            last = lane.offsets[bisect.bisect_left(range(len(lane)), steps - 1, key=lane.step)]
            ends[lane.file] = min(ends[lane.file], last)
    others = (lane for lane in recording.lanes.values() if not (lane.is_main and lane.steps))
    return [lane for lane in others if lane.has_results and lane.offsets[-1] < ends[lane.file]]


def _lane_words(lane: SbrLane) -> str:
    return f"the results of {lane.name if lane.is_main else 'a task or a helper process'}"


def _frames_of(lane: SbrLane, start: int, step: int) -> range:
    end = start
    while end < len(lane) and lane.step(end) <= step:
        end += 1
    return range(start, end)
