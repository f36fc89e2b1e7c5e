"""The world-size axis: the same torchrun command with another number of ranks.

Each rank sees other samples then, so only what rank 0 ends each step with is compared, and what it declares and saves.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator

from samebits.analysis.describe import parts_words, result_words, site_of
from samebits.analysis.findings import Finding, FirstDifference, Outcome
from samebits.axes.world_size import probe as ranks
from samebits.experiments import attribute
from samebits.experiments.baseline import AGREEING_RUNS
from samebits.experiments.trials import Lab, Trial
from samebits.experiments.variants import CannotVary, insist_on_usable
from samebits.plan import WORLD_SIZE
from samebits.recording.events import FINAL, SAVE, STEP, WATCH, Result, Site
from samebits.recording.scratch import Recording


def vary_world_size(lab: Lab, control: Trial, outcome: Outcome) -> str:
    counts = [int(fact.value) for fact in control.recording.facts("ranks")]
    if not counts:
        raise CannotVary("the program is not started by torchrun, on one machine")
    if not any(_results(control.recording)):
        raise CannotVary("rank 0 takes no step, and neither saves nor watches anything")
    usual, tried = counts[0], []
    # One rank takes other code paths. More than there were may need devices that the machine lacks.
    for count in [2] if usual == 1 else dict.fromkeys([1, usual - 1]):
        words = f"with {count} rank{'s' * (count > 1)} in place of {usual}"
        plan = dataclasses.replace(control.plan, keep_files=False, taped=False, settings={WORLD_SIZE: count})
        other = lab.run(plan, words).recording
        insist_on_usable(other, words)
        shapes = [{fact.value for fact in run.facts("shapes")} for run in (control.recording, other)]
        if shapes[0] != shapes[1]:
            raise CannotVary("the ranks share out the model, so their weights cannot be compared with those of others")
        first = _first_difference(control.recording, other)
        lab.conclude(f"differs on rank 0 at step {first.step}" if first else "agrees on rank 0")
        if first:
            again = dataclasses.replace(plan, steps=min(filter(None, [plan.steps, (first.step or 0) + 1])))
            repeats = (lab.run(again, f"{words} again").recording for _ in range(AGREEING_RUNS - 1))
            proved = all(_repeats(lab, other, each) for each in repeats)
            outcome.findings.append(_finding(control.recording, first, words, proved))
            return words
        tried.append(words)
    return "; ".join(tried)


def _results(recording: Recording) -> Iterator[tuple[tuple[object, ...], Result]]:
    """Under a key that leaves out lines and class names, since a program may wrap its model only for several ranks."""
    seen: Counter[object] = Counter()
    for result in recording.results():
        if result.rank == 0 and result.lane == result.process and result.kind in (STEP, WATCH, SAVE, FINAL):
            name = result.step, result.kind, result.label if result.kind == WATCH else len(result.part_digests)
            name = name[:2] if result.kind == STEP else name  # type: ignore[assignment]
            yield (*name, seen[name]), result
            seen[name] += 1


def _first_difference(control: Recording, other: Recording) -> FirstDifference | None:
    ours = dict(_results(control))
    finals = {digest for result in ours.values() if result.kind == FINAL for digest in result.part_digests}
    for key, result in _results(other):
        if (twin := ours.get(key)) is None:
            continue
        known = finals if result.kind == FINAL else set(twin.part_digests)
        names = other.part_names(result)
        if differing := [name for name, digest in zip(names, result.part_digests, strict=True) if digest not in known]:
            site = site_of(result)
            text = result_words(result.kind, result.step, result.label, site) + parts_words(differing, len(names))
            return FirstDifference(text, other.step_of(result), 0, site, differing[0] or None)
    if (steps := sorted([control.steps(), other.steps()]))[0] != steps[1] and other.ending.how != "limit":
        return FirstDifference(f"the number of steps, {control.steps()} and {other.steps()}", steps[0], 0, None)
    if not any(key in ours for key, _ in _results(other)):
        raise CannotVary("with another number of ranks, rank 0 has none of the same results to compare")
    return None


def _repeats(lab: Lab, first: Recording, again: Recording) -> bool:
    try:
        agrees = again.ending.how in ("finished", "limit") and _first_difference(first, again) is None
    except CannotVary:
        agrees = False
    lab.conclude("repeats the varied value" if agrees else "differs again")
    return agrees


def _finding(control: Recording, first: FirstDifference, words: str, proved: bool) -> Finding:
    leak = ranks.COUNT
    origin = next((Site(*fact.value) for fact in control.facts("replicated") if fact.value), None)
    evidence = attribute.proof(words) if proved else attribute.unsteady(words)
    return Finding(leak.cause, proved, origin, leak.meaning, evidence, leak.fix, first)
