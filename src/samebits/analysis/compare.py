"""Decides whether two recordings have the same results.

Results are matched by lane, step, kind, line and count, so that one which only one run has shifts no other.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from samebits.recording.events import FINAL, OUTPUT, READOUT, SAVE, STEP, Result
from samebits.recording.scratch import Recording

#: Logging, evaluating and saving on a timer give one run more of these than another.
_OPTIONAL = (OUTPUT, READOUT, SAVE)


@dataclass(frozen=True)
class Difference:
    """A result as two runs have it. One of them may lack it."""

    reference: Result | None
    other: Result | None

    @property
    def result(self) -> Result:
        found = self.other or self.reference
        assert found is not None
        return found

    @property
    def is_unmatched(self) -> bool:
        return self.reference is None or self.other is None


@dataclass
class Judge:
    #: The kinds and labels of results that were shown to be timings.
    timings: set[tuple[str, str]] = field(default_factory=set)
    #: Whether a timer is the only thing in sight that could make the runs log, evaluate or save at different steps.
    has_timer: bool = False
    #: From this step on, even runs with everything pinned differ, so nothing can be learned there.
    unstable_from: int | None = None

    def compare(self, reference: Recording, other: Recording, *, skipping: bool = False) -> Difference | None:
        """The first difference. With `skipping`, `other` may leave out work whose results it found on disk."""
        found = [next(self._differences(other, reference, other.results()), None)]
        lacking = (result for result in reference.results() if not (skipping and result.kind in _OPTIONAL))
        if other.ending.how != "cut":
            missing = next(self._differences(reference, other, lacking, unmatched_only=True), None)
            found.append(missing and Difference(missing.other, None))
        return min(filter(None, found), key=lambda difference: difference.result.step, default=None)

    def stop_at_difference(self, reference: Recording, horizon: Difference | None) -> Callable[[Recording], bool]:
        """Follows a running trial, and holds once it differs from `reference` or has got past `horizon`."""
        seen = 0

        def stop(recording: Recording) -> bool:
            nonlocal seen

            def fresh() -> Iterator[Result]:
                nonlocal seen
                for result in recording.results_after(seen):
                    seen += 1
                    yield result

            return any(self._differences(recording, reference, fresh())) or is_past(recording, horizon)

        return stop

    def _differences(
        self, ours: Recording, theirs: Recording, results: Iterator[Result], *, unmatched_only: bool = False
    ) -> Iterator[Difference]:
        their_steps = functools.lru_cache(64)(theirs.steps)
        broke = theirs.ending.how in ("failed", "timeout")
        ended = {} if broke else {process.process: process.state for process in theirs.processes()}
        for result in results:
            if (result.kind, result.label) in self.timings:
                continue
            if self.unstable_from is not None and result.step >= self.unstable_from:
                continue
            if twin := theirs.result(result.key):
                if twin.digest != result.digest and not unmatched_only:
                    yield Difference(twin, result)
                continue
            parked = ended.get(result.process) == "limit" and result.lane == result.process
            if theirs.ending.how != "finished" and ended.get(result.process) != "finished" and not parked:
                continue  # It may not have got that far.
            # Whether a model is still alive at the end depends on the garbage collector.
            if result.kind == FINAL:
                continue
            if self.has_timer and result.kind in _OPTIONAL and result.step < their_steps(result.lane):
                continue
            yield Difference(None, result)


def is_past(recording: Recording, horizon: Difference | None) -> bool:
    if horizon is None or horizon.is_unmatched:
        return False
    result = horizon.result
    return recording.result(result.key) is not None or recording.steps(result.lane) > result.step


def lacks_results(reference: Recording, other: Recording) -> Result | None:
    """A result of `reference` that was not compared, because `other` has none like it."""
    return next((r for r in reference.results() if r.kind != FINAL and other.result(r.key) is None), None)


def resumed_to_same_end(first: Recording, second: Recording) -> bool:
    """Whether `second` took fewer steps, and everything from its last step on is something that `first` ended with."""
    if second.steps() >= first.steps() and first.steps():
        return False
    wanted: set[str] = set()
    last_step = functools.lru_cache(64)(lambda recording, lane: recording.steps(lane) - 1)
    for result in second.results():
        last = last_step(second, result.lane)
        if result.step > last or (result.step == last and result.kind == STEP):
            wanted.update(result.part_digests)
    for result in first.results():
        last = last_step(first, result.lane)
        if result.step >= last or (result.step == 0 and result.kind == READOUT):
            wanted.difference_update(result.part_digests)
    return bool(first.steps()) and not wanted
