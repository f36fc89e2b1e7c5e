"""Runs trials and compares each with a reference as it goes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from samebits.analysis.compare import Difference, Judge, is_past
from samebits.analysis.details import Experiment
from samebits.plan import Plan, leftover_knob
from samebits.recording.scratch import Recording


class RunTrial(Protocol):
    def __call__(
        self, plan: Plan, purpose: str, until: Callable[[Recording], bool], patience: float | None = None
    ) -> Recording: ...


@dataclass(frozen=True)
class Trial:
    plan: Plan
    recording: Recording
    #: Where it first differs from the reference that it was run against.
    difference: Difference | None = None

    @property
    def found_leftovers(self) -> bool:
        """Whether the program was seen to look at a file that an earlier run left."""
        knobs = set(map(leftover_knob, self.plan.carried()))
        return bool(knobs) and any(use.knob in knobs and use.odds > 1 for use in self.recording.uses())

    def repeats(self, difference: Difference) -> bool:
        """Whether it has the very value that the other side of `difference` has."""
        if self.recording.probe_fault():
            return False
        twin, digest = self.recording.result(difference.result.key), difference.other and difference.other.digest
        return twin.digest == digest if twin else digest is None and self.recording.ending.how in ("finished", "limit")

    @property
    def broke(self) -> bool:
        """Whether it failed or hung before it could tell anything, or our probe failed in it."""
        return self.difference is None and self.recording.ending.how in ("failed", "timeout")


class Lab:
    def __init__(self, run_trial: RunTrial) -> None:
        self._run_trial = run_trial
        self.judge = Judge()
        self.trials: list[Trial] = []
        #: The first of the runs that the verdict rests on.
        self.control: Trial | None = None
        #: The run to show beside it: the first that differs, or else the second.
        self.contrast: Trial | None = None
        self.experiments: list[Experiment] = []
        #: How long an experiment may take. A pin can make a program wait for ever.
        self.patience: float | None = None

    def run(
        self,
        plan: Plan,
        purpose: str,
        against: Trial | None = None,
        horizon: Difference | None = None,
        *,
        to_the_end: bool = False,
    ) -> Trial:
        """Run `plan` until it differs from `against` or gets past `horizon`."""
        if against is None or to_the_end:
            until: Callable[[Recording], bool] = functools.partial(is_past, horizon=horizon)
        else:
            until = self.judge.stop_at_difference(against.recording, horizon)
        patience = self.patience and self.patience * (10 if plan.ops or plan.deterministic else 1)
        # After a fault of ours nothing more can be learned, and nothing may be left to count the steps.
        recording = self._run_trial(plan, purpose, lambda so_far: bool(so_far.probe_fault()) or until(so_far), patience)
        if recording.probe_fault():
            recording.finish(dataclasses.replace(recording.ending, how="failed"))
        trial = Trial(plan, recording)
        if against is not None:
            trial = Trial(plan, trial.recording, self.compare(against, trial))
        self.trials.append(trial)
        self.experiments.append(Experiment(len(self.trials), purpose, self._result_words(trial, against, horizon)))
        return trial

    def conclude(self, words: str) -> None:
        """Say what came of the last run, where the caller has compared it."""
        self.experiments[-1] = Experiment(len(self.trials), self.experiments[-1].purpose, words)

    def _result_words(self, trial: Trial, against: Trial | None, horizon: Difference | None) -> str:
        if trial.broke:
            return "samebits itself failed" if trial.recording.probe_fault() else "failed"
        if against is not None:
            number = next(at for at, each in enumerate(self.trials, 1) if each is against)
            if trial.difference is None:
                return f"agrees with run {number}" + (" as far as it went" if horizon else "")
            return f"differs from run {number} at step {trial.recording.step_of(trial.difference.result)}"
        if horizon is not None and trial.repeats(horizon):
            return "repeats the varied value"
        if horizon is not None and trial.repeats(Difference(horizon.other, horizon.reference)):
            return "repeats the first value"
        return "kept to compare with"

    def compare(self, reference: Trial, other: Trial) -> Difference | None:
        if reference.recording.probe_fault() or other.recording.probe_fault():
            return None
        return self.judge.compare(reference.recording, other.recording, skipping=other.found_leftovers)
