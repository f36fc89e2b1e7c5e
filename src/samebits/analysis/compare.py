"""Finds where two recordings differ, among the results that a policy has paired."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Generic, TypeVar

from samebits.analysis.details import DIFFERS, NOT_COMPARED, SAME, Stretch
from samebits.analysis.match import DECISIVE, Difference, Matching, Sequence, Skipped
from samebits.plan import LAST_STEP
from samebits.recording.model import STEP, Recording

M = TypeVar("M", bound=Matching[Recording])


class Comparison(Generic[M]):
    """Each sequence is followed to its first decisive difference, or for a `timeline` to its end."""

    def __init__(self, matching: M, *, for_timeline: bool = False) -> None:
        self.matching, self._is_for_timeline = matching, for_timeline
        #: How many agree: steps by lane, and results.
        self.steps: Counter[str] = Counter()
        self.results = 0
        #: By severity and lane.
        self._firsts: dict[tuple[int, str], Difference] = {}
        self._differing_steps: dict[str, set[int]] = defaultdict(set)

    @property
    def first(self) -> Difference | None:
        """The earliest of the most severe."""
        return self.first_of(min(self._firsts)[0]) if self._firsts else None

    def first_of(self, severity: int) -> Difference | None:
        """The earliest of this severity."""
        return next(iter(self.by_lane(severity)), None)

    def by_lane(self, severity: int = DECISIVE) -> list[Difference]:
        """The first of each lane that has one, earliest first."""
        return sorted((each for key, each in self._firsts.items() if key[0] == severity), key=self.matching.order)

    def advance(self, *, is_final: bool = False) -> Comparison[M]:
        """Compare what the other run has come to. Once it `is_final`, neither recording grows any more."""
        for sequence in self.matching.sequences(is_final=is_final):
            self._follow(sequence)
        return self

    def finish(self) -> Comparison[M]:
        """Compare all the rest."""
        return self.advance(is_final=True)

    def _follow(self, sequence: Sequence) -> None:
        matching, is_decided = self.matching, False
        for found in sequence:
            if isinstance(found, Skipped):
                self.steps[found.lane] += found.steps
                self.results += found.results
                continue
            if not isinstance(found, Difference):
                if matching.agree(*found):
                    self.steps[found[0].lane] += found[0].kind == STEP
                    self.results += 1
                    continue
                found = Difference.between(*found)
            key = matching.severity(found), found.lane
            if not is_decided:
                self._firsts[key] = min(self._firsts.get(key, found), found, key=matching.order)
            if key[0] == DECISIVE:
                if not self._is_for_timeline:
                    return
                is_decided = True
                self._differing_steps[found.lane].add(found.step if found.words else matching.step_of(found))

    def timeline(self, limit: int = LAST_STEP) -> dict[str, list[Stretch]]:
        """For each rank, the steps that agree, that differ, and that were not compared, as none is from `limit` on."""
        recordings = self.matching.reference, self.matching.other
        for lane, step in self.matching.later_steps():
            self._differing_steps[lane].add(step)
        if (first := self.first) and self.matching.severity(first) != DECISIVE:
            self._differing_steps[first.lane].add(first.step)
        ranks, found = recordings[0].main_lanes() | recordings[1].main_lanes(), {}
        for lane, rank in sorted(ranks.items(), key=lambda item: item[::-1]):
            a, b = (recording.steps_with_results(lane) for recording in recordings)
            label = f"rank {rank} ({lane})" if f"rank {rank}" in found else f"rank {rank}"
            found[label] = _stretches(a, b, self._differing_steps[lane], limit)
        return found


def _stretches(a: set[int], b: set[int], differing: set[int], limit: int) -> list[Stretch]:
    steps, stretches = sorted(a | b), list[Stretch]()
    common = min(max(a, default=-1), max(b, default=-1), limit - 1)
    for step, end in zip(steps, [*steps[1:], steps[-1] + 1 if steps else 0], strict=False):
        if step > common:
            status = NOT_COMPARED
        elif step in differing:
            status = DIFFERS
        elif step not in a or step not in b:  # Only one of them samples it.
            status = stretches[-1].status if stretches else NOT_COMPARED
        else:
            status = SAME
        start = stretches.pop().start if stretches and stretches[-1].status == status else step
        stretches.append(Stretch(start, end, status))
    return stretches
