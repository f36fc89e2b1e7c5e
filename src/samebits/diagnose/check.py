"""The whole of `samebits check`: the verdict, and then the causes."""

from __future__ import annotations

import secrets
import time

from samebits.diagnose.explain import Explainer
from samebits.diagnose.findings import Outcome
from samebits.diagnose.lab import Lab, RunTrial
from samebits.diagnose.verdict import reach_verdict
from samebits.plan import Plan


def check(run_trial: RunTrial, *, runs: int = 2, steps: int | None = None) -> Outcome:
    lab = Lab(run_trial)
    plan = Plan(steps=steps, secret=secrets.token_hex(16), epoch=time.time())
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
    outcome.runs = len(lab.trials)
    outcome.notes = list(dict.fromkeys(outcome.notes))
    outcome.not_observed = list(dict.fromkeys(outcome.not_observed + timings))
    for trial in lab.trials:
        trial.recording.close()
    return outcome
