"""Tells when a run of the verdict has gone on from a checkpoint, and so did not do the work that is to be compared."""

from __future__ import annotations

import functools

from samebits.analysis.compare import Comparison
from samebits.analysis.match.by_offset import ByOffset
from samebits.experiments.trials import Trial
from samebits.files.caches import is_within
from samebits.recording.facts import Resumed, Wrote
from samebits.recording.model import READOUT, SAVE, STEP, Result
from samebits.recording.scratch import ScratchRecording


def from_older_checkpoint(first: ScratchRecording) -> Resumed | None:
    """Where it loads an optimizer's state, if none of its processes had trained or saved by then."""
    loads = [each for each in first.facts(Resumed) if each.has_state or not first.steps()]
    earliest = min(loads, key=lambda each: each.time, default=None)
    work = earliest and next((result for result in first.results() if result.kind in (STEP, SAVE)), None)
    return None if earliest and work and work.time < earliest.time else earliest


def first_step(recording: ScratchRecording) -> Result | None:
    """The state after it, which tells where a run has started."""
    return next((result for result in recording.results() if result.kind == STEP), None)


def has_resumed_well(first: ScratchRecording, second: ScratchRecording) -> bool:
    """Whether `second` started at a later point of `first`, and went on as that did."""
    return _goes_on_alike(first, second) if first.ending.how == "limit" else _ends_alike(first, second)


def _goes_on_alike(first: ScratchRecording, second: ScratchRecording) -> bool:
    """`first` was stopped by --steps, so they share only the steps after its last checkpoint."""
    if (start := first_step(second)) is None:
        return False
    later = (each.step for each in first.results() if each.kind == STEP and each.lane == start.lane and each.step)
    offset = next((step for step in later if start.equals(first.result(start._replace(step=step).key))), None)
    return offset is not None and Comparison(ByOffset(first, second, offset)).finish().first is None


def _ends_alike(first: ScratchRecording, second: ScratchRecording) -> bool:
    """Whether `second` took fewer steps, and everything from its last step on is something that `first` ended with."""
    if second.steps() >= first.steps():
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
    return not wanted


def seems_to_resume(first: ScratchRecording, second: ScratchRecording) -> bool:
    """Well or not."""
    return (second.ending.how == "finished" and second.steps() < first.steps()) or has_resumed_well(first, second)


def caches_of(first: Trial, second: Trial) -> dict[str, str | None]:
    """As leftovers: the files that `first` wrote before its first step, and that `second` found and did not write."""
    found = second.found_leftovers
    ours, theirs = (trial.recording.facts(Wrote) for trial in (first, second))
    early = {each.path for each in ours if each.is_early and not each.is_log}
    early -= {each.path for each in ours if not each.is_early} | {each.path for each in theirs}
    kept = first.recording.ending.kept_files()
    return {path: str(kept[path]) for path in sorted(early & kept.keys()) if any(is_within(path, x) for x in found)}
