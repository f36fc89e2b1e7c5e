"""Finds the first step at which two tapes differ. One of them may still be growing.

The runs may come from different commits, so results are not matched by line. Within a step, those of one kind agree if
the first tape's sequence is contained in the second's: a commit that logs or evaluates more changes no number.
"""

from __future__ import annotations

import bisect
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from samebits.analysis.describe import result_words, site_of
from samebits.analysis.ignoring import Ignored
from samebits.analysis.match.coverage import always_kept, covers, stepping, without_ignored
from samebits.analysis.match.saves import find_loss
from samebits.plan import LAST_STEP
from samebits.recording.events import FINAL, OUTPUT, READOUT, STEP, WATCH, Site
from samebits.recording.sbr.layout import BEFORE, KEY
from samebits.recording.sbr.reader import Tape, TapedResult, Track

_MOST_LISTED = 10


@dataclass(frozen=True)
class Parting:
    lane: str
    rank: int
    step: int
    #: The result as each side has it, or else in words what only one has.
    results: tuple[TapedResult, TapedResult] | None = None
    words: str = ""
    site: Site | None = None
    #: The kind of the result, if the second run lacks it.
    lacking: str | None = None

    @property
    def order(self) -> tuple[int, int, int]:
        """Within a step, a difference in the state at its end may have come from another rank."""
        kind = self.results[0].entry.kind if self.results else None
        is_given = self.results is not None and _is_in_given_weights(*self.results)
        return self.step, 0 if is_given else {STEP: 2, FINAL: 3, None: 4}.get(kind, 1), self.rank


def differing_names(a: TapedResult, b: TapedResult) -> list[str]:
    """Weights and buffers come before what follows from them."""
    ours, theirs = Counter(a.parts()), Counter(b.parts())
    names = [name for name, _ in ((theirs - ours) or (ours - theirs)).elements()]
    return sorted(names, key=lambda name: name.endswith(")") or name == "loss")


def _is_in_given_weights(a: TapedResult, b: TapedResult) -> bool:
    if a.entry.kind == STEP and any(name.endswith("(grad)") for name in a.names):  # It ended before any update.
        return any(f"{name} (grad)" in a.names for name in differing_names(a, b)[:1])
    return a.entry.kind == BEFORE


