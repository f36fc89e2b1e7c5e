"""`samebits diff` on two recordings. Nothing can be run again here, so nothing is proved."""

from __future__ import annotations

import contextlib
import os
import shlex

from samebits.analysis import changes
from samebits.analysis.compare import Comparison
from samebits.analysis.describe import describe
from samebits.analysis.findings import DIVERGES, REPRODUCIBLE, RESULTS, Outcome
from samebits.analysis.locate import locate
from samebits.analysis.match import Difference
from samebits.analysis.match.by_order import LACKING, READOUT_ONLY, ByOrder, Scope
from samebits.analysis.match.by_text import have_ops
from samebits.analysis.suspects import suspects
from samebits.analysis.written import compare_written
from samebits.commands.details import side_of
from samebits.files.sums import sha256_of
from samebits.listing import listed
from samebits.plan import LAST_STEP
from samebits.recording.facts import ITSELF_FAILED
from samebits.recording.model import READOUT, STEP
from samebits.recording.sbr.reader import SbrRecording

_MOST_RANKS_SEARCHED, _MOST_LISTED = 8, 5


def diff(a: SbrRecording, b: SbrRecording, scope: Scope, *, details: bool) -> Outcome:
    """Whether `b` has every result of `a`, bit for bit."""
    comparison = Comparison(ByOrder(a, b, scope), for_timeline=details)
    outcome = conclude(comparison, has_ended=True, details=details)
    if comparison.first_of(LACKING) and not (comparison.by_lane() or comparison.first_of(READOUT_ONLY)):
        outcome.notes.append("the second recording may have more results than the first, but not fewer")
    if zoom := zoom_commands(comparison, outcome, [a, b]):
        outcome.next_commands = [*zoom, shlex.join(["samebits", "diff", zoomed_path(a), zoomed_path(b)])]
    return outcome


def conclude(comparison: Comparison[ByOrder], *, has_ended: bool, details: bool) -> Outcome:
    """Finish the comparison and reach a verdict. Unless the second run `has_ended` by itself, it may lack its end."""
    matching, recordings = comparison.matching, comparison.matching.recordings
    matching.complete[1] = has_ended and matching.other.is_complete
    comparison.finish()
    outcome = Outcome(changes=changes.changes(recordings, matching.complete))
    outcome.quotable = _unchanged_sources(matching.other)
    outcome.compared = {STEP: max(comparison.steps.values(), default=0), RESULTS: comparison.results}
    outcome.not_observed, outcome.notes = _blind_spots(matching), matching.ignored.notes()
    if any(change.name == "samebits/digest" for change in outcome.changes):
        outcome.reason = "the two were digested differently; install xxhash wherever the program runs, and record again"
    elif reason := _missing_host(matching):
        outcome.reason = reason
    elif comparison.first is not None and not our_fault(matching):  # It may be a pin that gave way.
        _explain(comparison, comparison.first, outcome)
    elif (reason := _why_inconclusive(matching, comparison.results)) is not None:
        outcome.reason = reason
    else:
        outcome.verdict, outcome.has_unmatched = REPRODUCIBLE, bool(matching.unmatched)
        compare_written(matching, outcome)
    if details:
        outcome.details.sides = list(map(side_of, recordings))
        outcome.details.timeline = comparison.timeline(matching.limit)
    return outcome


def _why_inconclusive(matching: ByOrder, results: int) -> str | None:
    if reason := our_fault(matching):
        return reason
    for recording, is_complete in zip(matching.recordings, matching.complete, strict=True):
        if not any(recording.lanes.values()):
            return f"{recording.label} holds no result: no step, model call, saved tensor or watched value"
        if not is_complete and not recording.has_reached(matching.limit):
            how = "failed" if "failed" in recording.processes.values() else "was killed, or is still running"
            steps = min(min((lane.steps for lane in each.stepping_lanes()), default=0) for each in matching.recordings)
            agreed = f"; the first {steps:,} steps agree, and --steps {steps} compares just those" if steps else ""
            return f"the run of {recording.label} {how}{agreed}"
    names = [{lane.name for lane in recording.stepping_lanes()} for recording in matching.recordings]
    if names[0] != names[1]:
        return f"only one of the runs has steps on {min(names[0] ^ names[1])}"
    if results:
        return matching.doubt
    return "--ignore leaves nothing to compare" if matching.ignored.has_matched else "the two have no result in common"


def our_fault(matching: ByOrder) -> str | None:
    """Why nothing can be concluded, if the probe failed in one of the runs."""
    lost = (
        f"{recording.label} lacks {what}"
        for recording in matching.recordings
        for what in recording.blind_spots
        if ITSELF_FAILED in what
    )
    return next(lost, None)


def _blind_spots(matching: ByOrder) -> list[str]:
    found = [*matching.unmatched, *matching.ignored.lines(), *matching.blind_spots]
    found += [what for recording in matching.recordings for what in recording.blind_spots]
    if matching.limit < LAST_STEP and not (all(matching.complete) and matching.recordings[0].steps() < matching.limit):
        found.append(f"everything after the first {matching.limit:,} steps (--steps)")
    if not matching.has_readouts:
        found.append("the values that the program reads out of tensors (--ignore-readouts)")
    if absent := matching.reference.absent_ranks() & matching.other.absent_ranks():
        found.append(f"{_ranks_in_words(absent)}, of which neither run has a result here")
    for every in sorted({recording.options.every for recording in matching.recordings} - {1}):
        found.append(f"the state at the steps that --every {every} passes over")
    return list(dict.fromkeys(found))


