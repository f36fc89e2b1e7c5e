"""For runs with different numbers of ranks.

Each rank sees other samples then, so only what rank 0 ends each step with is compared, and what it declares and saves.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from samebits.analysis.match import Difference, Matching, Sequence
from samebits.recording.model import FINAL, SAVE, STEP, WATCH, Result
from samebits.recording.scratch import ScratchRecording


def shared_results(recording: ScratchRecording) -> Iterator[tuple[object, Result]]:
    """Under a key that leaves out lines and class names, since a program may wrap its model only for several ranks."""
    seen: Counter[object] = Counter()
    for result in recording.results():
        if result.rank == 0 and result.lane == result.process and result.kind in (STEP, WATCH, SAVE, FINAL):
            name = result.step, result.kind, {STEP: "", WATCH: result.label}.get(result.kind, len(result.names))
            yield (name, seen[name]), result
            seen[name] += 1


class ByRank(Matching[ScratchRecording]):
    """Parts are known by their digests alone, since wrapping a model renames them."""

    def __init__(self, reference: ScratchRecording, other: ScratchRecording) -> None:
        super().__init__(reference, other)
        self._ours = dict(shared_results(reference))
        self._finals = {digest for each in self._ours.values() if each.kind == FINAL for digest in each.part_digests}

    def sequences(self, *, is_final: bool) -> Iterator[Sequence]:
        yield self._sequence()

    def _sequence(self) -> Sequence:
        yield from ((self._ours[key], result) for key, result in shared_results(self.other) if key in self._ours)
        yield from self._lengths()

    def _lengths(self) -> Sequence:
        ours, theirs = self.reference.steps(), self.other.steps()
        if ours != theirs and self.other.ending.how != "limit":
            yield Difference("", 0, min(ours, theirs), words=f"the number of steps, {ours} and {theirs}")

    def agree(self, reference: Result, other: Result) -> bool:
        return not self.differing_names(reference, other)

    def differing_names(self, reference: Result, other: Result) -> list[str]:
        known = self._finals if other.kind == FINAL else set(reference.part_digests)
        return [name for name, digest in other.parts if digest not in known]
