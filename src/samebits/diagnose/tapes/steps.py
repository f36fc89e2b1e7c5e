"""Finds the first step at which two tapes differ. One of them may still be growing.

The runs may come from different commits, so results are not matched by line. Within a step, those of one kind agree if
the shorter sequence is contained in the longer: a commit that logs or evaluates more changes no number.
"""

from __future__ import annotations

import bisect
from collections import Counter
from dataclasses import dataclass

from samebits.diagnose.describe import result_words, site_of
from samebits.plan import LAST_STEP
from samebits.recording.events import FINAL, OUTPUT, READOUT, STEP, WATCH
from samebits.recording.tape.layout import BEFORE, KEY
from samebits.recording.tape.reader import Tape, TapedResult, Track

_MOST_LISTED = 10


@dataclass(frozen=True)
class Parting:
    lane: str
    rank: int
    step: int
    #: The result as each side has it, or else in words what only one has.
    results: tuple[TapedResult, TapedResult] | None = None
    words: str = ""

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
    def __init__(self, a: Tape, b: Tape, *, steps: int | None = None, ignore_readouts: bool = False) -> None:
        self.tapes, self.limit = (a, b), LAST_STEP if steps is None else steps
        self.ignore_readouts = ignore_readouts
        #: Whether each is known to hold its whole run.
        self.complete = [a.is_complete, False]
        #: By lane. A value that is read out may be a timing, so the search goes on past one that differs.
        self.partings: dict[str, Parting] = {}
        self.readout: Parting | None = None
        self.steps: Counter[str] = Counter()
        self.results = 0
        self.unmatched: dict[str, None] = {}
        self._cursors: dict[str, tuple[int, int]] = {}

    @property
    def first(self) -> Parting | None:
        return min(self.partings.values(), key=lambda parting: parting.order, default=self.readout)

    def finish(self, *, b_is_complete: bool = True) -> None:
        a, b = self.tapes
        self.complete[1] = b_is_complete and b.is_complete
        self.advance()
        for ours, theirs, they_ended in ((a, b, self.complete[1]), (b, a, self.complete[0])):
            for name, track in ours.tracks.items() if they_ended and theirs.tracks else ():
                if name not in theirs.tracks and track.is_main and track.steps:
                    self.partings[name] = Parting(name, track.rank, 0, words=f"only {ours.label} has {name}")
                elif name not in theirs.tracks:
                    self._list(f"the results of {name if track.is_main else 'a task or a helper process'}", ours)

    def advance(self) -> None:
        a, b = self.tapes
        for name, track in b.tracks.items():
            if name in a.tracks and name not in self.partings:
                self._advance(name, (a.tracks[name], track))

    def _advance(self, name: str, tracks: tuple[Track, Track]) -> None:
        ends = [bisect.bisect_left(range(len(track)), self.limit, key=track.step) for track in tracks]
        at = self._cursors.get(name, (0, 0))
        while name not in self.partings:
            at = self._cursors[name] = self._skip_equal(name, tracks, at, min(ends[0] - at[0], ends[1] - at[1]))
            waiting = [track.step(i) for track, i, end in zip(tracks, at, ends, strict=True) if i < end]
            step, lengths = min(waiting, default=0), [track.steps for track in tracks]
            if not waiting or not all(n > step or whole for n, whole in zip(lengths, self.complete, strict=True)):
                return
            if min(lengths) <= step and lengths[0] != lengths[1]:
                shorter, longer = self.tapes if lengths[0] < lengths[1] else self.tapes[::-1]
                words = f"{shorter.label} ends after {min(lengths):,} steps, and {longer.label} goes on"
                self.partings[name] = Parting(name, tracks[0].rank, min(lengths), words=words)
                return
            frames = [_frames_of(track, i, step) for track, i in zip(tracks, at, strict=True)]
            a, b = (tape.results(*place) for tape, *place in zip(self.tapes, tracks, frames, strict=True))  # type: ignore[arg-type]
            self._compare_step(name, tracks[0].rank, step, a, b)
            if tracks[0].is_main and not any(lengths) and name not in self.partings:
                self._compare_loops(name, tracks)
            at = frames[0].stop, frames[1].stop

    def _compare_loops(self, name: str, tracks: tuple[Track, Track]) -> None:
        """Without steps, a loop that ends early shows only in how often its line has a result."""
        counts = [
            Counter(
                (result.entry.kind, result.entry.name, site_of(result.entry))
                for result in tape.results(track, range(len(track)))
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

    def _compare_step(self, lane: str, rank: int, step: int, a: list[TapedResult], b: list[TapedResult]) -> None:
        groups: dict[tuple[str, str], tuple[list[TapedResult], list[TapedResult]]] = {}
        for side, results in enumerate((a, b)):
            for result in results:
                kind = result.entry.kind
                groups.setdefault((kind, result.entry.name * (kind == WATCH)), ([], []))[side].append(result)
        found = []
        for (kind, _), (ours, theirs) in groups.items():
            if kind == READOUT and self.ignore_readouts:
                continue
            if pair := self._first_unequal(ours, theirs, step):
                found.append(Parting(lane, rank, step, pair))
            elif kind == STEP and ours and theirs:
                self.steps[lane] += 1
        for parting in sorted(found, key=lambda each: (each.order, a.index(each.results[0]) if each.results else 0)):
            if parting.results and parting.results[0].entry.kind == READOUT:
                self.readout = min(parting, self.readout or parting, key=lambda each: each.order)
            else:
                self.partings.setdefault(lane, parting)

    def _first_unequal(
        self, a: list[TapedResult], b: list[TapedResult], step: int
    ) -> tuple[TapedResult, TapedResult] | None:
        longer_side = int(len(b) > len(a))
        longer, shorter = (b, a) if longer_side else (a, b)
        matched, spare, extras = 0, len(longer) - len(shorter), list[TapedResult]()
        for result in longer:
            if matched < len(shorter) and self._agree(result, shorter[matched]):
                matched += 1
            elif len(extras) == spare:
                pair = shorter[matched], longer[matched] if spare else result
                return pair if longer_side else pair[::-1]
            else:
                extras.append(result)
        self.results += matched
        for result in extras if all(tape.taping.samples(step) for tape in self.tapes) else ():
            entry = result.entry
            self._list(result_words(entry.kind, step, entry.name, site_of(entry)), self.tapes[longer_side])
        return None

    def _agree(self, a: TapedResult, b: TapedResult) -> bool:
        if a.entry.names == b.entry.names:
            sha256s = {result.entry.value for result in (a, b) if result.entry.kind == FINAL} - {None}
            return a.digests == b.digests and len(sha256s) < 2
        # Tensors were renamed, added or removed. Those with one name must agree, and so must the rest of the fewer.
        fewer, more = sorted((a.parts(), b.parts()), key=len)
        shared = set(a.names) & set(b.names)
        fewer_rest, more_rest = (Counter((name * (name in shared), x) for name, x in side) for side in (fewer, more))
        if not fewer or fewer_rest - more_rest:
            return False
        if len(more) > len(fewer):
            self._list("some tensors of a result", None)
        return True

    def _list(self, what: str, tape: Tape | None) -> None:
        if len(self.unmatched) < _MOST_LISTED:
            self.unmatched[f"{what}, which only {tape.label if tape else 'one run'} has"] = None


def _frames_of(track: Track, start: int, step: int) -> range:
    end = start
    while end < len(track) and track.step(end) <= step:
        end += 1
    return range(start, end)
