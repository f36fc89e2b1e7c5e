"""The verdict: run the program under different settings, watching only results."""

from __future__ import annotations

import dataclasses
import filecmp
from dataclasses import dataclass
from pathlib import Path

from samebits.analysis.compare import Difference, lacks_results, resumed_to_same_end
from samebits.analysis.describe import describe_result, site_of
from samebits.analysis.findings import DIVERGES, INCONCLUSIVE, REPRODUCIBLE, Outcome, shown_path, shown_site
from samebits.analysis.match.by_offset import checkpoints
from samebits.experiments.suspects import leak_of
from samebits.experiments.trials import Lab, Trial
from samebits.plan import RESUME, Plan
from samebits.recording.events import DIRECT, FINAL, MAIN, STEP, THROUGH_IMPORT
from samebits.recording.scratch import Ending, Recording

#: An experiment may take this many times as long as the first run, and a minute more.
_PATIENCE = 5


@dataclass(frozen=True)
class Divergence:
    first: Trial
    other: Trial
    difference: Difference


def reach_verdict(lab: Lab, plan: Plan, runs: int, outcome: Outcome) -> Divergence | None:
    """Fills in the verdict, and returns the two runs that differ if there are any."""
    lab.patience = None
    first = lab.control = lab.run(dataclasses.replace(plan, keep_files=True), "for the verdict")
    if first.recording.facts("background") and not _has_results(first.recording) and not plan.background:
        # The program does all its work on threads, so they cannot be mere monitors.
        return reach_verdict(lab, dataclasses.replace(plan, background=True), runs, outcome)
    lab.judge.has_timer = _has_only_a_timer(first.recording)
    outcome.compared = first.recording.result_counts()
    _list_blind_spots(first.recording, plan, outcome)
    if _is_unusable(first.recording, "the program", outcome):
        return None
    crashed_on_leftovers = None
    for setting in range(1, runs):
        varied = dataclasses.replace(plan, default=setting)
        leftovers = first.recording.ending.changes if setting == 1 else {}
        second = dataclasses.replace(varied, leftovers=leftovers, keep_files=setting == 1)
        other = lab.run(second, "for the verdict", first, to_the_end=bool(leftovers) or plan.taped)
        if leftovers and _needs_clean_rerun(first, other, outcome):
            crashed_on_leftovers = other if other.recording.ending.how == "failed" else None
            other = lab.run(varied, "for the verdict, without the first run's files", first)
        if setting == 1 or other.difference is not None:
            lab.contrast = other
        if other.difference is not None:
            outcome.verdict = DIVERGES
            outcome.step = describe_result(other.difference, first.recording, other.recording).step
            lab.patience = 60 + _PATIENCE * first.recording.ending.seconds
            return Divergence(first, other, other.difference)
        if _is_unusable(other.recording, f"run {len(lab.trials)} of the program", outcome):
            return None
        if not plan.background and _threads_differ_between_steps(first.recording, other.recording):
            return reach_verdict(lab, dataclasses.replace(plan, background=True), runs, outcome)
        _note_harmless_differences(first.recording, other.recording, outcome)
    if crashed_on_leftovers is not None:
        _is_unusable(crashed_on_leftovers.recording, "run again over its own files, the program", outcome)
        outcome.notes.append("without those files the runs agree; to remove them before each run, use --prepare")
    else:
        outcome.verdict = REPRODUCIBLE
        _note_unused_sources(first.recording, outcome)
    return None


def _threads_differ_between_steps(first: Recording, other: Recording) -> bool:
    ours, theirs = ({fact.process: fact.value for fact in run.facts("between-steps")} for run in (first, other))
    return any(theirs.get(process, value) != value for process, value in ours.items())


def _has_only_a_timer(recording: Recording) -> bool:
    causes = {leak_of(use).cause for use in recording.uses() if use.odds >= DIRECT or leak_of(use).cause == "clock"}
    return "clock" in causes and not causes & {"unseeded-rng", "entropy", "hash-order", "address-order"}


def _needs_clean_rerun(first: Trial, second: Trial, outcome: Outcome) -> bool:
    """Whether the first run's files kept the second from doing the work that is to be compared."""
    if second.recording.ending.how == "failed":
        return second.difference is None
    is_for_resume = RESUME in first.plan.axes and second.found_leftovers and second.difference is not None
    if is_for_resume and _may_have_resumed(first.recording, second.recording):
        outcome.not_observed.append("a second run over a finished run's files, since --vary resume takes its place")
        return True
    if second.difference is None and not (second.found_leftovers and lacks_results(first.recording, second.recording)):
        return False
    if second.difference is None or resumed_to_same_end(first.recording, second.recording):
        if second.recording.steps() < first.recording.steps():
            outcome.notes.append("a second run resumes from the first one's files, and ends on the same results")
        return True
    return False


def _may_have_resumed(first: Recording, second: Recording) -> bool:
    """Whether the first run has a checkpoint, and the second did not start as it did."""
    step = next((result for result in second.results() if result.kind == STEP), None)
    twin = step and first.result(step.key)
    return bool(checkpoints(first)) and not (step and twin and twin.digest == step.digest)


def _is_unusable(recording: Recording, who: str, outcome: Outcome) -> bool:
    reason = why_unusable(recording, who)
    if reason is not None:
        outcome.verdict, outcome.reason, outcome.output = INCONCLUSIVE, reason, recording.ending.output
    return reason is not None


