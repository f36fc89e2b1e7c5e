"""For two runs of one program: results and ops are matched by lane, step, kind, line and count.

One that only one run has thus shifts no other.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from samebits.analysis.match import Difference, Matching, OpMatching, Sequence
from samebits.recording.facts import Process
from samebits.recording.model import FINAL, OUTPUT, READOUT, SAVE, Op, Result
from samebits.recording.scratch import ScratchRecording

#: Logging, evaluating and saving on a timer give one run more of these than another.
OPTIONAL = (OUTPUT, READOUT, SAVE)


@dataclass
class Tolerance:
    """What a check has learned to pass over."""

    #: The kinds and labels of results that were shown to be timings.
    timings: set[tuple[str, str]] = field(default_factory=set)
    #: Whether a timer is the only thing in sight that could make the runs log, evaluate or save at different steps.
    has_timer: bool = False
    #: From this step on, even runs with everything pinned differ, so nothing can be learned there.
    unstable_from: int | None = None

    def passes_over(self, result: Result) -> bool:
        """Whether it is not compared at all."""
        is_unstable = self.unstable_from is not None and result.step >= self.unstable_from
        return is_unstable or (result.kind, result.label) in self.timings


class BySite(Matching[ScratchRecording]):
    """With `skipping`, the other run may leave out work whose results it found on disk."""

    def __init__(
        self, reference: ScratchRecording, other: ScratchRecording, tolerance: Tolerance, *, skipping: bool = False
    ) -> None:
        super().__init__(reference, other)
        self._tolerance, self._skipping, self._seen = tolerance, skipping, 0

    def sequences(self, *, is_final: bool) -> Iterator[Sequence]:
        results = self.other.results() if is_final else self._new_results()
        pairs = self._pairs(results, self.reference)
        yield ((theirs, ours) if theirs else Difference.between(None, ours) for ours, theirs in pairs)
        if is_final and self.other.ending.how != "cut":
            needed = (result for result in self.reference.results() if not (self._skipping and result.kind in OPTIONAL))
            yield (Difference.between(ours, None) for ours, theirs in self._pairs(needed, self.other) if not theirs)

    def _new_results(self) -> Iterator[Result]:
        for result in self.other.results_after(self._seen):
            self._seen += 1
            yield result

    def _pairs(self, results: Iterator[Result], theirs: ScratchRecording) -> Iterator[tuple[Result, Result | None]]:
        """Each with its counterpart, or with None if it should have one."""
        their_steps = functools.lru_cache(64)(theirs.steps)
        broke = theirs.ending.how in ("failed", "timeout")
        ended = {} if broke else {process.name: process.state for process in theirs.facts(Process)}
        for result in itertools.filterfalse(self._tolerance.passes_over, results):
            if counterpart := theirs.result(result.key):
                yield result, counterpart
                continue
            parked = ended.get(result.process) == "limit" and result.lane == result.process
            if theirs.ending.how != "finished" and ended.get(result.process) != "finished" and not parked:
                continue  # It may not have got that far.
            is_on_timer = (
                self._tolerance.has_timer and result.kind in OPTIONAL and result.step < their_steps(result.lane)
            )
            # Whether a model is still alive at the end depends on the garbage collector.
            if not is_on_timer and result.kind != FINAL:
                yield result, None

    def remark(self, difference: Difference) -> str:
        if difference.is_unmatched:
            return ", which only one run has"
        result = difference.result
        later = (self.reference.result(result._replace(nth=result.nth + turns).key) for turns in range(1, 100))
        if any(map(result.equals, itertools.takewhile(bool, later))):
            return ", which the other run has at a later turn of that line"
        return ""

    def match_ops(self, *, of_other: bool) -> OpMatching:
        return _OpsBySite(self.reference if of_other else self.other)


class _OpsBySite(OpMatching):
    def __init__(self, theirs: ScratchRecording) -> None:
        self._theirs = theirs

    def counterpart(self, op: Op) -> Op | None:
        return self._theirs.op(op.key)

    def turns_up_elsewhere(self, digest: str) -> bool:
        return self._theirs.mentions(digest)
