"""For a resumed run beside the unbroken one: as by site, but each counts its steps from 0."""

from __future__ import annotations

from collections.abc import Iterator

from samebits.analysis.describe import result_words
from samebits.analysis.match import Difference, Matching, Sequence
from samebits.recording.model import FINAL, READOUT, SAVE, STEP, Result
from samebits.recording.scratch import ScratchRecording


class ByOffset(Matching[ScratchRecording]):
    """The resumed run starts with step `offset` of the unbroken one, whose steps a difference has."""

    def __init__(self, unbroken: ScratchRecording, resumed: ScratchRecording, offset: int) -> None:
        super().__init__(unbroken, resumed)
        self._offset = offset

    def sequences(self, *, is_final: bool) -> Iterator[Sequence]:
        lanes = {
            each.lane: each.rank for each in self.reference.results() if (each.kind, each.step) == (STEP, self._offset)
        }
        yield from map(self._pairs, lanes)
        yield from ([lone] for lone in self._lone_saves())
        for lane, rank in lanes.items():
            resumed, unbroken = self.other.steps(lane), self.reference.steps(lane) - self._offset
            shorter = self.other if resumed < unbroken else self.reference
            if resumed != unbroken and shorter.ending.how == "finished":
                words = f"the number of steps after the checkpoint: {unbroken} unbroken, and {resumed} resumed"
                yield [Difference(lane, rank, min(resumed, unbroken) + self._offset, STEP, words=words)]

    def _pairs(self, lane: str) -> Iterator[tuple[Result, Result]]:
        for result in self.other.results():
            # Before its first step, a resumed run has its setting up to do. What it reads out may be a running mean.
            if result.lane == lane and result.kind != READOUT and (result.step or result.kind == STEP):
                shifted = result if result.kind == FINAL else result._replace(step=result.step + self._offset)
                if counterpart := self.reference.result(shifted.key):
                    yield counterpart, result

    def _lone_saves(self) -> Iterator[Difference]:
        """A run that has forgotten its best loss saves a worse model as the best."""
        runs = (self.reference, self._offset), (self.other, 0)
        end = min(run.steps() - start + (run.ending.how == "finished") for run, start in runs)
        saves = [
            {(x.lane, x.step - start, x.label): x for x in run.results() if x.kind == SAVE and 0 < x.step - start < end}
            for run, start in runs
        ]
        for name, ours, theirs in zip(("unbroken", "resumed"), saves, reversed(saves), strict=True):
            for (lane, step, label), save in ours.items():
                if (lane, step, label) not in theirs:
                    words = f"{result_words(save)}, which only the {name} run saves at that step"
                    yield Difference(lane, save.rank, step + self._offset, SAVE, save.site, words)

    def order(self, difference: Difference) -> tuple[int, ...]:
        """The step of the resumed run, and whether it is that step's end."""
        is_end = difference.kind == STEP
        if difference.other:
            return difference.other.step, is_end
        return difference.step - self._offset - is_end, is_end

    def step_of(self, difference: Difference) -> int:
        return self.reference.step_of(difference.reference or difference.result)
