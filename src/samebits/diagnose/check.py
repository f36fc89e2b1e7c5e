"""The whole of `samebits check`: the verdict, and then the causes."""

from __future__ import annotations

import secrets
import time
from collections.abc import Sequence

from samebits.diagnose.explain import Explainer
from samebits.diagnose.findings import Outcome
from samebits.diagnose.lab import Lab, RunTrial
from samebits.diagnose.vary import vary
from samebits.diagnose.verdict import reach_verdict
from samebits.plan import ENVIRONMENT, Plan


def check(
    run_trial: RunTrial,
    *,
    runs: int = 2,
    steps: int | None = None,
    axes: Sequence[str] = (),
    variables: Sequence[str] = (),
) -> Outcome:
    """Each of `variables` is a NAME=VALUE, and is varied like an axis."""
    lab = Lab(run_trial)
    observed = [*axes, *[ENVIRONMENT] * bool(variables)]
    plan = Plan(steps=steps, secret=secrets.token_hex(16), epoch=time.time(), axes=observed)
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
        vary(lab, [*axes, *variables], outcome)
    outcome.runs = len(lab.trials)
    outcome.notes = list(dict.fromkeys(outcome.notes))
    outcome.not_observed = list(dict.fromkeys(outcome.not_observed + timings))
    for trial in lab.trials:
        trial.recording.close()
    return outcome
