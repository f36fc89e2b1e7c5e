"""The verdict on two tapes."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shlex
from collections.abc import Sequence

from samebits.analysis import blame as ops
from samebits.analysis import changes
from samebits.analysis.describe import parts_words, result_words, site_of
from samebits.analysis.findings import DIVERGES, REPRODUCIBLE, RESULTS, FirstDifference, Outcome
from samebits.analysis.match.by_order import Comparison, Parting, differing_names, has_reached
from samebits.analysis.match.coverage import covers, stepping
from samebits.analysis.suspects import suspects
from samebits.commands import gather
from samebits.plan import LAST_STEP
from samebits.recording.events import ITSELF_FAILED, READOUT, STEP, WATCH
from samebits.recording.sbr.reader import Tape

_MOST_RANKS_SEARCHED = 8


def diff(
    a: Tape, b: Tape, *, steps: int | None, ignore_readouts: bool, exhibits: bool, ignore: Sequence[str] = ()
) -> Outcome:
    """Whether `b` has every result of `a`, bit for bit."""
    comparison = Comparison(a, b, a_is_reference=True, steps=steps, ignore_readouts=ignore_readouts, ignore=ignore)
    comparison.finish()
    outcome = conclude(comparison, exhibits=exhibits)
    if comparison.lack and not (comparison.partings or comparison.readout):
        outcome.notes.append("the second recording may have more results than the first, but not fewer")
    if zoom := zoom_commands(comparison, outcome, [a, b]):
        outcome.next_commands = [*zoom, shlex.join(["samebits", "diff", *map(zoomed_path, (a, b))])]
    return outcome


def conclude(comparison: Comparison, *, exhibits: bool) -> Outcome:
    tapes = comparison.tapes
    outcome = Outcome(changes=changes.changes(tapes, comparison.complete), quotable=_unchanged_sources(tapes[1]))
    outcome.compared = {STEP: max(comparison.steps.values(), default=0), RESULTS: comparison.results}
    outcome.not_observed, outcome.notes = _blind_spots(comparison), comparison.ignored.notes()
    if any(change.name == "samebits/digest" for change in outcome.changes):
        outcome.reason = "the two were digested differently; install xxhash wherever the program runs, and record again"
    elif comparison.first is not None and not our_fault(comparison):  # It may be a pin that gave way.
        _explain(comparison, comparison.first, outcome)
    elif (reason := _why_inconclusive(comparison)) is not None:
        outcome.reason = reason
    else:
        outcome.verdict, outcome.has_unmatched = REPRODUCIBLE, bool(comparison.unmatched)
    if exhibits:
        gather.from_tapes(comparison, outcome.exhibits)
    return outcome


def _why_inconclusive(comparison: Comparison) -> str | None:
    if reason := our_fault(comparison):
        return reason
    for tape, is_complete in zip(comparison.tapes, comparison.complete, strict=True):
        if not any(tape.tracks.values()):
            return f"{tape.label} holds no result: no step, model call, saved tensor or watched value"
        if not is_complete and not has_reached(tape, comparison.limit):
            how = "failed" if "failed" in tape.processes.values() else "was killed, or is still running"
            steps = min(min((track.steps for track in stepping(each)), default=0) for each in comparison.tapes)
            agreed = f"; the first {steps:,} steps agree, and --steps {steps} compares just those" if steps else ""
            return f"the run of {tape.label} {how}{agreed}"
    names = [{track.name for track in stepping(tape)} for tape in comparison.tapes]
    if names[0] != names[1]:
        return f"only one of the runs has steps on {min(names[0] ^ names[1])}"
    if comparison.results:
        return comparison.doubt
    return (
        "--ignore leaves nothing to compare" if comparison.ignored.has_matched else "the two have no result in common"
    )


def our_fault(comparison: Comparison) -> str | None:
    """Why nothing can be concluded, if the probe failed in one of the runs."""
    lost = (
        f"{tape.label} lacks {what}" for tape in comparison.tapes for what in tape.blind_spots if ITSELF_FAILED in what
    )
    return next(lost, None)


def _blind_spots(comparison: Comparison) -> list[str]:
    found = [*comparison.unmatched, *comparison.ignored.lines(), *comparison.blind_spots]
    found += [what for tape in comparison.tapes for what in tape.blind_spots]
    if comparison.limit < LAST_STEP and not (all(comparison.complete) and comparison.tapes[0].steps < comparison.limit):
        found.append(f"everything after the first {comparison.limit:,} steps (--steps)")
    if comparison.ignore_readouts:
        found.append("the values that the program reads out of tensors (--ignore-readouts)")
    for every in sorted({tape.taping.every for tape in comparison.tapes} - {1}):
        found.append(f"the state at the steps that --every {every} passes over")
    return list(dict.fromkeys(found))


def _explain(comparison: Comparison, parting: Parting, outcome: Outcome) -> None:
    tapes = comparison.tapes
    rivals = sorted((p for p in comparison.partings.values() if p.step == parting.step), key=lambda each: each.order)
    located = [(each, ops.find_culprit(tapes, each)) for each in rivals[:_MOST_RANKS_SEARCHED] or [parting]]
    # A collective spreads a difference, so the rank on which an op made it comes before those that received it.
    parting, culprit = min(located, key=lambda pair: not (pair[1] and pair[1].is_source))
    first = _described(parting)
    if culprit is not None:
        first = culprit.described(first, is_of_b=culprit.tape is tapes[1])
        outcome.quotable = _unchanged_sources(culprit.tape)
    outcome.verdict, outcome.step = DIVERGES, parting.step
    outcome.findings = suspects(tapes, outcome.changes, first, culprit.kind if culprit else None)
    if not parting.site and (start := _last_agreeing(comparison, parting) + 1) < parting.step:
        outcome.notes.append(f"because of --every, the difference may have begun at any step from {start:,} on")
    if (readout := comparison.readout) is parting:
        outcome.notes.append(
            "only values that the program reads out of tensors differ; if they are timings, add --ignore-readouts"
        )
    elif readout is not None and parting is comparison.lack:
        outcome.notes.append(f"{_described(readout).result} differs too, from step {readout.step:,} on")
    elif readout is not None and readout.step < parting.step:
        outcome.notes.append(f"{_described(readout).result} differs from step {readout.step:,} on, as a timing would")
    if (lack := comparison.lack) is parting and parting.lacking == READOUT:
        outcome.notes.append("if that value was only logged, add --ignore-readouts")
    elif lack is not None and lack is not parting and lack.step <= parting.step:
        outcome.notes.append(f"step {lack.step:,} also differs in {lack.words}")
    if len({tape.taping.has_ops(parting.step) for tape in tapes}) > 1:
        outcome.notes.append("only one run recorded ops at that step, which by itself changes the bits of a few ops")


def _last_agreeing(comparison: Comparison, parting: Parting) -> int:
    step = parting.step - 1
    for _ in range(1 << 20):
        if step < 0 or all(tape.taping.samples(step) for tape in comparison.tapes):
            break
        step -= 1
    return step


def _described(parting: Parting) -> FirstDifference:
    if parting.results is None:
        return FirstDifference(parting.words, parting.step, parting.rank, parting.site)
    a, b = parting.results
    entry, names = b.entry, differing_names(a, b)
    text = result_words(entry.kind, parting.step, entry.name, site_of(entry))
    if len(b.names) < len(a.names) and covers(b, a):
        text += f": {len(names)} of {len(a.names)} tensors are gone, such as {names[0]}"
    else:
        text += parts_words(names, len(b.names))
    if entry.kind == WATCH and None not in (a.entry.value, entry.value):
        text += f", which was {a.entry.value!r} and is {entry.value!r}"
    return FirstDifference(text, parting.step, parting.rank, site_of(entry), next(iter(names), None) or None)


def zoomed_path(tape: Tape) -> str:
    stem, suffix = os.path.splitext(tape.path)
    return f"{stem}-ops{suffix}"


def zoom_commands(comparison: Comparison, outcome: Outcome, tapes: list[Tape]) -> list[str]:
    """For each tape, the command that records the ops of the step that differs. None if they are there already."""
    parting = comparison.first
    if outcome.verdict != DIVERGES or parting is None or parting.results is None:
        return []
    start = _last_agreeing(comparison, parting) + 1
    if ops.has_ops(comparison.tapes, start) and ops.has_ops(comparison.tapes, parting.step):
        return []
    steps = f"{start}:{parting.step}" if start < parting.step else f"{start}"
    options = [f"-o {shlex.quote(zoomed_path(tape))} --detail ops --op-steps {steps}" for tape in tapes]
    return [
        " ".join(filter(None, ["samebits record", words, changes.pins(tape), changes.command(tape)]))
        for tape, words in zip(tapes, options, strict=True)
    ]


def _unchanged_sources(tape: Tape) -> set[str]:
    """The source files that lie here just as that run had them."""
    found = set()
    for (role, path), note in tape.files.items():
        with contextlib.suppress(OSError, ValueError):
            if role == "source" and os.path.isfile(path) and os.path.getsize(path) == note["size"]:
                with open(path, "rb") as file:
                    found |= {path} if hashlib.sha256(file.read()).hexdigest() == note["sha256"] else set()
    return found