def _ranks_in_words(ranks: set[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {listed(list(map(str, sorted(ranks))), _MOST_LISTED)}"


def _missing_host(matching: ByOrder) -> str | None:
    """Why the two cannot be compared, if one lacks ranks that its job had, and that train in the other."""
    for ours, theirs, is_complete in zip(
        matching.recordings, matching.recordings[::-1], matching.complete, strict=True
    ):
        if is_complete and (ranks := ours.absent_ranks() & {lane.rank for lane in theirs.stepping_lanes()}):
            return (
                f"{ours.label} has nothing of {_ranks_in_words(ranks)}; if each host has a recording of its own, "
                "give diff all of them, as a pattern in quotes"
            )
    return None


def _explain(comparison: Comparison[ByOrder], earliest: Difference, outcome: Outcome) -> None:
    matching, recordings = comparison.matching, comparison.matching.recordings
    rivals = [each for each in comparison.by_lane() if each.step == earliest.step][:_MOST_RANKS_SEARCHED] or [earliest]
    found = [(each, locate(matching, each) if have_ops(recordings, each.step) else None) for each in rivals]
    # A collective spreads a difference, so the rank on which an op made it comes before those that received it.
    difference, located = min(found, key=lambda pair: not (pair[1] and pair[1].is_source))
    if located is not None and located.recording is matching.reference:
        outcome.quotable = _unchanged_sources(matching.reference)
    outcome.verdict, outcome.step = DIVERGES, difference.step
    outcome.findings = suspects(recordings, outcome.changes, describe(matching, difference, located), located)
    lack, readout, notes = comparison.first_of(LACKING), comparison.first_of(READOUT_ONLY), outcome.notes
    if not (difference.words and difference.site) and (start := _first_unseen(matching, difference)) < difference.step:
        notes.append(f"because of --every, the difference may have begun at any step from {start:,} on")
    if readout is difference:
        notes.append(
            "only values that the program reads out of tensors differ; if they are timings, add --ignore-readouts"
        )
    elif readout is not None and difference is lack:
        notes.append(f"{describe(matching, readout).result} differs too, from step {readout.step:,} on")
    elif readout is not None and readout.step < difference.step:
        notes.append(f"{describe(matching, readout).result} differs from step {readout.step:,} on, as a timing would")
    if lack is difference and difference.kind == READOUT:
        notes.append("if that value was only logged, add --ignore-readouts")
    elif lack is not None and lack is not difference and lack.step <= difference.step:
        notes.append(f"step {lack.step:,} also differs in {lack.words}")
    if len({each.options.has_ops(difference.step) for each in recordings}) > 1:
        notes.append("only one run recorded ops at that step, which by itself changes the bits of a few ops")


def _first_unseen(matching: ByOrder, difference: Difference) -> int:
    """The step after the last one before it that both runs digested."""
    step = difference.step - 1
    for _ in range(1 << 20):
        if step < 0 or all(each.options.samples(step) for each in matching.recordings):
            break
        step -= 1
    return step + 1


def zoomed_path(recording: SbrRecording, host: SbrRecording | None = None) -> str:
    """The name to give it, or one of its hosts, when it is recorded again, with ops."""
    if recording.hosts:  # Its pattern must not match the new files.
        folder, name = os.path.split(host.path if host else recording.label)
        return os.path.join(folder, f"ops-{name}")
    stem, suffix = os.path.splitext(recording.path)
    return f"{stem}-ops{suffix}"


def zoom_commands(comparison: Comparison[ByOrder], outcome: Outcome, recordings: list[SbrRecording]) -> list[str]:
    """For each of these, the command that records the ops of the step that differs. None if they are there already."""
    difference, both = comparison.first, comparison.matching.recordings
    if outcome.verdict != DIVERGES or difference is None or difference.is_unmatched:
        return []
    start = _first_unseen(comparison.matching, difference)
    if have_ops(both, start) and have_ops(both, difference.step):
        return []
    steps = f"{start}:{difference.step}" if start < difference.step else f"{start}"
    commands = []
    for run, each in ((x, host) for x in recordings for host in (x, *x.hosts)):
        words = f"samebits record -o {shlex.quote(zoomed_path(run, each))} --detail ops --op-steps {steps}"
        commands.append(" ".join(filter(None, [words, changes.pins(each), changes.command(each)])))
    return commands


def _unchanged_sources(recording: SbrRecording) -> set[str]:
    """The source files that lie here just as that run had them."""
    found = set()
    for (role, path), note in recording.files.items():
        with contextlib.suppress(OSError, ValueError):
            is_alike = role == "source" and os.path.isfile(path) and os.path.getsize(path) == note["size"]
            if is_alike and sha256_of(path) == note["sha256"]:
                found.add(path)
    return found
