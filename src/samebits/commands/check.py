"""`samebits check`: the verdict, then the causes, and then each axis."""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from samebits import axes
from samebits.analysis.compare import Comparison
from samebits.analysis.findings import (
    DIVERGES,
    INCONCLUSIVE,
    NOT_TESTED,
    REPRODUCIBLE,
    AxisVerdict,
    Interrupted,
    Outcome,
)
from samebits.analysis.ignoring import Ignored
from samebits.commands.details import saved_files, side_of
from samebits.experiments.breakdowns import breakdowns
from samebits.experiments.explain import Explainer, news_of
from samebits.experiments.trials import OutOfRuns, RunTrial, Trial, Trials
from samebits.experiments.variants import AxisCheck, CannotVary
from samebits.experiments.verdict import START_ALL, reach_verdict
from samebits.listing import listed
from samebits.plan import Plan
from samebits.recording.model import FILE
from samebits.recording.sbr.reader import SbrRecording

#: One thread, or no vector instructions, may take this many times as long as the control, and a minute more.
_PATIENCE = 100
_MOST_LISTED = 5


class Vary(NamedTuple):
    """An axis that the user has asked for, what the report calls it, and what the user has given it."""

    axis: str
    label: str
    arguments: list[str]


def check(
    run_trial: RunTrial,
    *,
    runs: int = 2,
    steps: int | None = None,
    vary: Sequence[Vary] = (),
    ignore: Sequence[str] = (),
    max_runs: int | None = None,
    details: bool = False,
    tell: Callable[[str], None] = lambda news: None,
) -> Outcome:
    """With `details`, the outcome has what a page or a certificate needs. `tell` gets each piece of news at once.

    An interruption raises `Interrupted`, which has what is known by then.
    """
    trials, outcome = Trials(run_trial, Ignored(ignore), max_runs), Outcome()
    halves = {each.axis: axes.half(each.axis, "experiment") for each in vary}
    replacing = {axis: half.replaces_rerun for axis, half in halves.items() if hasattr(half, "replaces_rerun")}
    plan = Plan().but(steps=steps, secret=secrets.token_hex(16), epoch=time.time(), axes=list(halves), sbr=details)
    explainer = None
    try:
        if divergence := reach_verdict(trials, plan, runs, outcome, replacing):
            explainer = Explainer(trials, divergence, outcome, tell)
            explainer.explain()
        if vary:
            _vary(trials, vary, outcome, tell)
    except OutOfRuns:
        if trials.lacks_ranks:
            _stop(outcome, explainer, vary, "a further run would need the ranks on other nodes", START_ALL)
        else:
            _stop(outcome, explainer, vary, f"--max-runs stopped the check after {len(trials.all)} runs")
    except KeyboardInterrupt as interruption:
        if not trials.all[1:]:  # Nothing is known.
            raise
        _stop(outcome, explainer, vary, f"the check was interrupted in run {len(trials.all) + 1}")
        raise Interrupted(_concluded(trials, outcome, details=False)) from interruption
    return _concluded(trials, outcome, details=details)


def _stop(
    outcome: Outcome, explainer: Explainer | None, vary: Sequence[Vary], why: str, fix: str = "let the check run on"
) -> None:
    """A difference stands, but runs that agree so far prove nothing."""
    if explainer:
        explainer.stop(why, fix)
    outcome.axes += [AxisVerdict(each.label, NOT_TESTED, why) for each in vary[max(0, len(outcome.axes) - 1) :]]
    if outcome.findings:
        outcome.verdict = DIVERGES
        outcome.not_observed.append(f"any further cause: {why}")
    else:
        outcome.verdict, outcome.reason = INCONCLUSIVE, why


def _concluded(trials: Trials, outcome: Outcome, *, details: bool) -> Outcome:
    if trials.noise:
        what = listed(list(trials.noise), _MOST_LISTED)
        outcome.notes.append(f"this differs only as a timing or the memory in use does: {what}")
    outcome.not_observed += trials.files.ignored.lines()
    outcome.notes += trials.files.ignored.notes() if outcome.verdict == REPRODUCIBLE else []
    outcome.details.experiments = trials.experiments
    if details and trials.control and trials.contrast:
        _gather_details(trials, trials.control, trials.contrast, outcome)
    outcome.runs = len(trials.all)
    outcome.notes = list(dict.fromkeys(outcome.notes))
    outcome.not_observed = list(dict.fromkeys(outcome.not_observed))
    for trial in trials.all:
        trial.recording.close()
    return outcome


def _vary(trials: Trials, vary: Sequence[Vary], outcome: Outcome, tell: Callable[[str], None]) -> None:
    """Once the control runs agree, change one condition at a time."""
    outcome.axes.append(AxisVerdict("control", outcome.verdict, "nothing changed"))
    if outcome.verdict != REPRODUCIBLE or trials.control is None:
        outcome.axes += [AxisVerdict(each.label, NOT_TESTED, "the control must be reproducible first") for each in vary]
        return
    trials.patience = 60 + _PATIENCE * trials.control.recording.ending.seconds
    our_fault = None
    for axis, label, arguments in vary:
        axis_check, earlier_trials = AxisCheck(axis, arguments, trials, trials.control, outcome), len(trials.all)
        try:
            tried = axes.half(axis, "experiment").vary(axis_check)
        except CannotVary as reason:
            outcome.axes.append(AxisVerdict(label, NOT_TESTED, str(reason)))
            outcome.not_observed.append(f"the axis {label} was not tested: {reason}")
            if any(trial.recording.probe_fault() for trial in trials.all[earlier_trials:]):
                our_fault = our_fault or f"samebits itself failed, so the axis {label} was not tested"
                outcome.not_observed += breakdowns(trials, earlier_trials)
        else:
            outcome.findings += axis_check.findings
            for finding in axis_check.findings:
                tell(news_of(finding))
            outcome.not_observed += breakdowns(trials, earlier_trials)
            if outcome.compared.get(FILE) and not (axis_check.has_compared_files or axis_check.findings):
                outcome.not_observed.append(f"what the program writes to files, other than tensors, under {label}")
            outcome.axes.append(AxisVerdict(label, DIVERGES if axis_check.findings else REPRODUCIBLE, tried))
    if outcome.findings:
        outcome.verdict = DIVERGES
    elif our_fault:
        outcome.verdict, outcome.reason = INCONCLUSIVE, our_fault
    elif all(each.verdict == NOT_TESTED for each in outcome.axes[1:]):
        outcome.verdict, outcome.reason = INCONCLUSIVE, "the control runs agree, but no axis could be tested"


def _gather_details(trials: Trials, control: Trial, contrast: Trial, outcome: Outcome) -> None:
    for trial in (control, contrast):
        with contextlib.closing(SbrRecording(trial.recording.sbr_path, f"run {trials.number_of(trial)}")) as recording:
            outcome.details.sides.append(side_of(recording))
    trials.tolerance.unstable_from = None  # As it was for the verdict.
    outcome.details.timeline = Comparison(trials.matching(control, contrast), for_timeline=True).finish().timeline()
    if outcome.verdict == REPRODUCIBLE:
        saved_files(outcome, [trial.recording.ending for trial in (control, contrast)])
