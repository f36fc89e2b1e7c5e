"""The whole of `samebits check`: the verdict, and then the causes."""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import Sequence

from samebits.analysis.findings import DIVERGES, REPRODUCIBLE, Outcome
from samebits.analysis.match.by_order import Comparison
from samebits.commands import gather
from samebits.commands.vary import vary
from samebits.experiments.explain import Explainer
from samebits.experiments.trials import Lab, RunTrial
from samebits.experiments.verdict import reach_verdict
from samebits.plan import ENVIRONMENT, Plan
from samebits.recording.sbr.reader import Tape


def check(
    run_trial: RunTrial,
    *,
    runs: int = 2,
    steps: int | None = None,
    axes: Sequence[str] = (),
    variables: Sequence[str] = (),
    resume_arguments: Sequence[str] = (),
    exhibits: bool = False,
) -> Outcome:
    """Each of `variables` is a NAME=VALUE, and is varied like an axis."""
    lab = Lab(run_trial)
    observed = [*axes, *[ENVIRONMENT] * bool(variables)]
    plan = Plan(steps=steps, secret=secrets.token_hex(16), epoch=time.time(), axes=observed, taped=exhibits)
    timings: list[str] = []
    while True:
        outcome = Outcome()
        divergence = reach_verdict(lab, plan, runs, outcome)
        if divergence is None:
            break
        explainer = Explainer(lab, divergence, outcome)
        explainer.explain()
        timings += explainer.timings
        if outcome.findings:
            break
        # Only timings differed. They are now left out, and the verdict must come from runs with nothing controlled.
    if observed:
        vary(lab, [*axes, *variables], list(resume_arguments), outcome)
    if exhibits:
        _gather_exhibits(lab, outcome)
    outcome.runs = len(lab.trials)
    outcome.notes = list(dict.fromkeys(outcome.notes))
    outcome.not_observed = list(dict.fromkeys(outcome.not_observed + timings))
    for trial in lab.trials:
        trial.recording.close()
    return outcome


def _gather_exhibits(lab: Lab, outcome: Outcome) -> None:
    outcome.exhibits.experiments = lab.experiments
    if lab.control is None or lab.contrast is None:
        return
    with contextlib.ExitStack() as stack:
        a, b = (
            stack.enter_context(contextlib.closing(Tape(each.recording.tape_path, f"run {lab.trials.index(each) + 1}")))
            for each in (lab.control, lab.contrast)
        )
        comparison = Comparison(a, b, ignore_readouts=outcome.verdict != DIVERGES)
        comparison.finish()
        gather.from_tapes(comparison, outcome.exhibits)
    if outcome.verdict == REPRODUCIBLE:
        gather.saved_files(outcome, [trial.recording.ending for trial in (lab.control, lab.contrast)])