class Comparison:
    """With `a_is_reference`, `b` must have every result of `a`. Otherwise either may have more, as on a timer."""

    def __init__(
        self,
        a: Tape,
        b: Tape,
        *,
        a_is_reference: bool = False,
        steps: int | None = None,
        ignore_readouts: bool = False,
        ignore: Sequence[str] = (),
    ) -> None:
        self.tapes, self.limit = (a, b), LAST_STEP if steps is None else steps
        self.a_is_reference, self.ignore_readouts, self.ignored = a_is_reference, ignore_readouts, Ignored(ignore)
        #: Whether each is known to hold its whole run.
        self.complete = [a.is_complete, False]
        #: By lane. The search goes on past a result that `b` lacks, which may be a line of logging, and past a value
        #: read out that differs, which may be a timing. Neither must hide where the training begins to differ.
        self.partings: dict[str, Parting] = {}
        self.lack: Parting | None = None
        self.readout: Parting | None = None
        #: Why it is no pass even if nothing differs.
        self.doubt: str | None = None
        self.steps: Counter[str] = Counter()
        self.results = 0
        self.unmatched: dict[str, None] = {}
        self.blind_spots: list[str] = []
        self._cursors: dict[str, tuple[int, int]] = {}

    @property
    def first(self) -> Parting | None:
        return min(self.partings.values(), key=lambda parting: parting.order, default=self.lack or self.readout)

    def finish(self, *, b_is_complete: bool = True) -> None:
        """Compare the rest, once neither tape grows any more."""
        a, b = self.tapes
        self.complete[1] = b_is_complete and b.is_complete
        self.advance()
        for ours, theirs, they_ended in ((a, b, self.complete[1]), (b, a, self.complete[0])):
            for name, track in ours.tracks.items() if they_ended and theirs.tracks else ():
                if name not in theirs.tracks and track.is_main and track.steps:
                    self.partings[name] = Parting(name, track.rank, 0, words=f"only {ours.label} has {name}")
                elif name not in theirs.tracks:
                    self._list(_lane_words(track), ours)
        is_whole = all(
            whole or has_reached(tape, self.limit) for tape, whole in zip(self.tapes, self.complete, strict=True)
        )
        if self.a_is_reference and is_whole and any(b.tracks.values()):
            self._find_lacking_lanes()
            self._find_lost_save()

    def _find_lacking_lanes(self) -> None:
        a, b = self.tapes
        # A thread or a pool that only one run starts changes the names of those after it.
        renamed = Counter(track.link for name, track in b.tracks.items() if name not in a.tracks)
        for track in _ended_within(a, self.limit):
            if track.name not in b.tracks and renamed[track.link]:
                renamed[track.link] -= 1
                continue
            lack = self.lack
            if track.name not in b.tracks:
                self._lacks(Parting(track.name, track.rank, 0, words=f"{_lane_words(track)}, which {b.label} lacks"))
            elif not self.complete[1]:
                self._advance(track.name, (track, b.tracks[track.name]), [True, True])
            if lack is not self.lack and not self.complete[1]:  # It may only have been stopped too soon.
                self.lack, self.doubt = lack, f"{b.label} was stopped without some of {_lane_words(track)}"

    def _find_lost_save(self) -> None:
        if self.partings or self.lack:
            return
        loss, self.blind_spots = find_loss(self.tapes, self.limit, self.ignored)
        if loss and loss.is_certain:
            lane, rank, step, result = loss.save
            self.partings[lane] = Parting(lane, rank, step, words=loss.words, site=site_of(result.entry))
        elif loss:
            self.doubt = loss.words

    def advance(self) -> None:
        """Compare the steps that both have ended."""
        a, b = self.tapes
        for name, track in b.tracks.items():
            if name in a.tracks and name not in self.partings:
                self._advance(name, (a.tracks[name], track), self.complete)

    def _advance(self, name: str, tracks: tuple[Track, Track], complete: list[bool]) -> None:
        ends = [bisect.bisect_left(range(len(track)), self.limit, key=track.step) for track in tracks]
        at = self._cursors.get(name, (0, 0))
        while name not in self.partings:
            if not self.ignored:  # What is left out must be neither counted nor missing from the report.
                at = self._skip_equal(name, tracks, at, min(ends[0] - at[0], ends[1] - at[1]))
            self._cursors[name] = at
            waiting = [track.step(i) for track, i, end in zip(tracks, at, ends, strict=True) if i < end]
            step, lengths = min(waiting, default=0), [track.steps for track in tracks]
            if not waiting or not all(n > step or whole for n, whole in zip(lengths, complete, strict=True)):
                return
            if min(lengths) <= step and lengths[0] != lengths[1]:
                shorter, longer = self.tapes if lengths[0] < lengths[1] else self.tapes[::-1]
                words = f"{shorter.label} ends after {min(lengths):,} steps, and {longer.label} goes on"
                self.partings[name] = Parting(name, tracks[0].rank, min(lengths), words=words)
                return
            frames = [_frames_of(track, i, step) for track, i in zip(tracks, at, strict=True)]
            a, b = (self._results(*place) for place in zip(self.tapes, tracks, frames, strict=True))
            self._compare_step(tracks[0], step, a, b)
            if tracks[0].is_main and not any(lengths) and name not in self.partings:
                self._compare_loops(name, tracks)
            at = frames[0].stop, frames[1].stop

    def _results(self, tape: Tape, track: Track, frames: range) -> list[TapedResult]:
        kept = (without_ignored(result, tape, self.ignored) for result in tape.results(track, frames))
        return [result for result in kept if result and not (self.ignore_readouts and result.entry.kind == READOUT)]

    def _compare_loops(self, name: str, tracks: tuple[Track, Track]) -> None:
        """Without steps, a loop that ends early shows only in how often its line has a result."""
        counts = [
            Counter(
                (result.entry.kind, result.entry.name, site_of(result.entry))
                for result in self._results(tape, track, range(len(track)))
                if result.entry.kind in (OUTPUT, WATCH)
            )
            for tape, track in zip(self.tapes, tracks, strict=True)
        ]
        for (kind, label, site), ours in counts[0].items():
            lines = [[n for key, n in side.items() if key[:2] == (kind, label)] for side in counts]
            totals = list(map(sum, lines))
            # Lines move between commits, so they are matched by order. A run with more of them does more besides.
            if len(lines[0]) == len(lines[1]) and totals[0] != totals[1] and ours not in lines[1]:
                what = result_words(kind, 0, label, site)
                words = f"{what}: {self.tapes[0].label} has {totals[0]:,} such results, and the other {totals[1]:,}"
                self.partings.setdefault(name, Parting(name, tracks[0].rank, 0, words=words))

    def _skip_equal(self, name: str, tracks: tuple[Track, Track], at: tuple[int, int], most: int) -> tuple[int, int]:
        def keys(side: int, start: int, count: int) -> bytearray:
            return tracks[side].keys[(at[side] + start) * KEY.size : (at[side] + start + count) * KEY.size]

        count, stride = 0, 1
        while stride := min(stride, most - count):
            if (ours := keys(0, count, stride)) == keys(1, count, stride):
                _, ended, results, _, _ = zip(*KEY.iter_unpack(ours), strict=True)
                self.steps[name] += sum(ended)
                self.results += sum(results)
                count, stride = count + stride, min(2 * stride, 1 << 12)
            else:
                stride //= 2
        return at[0] + count, at[1] + count

    def _compare_step(self, track: Track, step: int, a: list[TapedResult], b: list[TapedResult]) -> None:
        groups: dict[tuple[str, str], tuple[list[TapedResult], list[TapedResult]]] = {}
        for side, results in enumerate((a, b)):
            for result in results:
                kind = result.entry.kind
                groups.setdefault((kind, result.entry.name if kind == WATCH else ""), ([], []))[side].append(result)
        found, lacking = [], []
        for (kind, _), (ours, theirs) in groups.items():
            if self.tapes[0].taping.samples(step) and not self.tapes[1].taping.samples(step):
                ours = always_kept(ours, len(theirs), is_last_step=step == track.steps)
            pair, extras = self._match(ours, theirs)
            if pair:
                found.append(Parting(track.name, track.rank, step, pair))
            # A model that the garbage collector frees has no final state, and when it does so is a matter of chance.
            elif self.a_is_reference and len(ours) > len(theirs) and kind != FINAL:
                lacking.append((extras[0], len(theirs), len(ours)))
            elif kind == STEP and ours and theirs:
                self.steps[track.name] += 1
            elif all(tape.taping.samples(step) for tape in self.tapes):
                for result in extras:
                    self._list(_words(result, step), self.tapes[len(theirs) > len(ours)])
        for parting in sorted(found, key=lambda each: (each.order, a.index(each.results[0]) if each.results else 0)):
            if parting.results and parting.results[0].entry.kind == READOUT:
                self.readout = min(parting, self.readout or parting, key=lambda each: each.order)
            else:
                self.partings.setdefault(track.name, parting)
        for result, has, wanted in lacking:
            words = f"{_words(result, step)}, which {self.tapes[1].label} lacks"
            if has:
                words += f" (it has {has:,} of that step's {wanted:,} such results)"
            self._lacks(Parting(track.name, track.rank, step, None, words, site_of(result.entry), result.entry.kind))

    def _lacks(self, parting: Parting) -> None:
        both = filter(None, [self.lack, parting])
        self.lack = min(both, key=lambda each: (each.lacking == READOUT, each.order))

    def _match(
        self, a: list[TapedResult], b: list[TapedResult]
    ) -> tuple[tuple[TapedResult, TapedResult] | None, list[TapedResult]]:
        """The first pair that keeps the shorter sequence from fitting into the longer, or else what is left over."""
        b_is_longer = len(b) > len(a)
        longer, shorter = (b, a) if b_is_longer else (a, b)

        def in_order(of_longer: TapedResult, of_shorter: TapedResult) -> tuple[TapedResult, TapedResult]:
            return (of_shorter, of_longer) if b_is_longer else (of_longer, of_shorter)

        matched, spare, extras = 0, len(longer) - len(shorter), list[TapedResult]()
        for result in longer:
            if matched < len(shorter) and self._agree(*in_order(result, shorter[matched])):
                matched += 1
            elif len(extras) == spare:
                return in_order(longer[matched], shorter[matched]), []
            else:
                extras.append(result)
        self.results += matched
        return None, extras

    def _agree(self, a: TapedResult, b: TapedResult) -> bool:
        if not (covers(a, b) or (not self.a_is_reference and covers(b, a))):
            return False
        if len(a.names) != len(b.names):
            fewer, more = sorted((a, b), key=lambda result: len(result.names))
            what = result_words(more.entry.kind, 0, more.entry.name, site_of(more.entry))
            if more.entry.kind in (STEP, BEFORE):
                what = "the state"
            names = differing_names(fewer, more)
            self._list(f"some tensors of {what}, such as {names[0] or 'one without a name'}", self.tapes[more is b])
        return True

    def _list(self, what: str, tape: Tape) -> None:
        if len(self.unmatched) < _MOST_LISTED:
            self.unmatched[f"{what}, which only {tape.label} has"] = None


def has_reached(tape: Tape, steps: int) -> bool:
    """Whether every rank has ended that many steps."""
    return min((track.steps for track in stepping(tape)), default=0) >= steps


def _ended_within(tape: Tape, steps: int) -> list[Track]:
    """The other lanes with results, of which the last was written before any rank ended that many steps."""
    end = math.inf
    for track in stepping(tape):
        if track.steps >= steps:
            end = min(end, track.offsets[bisect.bisect_left(range(len(track)), steps - 1, key=track.step)])
    others = (track for track in tape.tracks.values() if not (track.is_main and track.steps))
    return [track for track in others if track.has_results and track.offsets[-1] < end]


def _words(result: TapedResult, step: int) -> str:
    return result_words(result.entry.kind, step, result.entry.name, site_of(result.entry))


def _lane_words(track: Track) -> str:
    return f"the results of {track.name if track.is_main else 'a task or a helper process'}"


def _frames_of(track: Track, start: int, step: int) -> range:
    end = start
    while end < len(track) and track.step(end) <= step:
        end += 1
    return range(start, end)