def why_it_broke(ending: Ending, steps: int, who: str) -> str | None:
    if ending.how == "timeout":
        return f"{who} was stopped by --timeout after {steps} steps; --steps checks a long job's beginning"
    if ending.how == "failed":
        status = ending.status or 0
        return f"{who} was killed by signal {-status}" if status < 0 else f"{who} failed with exit status {status}"
    return None


def why_unusable(recording: Recording, who: str) -> str | None:
    ending = recording.ending
    if fault := recording.probe_fault():
        return f"samebits itself failed while {who} ran, and lost sight of {fault.what} ({fault.error})"
    if reason := why_it_broke(ending, recording.steps(), who):
        return reason
    for fact in recording.facts("unobserved-process"):
        return f"{who} started a Python process that cannot be observed, because of -E, -I or -S: {fact.value}"
    working = recording.processes_with_results()
    for name, role, state in recording.processes():
        if role == MAIN and state == "failed" and (name in working or _uses_torch(recording, name)):
            return f"a process of {who} failed, though the program went on"
        if role == MAIN and state == "running" and name in working and ending.how != "limit":
            return f"a process of {who} was killed, or was still running when the program ended"
    if not recording.processes():
        return (
            f"{who} started no Python process that samebits could observe (CPython 3.10 or later, without -E, -I, -S)"
        )
    if not _has_results(recording):
        return (
            f"{who} showed no result: no step, model call, saved tensor or value read from a tensor; "
            "declare one with samebits.watch(name, value)"
        )
    return None


def _has_results(recording: Recording) -> bool:
    return bool(set(recording.result_counts()) - {FINAL})


def _uses_torch(recording: Recording, process: str) -> bool:
    return any(use.process == process and use.knob.startswith("torch.") for use in recording.uses())


def _list_blind_spots(recording: Recording, plan: Plan, outcome: Outcome) -> None:
    found = [fact.value for fact in recording.facts("not-observed")] + recording.ending.not_observed
    if recording.ending.how == "limit":
        found.append(f"everything after the first {plan.steps} steps (--steps)")
    elif plan.steps is not None and recording.ending.how == "finished" and not recording.steps():
        outcome.notes.append("--steps had no effect, because the program takes no steps; samebits.step() marks one")
    found += [f"what a first run adds to the cache {shown_path(cache)}" for cache in notable_caches(recording)]
    outcome.not_observed += found
    outcome.notes += [fact.value for fact in recording.facts("conflict")]


def notable_caches(recording: Recording) -> list[str]:
    """The caches that the run wrote to, less those of compiled code, which hold none of its data."""
    code = ("__pycache__", "torchinductor", ".triton", ".nv", "samebits/kernels")
    return [cache for cache in recording.ending.caches if not any(name in cache for name in code)]


def _note_harmless_differences(first: Recording, other: Recording, outcome: Outcome) -> None:
    if first.ending.stdout_digest != other.ending.stdout_digest and first.ending.how == "finished":
        outcome.notes.append(
            "the runs printed different text, which is no result by itself; "
            "if a printed value should be one, pass it to samebits.watch"
        )
    if lone := lacks_results(first, other) or lacks_results(other, first):
        where = f" at {shown_site(site)}" if (site := site_of(lone)) else ""
        if first.ending.how == "finished":
            outcome.notes.append(f"the {lone.kind}{where} happens at different steps in the runs, as if on a timer")
    if files := _files_that_differ(first, other):
        outcome.notes.append(
            f"the runs wrote different bytes to {', '.join(files[:5])}, which is no result by itself (a time stamp is "
            "enough); if a value there should be one, pass it to samebits.watch"
        )
    sums = [{fact.process: fact.value for fact in run.facts("background")} for run in (first, other)]
    if sums[0] == sums[1] and None not in sums[0].values():
        return
    if first.facts("background-model"):
        outcome.not_observed.append(
            "model calls on background threads or in daemon processes: they did not match, as a monitor's would not; "
            "if they are results, pass them to samebits.watch"
        )
    else:
        outcome.notes.append("what background threads read from tensors did not match, as is usual for a monitor")


def _files_that_differ(first: Recording, other: Recording) -> list[str]:
    found = []
    for path, ours in first.ending.changes.items():
        if ours is None or (theirs := other.ending.changes.get(path)) is None:
            continue
        for file in [Path(ours), *Path(ours).rglob("*")]:
            inner = file.relative_to(ours)
            if file.is_file() and (twin := theirs / inner).is_file() and not filecmp.cmp(file, twin, shallow=False):
                found.append(shown_path(str(path / inner)))
    return found


def _note_unused_sources(recording: Recording, outcome: Outcome) -> None:
    """Two runs cannot rule out a draw that matters once in a hundred."""
    # Libraries make private generators that they never use, but a draw from a global one is a draw.
    drawn = [
        use
        for use in recording.uses()
        if leak_of(use).cause in ("unseeded-rng", "entropy")
        and (use.odds >= DIRECT or (use.odds > THROUGH_IMPORT and use.family in ("random", "numpy.random")))
    ]
    lines = list(dict.fromkeys(shown_site(site) for use in drawn if (site := site_of(use))))
    if lines:
        outcome.notes.append(
            f"unseeded randomness at {', '.join(lines[:5])} changed no observed result in these runs; "
            "if it could do so rarely, check with more --runs; if it sets a plain number that matters, watch that"
        )
