"""Runs the trials of one check, and compares each with a reference as it goes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from samebits.analysis.compare import Comparison
from samebits.analysis.describe import describe
from samebits.analysis.details import Experiment
from samebits.analysis.findings import FirstDifference
from samebits.analysis.ignoring import Ignored
from samebits.analysis.locate import Located, locate
from samebits.analysis.magnitude import measure
from samebits.analysis.match import DECISIVE, Difference
from samebits.analysis.match.by_site import Tolerance
from samebits.outputs.files import FileDifference, Files, FileScope, Run
from samebits.outputs.matching import Stance, WithFiles
from samebits.plan import Plan, leftover_knob
from samebits.recording.model import VIEW, Op, Values
from samebits.recording.scratch import ScratchRecording


class RunTrial(Protocol):
    """Runs the program until it ends, `until` holds, or `patience` (in seconds) has passed."""

    def __call__(
        self, plan: Plan, purpose: str, until: Callable[[ScratchRecording], bool], patience: float | None = None
    ) -> ScratchRecording: ...


@dataclass(eq=False)
class Trial:
    """One run of the program."""

    plan: Plan
    recording: ScratchRecording
    #: How it differs from the reference that it was run against, if it does.
    divergence: Divergence | None = None
    tolerance: Tolerance = field(default_factory=Tolerance)

    @property
    def difference(self) -> Difference | None:
        return self.divergence.difference if self.divergence else None

    @property
    def run(self) -> Run:
        return Run(self.plan, self.recording)

    @property
    def found_leftovers(self) -> list[str]:
        """The paths that an earlier run left, and that the program was seen to look at."""
        carried = self.plan.carried()
        seen = {use.knob for use in self.recording.uses() if use.weight > 1} if carried else set()
        return [path for path in carried if leftover_knob(path) in seen]

    def as_other_side(self, difference: Difference) -> Difference | None:
        """With its own value in the place of the other side's, if it has one."""
        if isinstance(difference, FileDifference):
            files = difference.files
            return dataclasses.replace(difference, files=Files(files.reference, self.run, files.scope))
        ours = self.recording.result(difference.result.key)
        return ours and Difference.between(difference.reference, ours)

    def repeats(self, difference: Difference) -> bool:
        """Whether it has the very value that the other side of `difference` has."""
        if self.recording.probe_fault():
            return False
        if isinstance(difference, FileDifference):
            return difference.is_repeated_by(self.run)
        if ours := self.recording.result(difference.result.key):
            if (wanted := difference.other) is None:
                return False
            names = [name for name, _ in set(ours.parts) ^ set(wanted.parts)]
            return ours.equals(wanted) or (bool(names) and all(self.tolerance.passes_over_part(ours, x) for x in names))
        return difference.other is None and self.recording.ending.how in ("finished", "limit")

    @property
    def broke(self) -> bool:
        """Whether it failed or hung before it could tell anything, or our probe failed in it."""
        return self.divergence is None and self.recording.ending.how in ("failed", "timeout")


@dataclass(frozen=True)
class Divergence:
    """Two trials, and where they first differ."""

    first: Trial
    other: Trial
    matching: WithFiles
    difference: Difference

    @property
    def is_in_doubt(self) -> bool:
        """Whether it may be no more than a timing in a log."""
        return self.matching.severity(self.difference) != DECISIVE

    @property
    def step(self) -> int:
        """The one to report."""
        return self.matching.step_of(self.difference)

    @property
    def is_out_of_sight(self) -> bool:
        """Whether the runs recorded ops, but not those of that step."""
        return self.first.plan.observe.ops and not self.first.plan.observe.sees_ops(self.step)

    @functools.cached_property
    def located(self) -> Located | None:
        """The op that is to blame, if they recorded ops."""
        return locate(self.matching, self.difference) if self.first.plan.observe.ops else None


class OutOfRuns(Exception):
    """The check has made as many runs as it may."""


class Trials:
    """All that a check has run so far."""

    def __init__(self, run_trial: RunTrial, ignored: Ignored, most: int | None = None) -> None:
        self._run_trial, self._most = run_trial, most
        self.tolerance, self.files = Tolerance(ignored), FileScope(ignored)
        #: The results that were shown to follow only a meter, in words.
        self.noise: dict[str, None] = {}
        self.all: list[Trial] = []
        #: The first of the runs that the verdict rests on.
        self.control: Trial | None = None
        #: The run to show beside it: the first that differs, or else the second.
        self.contrast: Trial | None = None
        self.experiments: list[Experiment] = []
        #: How long an experiment may take. A pin can make a program wait for ever.
        self.patience: float | None = None
        #: Whether the job has ranks that these runs neither see nor steer.
        self.lacks_ranks = False

    def allow(self, more: int) -> None:
        """At most this many further runs."""
        most = len(self.all) + more
        self._most = most if self._most is None else min(most, self._most)

    def run(
        self,
        plan: Plan,
        purpose: str,
        against: Trial | None = None,
        up_to: Difference | None = None,
        *,
        to_the_end: bool = False,
        stance: Stance = Stance.EXPERIMENT,
    ) -> Trial:
        """Run `plan` until it differs from `against`, or gets past the result of `up_to`. Raises OutOfRuns."""
        if len(self.all) == self._most:
            raise OutOfRuns
        is_reference = against is None and up_to is None
        if is_reference or stance is not Stance.EXPERIMENT or self.files.watched:
            plan = plan.but(keep_files=True)

        @functools.cache
        def comparison(reference: Trial, so_far: ScratchRecording) -> Comparison[WithFiles]:
            return Comparison(WithFiles((reference.run, Run(plan, so_far)), self.tolerance, self.files, stance))

        def is_settled(so_far: ScratchRecording) -> bool:
            # After a fault of ours nothing more can be learned, and nothing may be left to count the steps.
            if so_far.probe_fault():
                return True
            if against and not to_the_end and comparison(against, so_far).advance().first_of(DECISIVE):
                return True
            if up_to is None or up_to.is_unmatched:
                return False
            return so_far.result(up_to.result.key) is not None or so_far.steps(up_to.lane) > up_to.step

        patience = self.patience and self.patience * (10 if plan.observe.ops or plan.inputs.deterministic else 1)
        trial = Trial(plan, self._run_trial(plan, purpose, is_settled, patience), None, self.tolerance)
        if trial.recording.probe_fault():
            trial.recording.ending = dataclasses.replace(trial.recording.ending, how="failed")
        if against is not None:
            trial.divergence = self.compare(against, trial, stance)
        self.all.append(trial)
        self.experiments.append(Experiment(len(self.all), purpose, self._result_words(trial, against, up_to)))
        return trial

    def conclude(self, words: str) -> None:
        """Say what came of the last run, where the caller has compared it."""
        self.experiments[-1] = self.experiments[-1]._replace(result=words)

    def number_of(self, trial: Trial) -> int:
        """Counted from 1, as in reports."""
        return self.all.index(trial) + 1

    def _result_words(self, trial: Trial, against: Trial | None, up_to: Difference | None) -> str:
        if trial.broke:
            return "samebits itself failed" if trial.recording.probe_fault() else "failed"
        if against is not None:
            if trial.divergence is None:
                return f"agrees with run {self.number_of(against)}" + (" as far as it went" if up_to else "")
            doubt = ", perhaps only in a timing" if trial.divergence.is_in_doubt else ""
            return f"differs from run {self.number_of(against)} at step {trial.divergence.step}{doubt}"
        if up_to is not None and trial.repeats(up_to):
            return "repeats the varied value"
        if up_to is not None and trial.repeats(up_to.swapped()):
            return "repeats the first value"
        return "kept to compare with"

    def matching(self, reference: Trial, other: Trial, stance: Stance = Stance.EXPERIMENT) -> WithFiles:
        """The policy by which this check compares two trials that have ended."""
        skipping = bool(other.found_leftovers)
        return WithFiles((reference.run, other.run), self.tolerance, self.files, stance, skipping=skipping)

    def compare(self, reference: Trial, other: Trial, stance: Stance = Stance.EXPERIMENT) -> Divergence | None:
        """None if they agree, or if our probe failed in either."""
        if reference.recording.probe_fault() or other.recording.probe_fault():
            return None
        first = Comparison(matching := self.matching(reference, other, stance)).finish().first
        return Divergence(reference, other, matching, first) if first else None

    def describe(self, divergence: Divergence, *, with_size: bool = True) -> FirstDifference:
        """The size of the difference may take further runs."""
        if isinstance(divergence.difference, FileDifference):
            return divergence.difference.described()
        first = describe(divergence.matching, divergence.difference, divergence.located)
        if not with_size or (values := self.kept_outputs(divergence)) is None:
            return first
        magnitude, shapes = measure(*values), [each[3] for each in values]
        if shapes[0] != shapes[1]:
            detail = f"{first.detail}; its output has shape {shapes[0]} in one run and {shapes[1]} in the other"
            return dataclasses.replace(first, detail=detail)
        return dataclasses.replace(first, magnitude=magnitude if magnitude and magnitude.differing else None)

    def kept_outputs(self, divergence: Divergence) -> tuple[Values, Values] | None:
        """Where the output of the located op is kept, and that of its counterpart."""
        located = divergence.located
        if located is None or located.counterpart is None or (not located.op.kept and located.op.flags & VIEW):
            return None

        def values(trial: Trial, op: Op, output: int) -> Values | None:
            kept = op.kept
            if kept is None:  # It takes another run to keep it.
                again = self.run(
                    trial.plan.but(capture=list(op.key)), "measuring the difference", up_to=divergence.difference
                )
                kept = (again.recording.op(op.key) or op).kept
            return kept[output] if kept and output < len(kept) else None

        ours, theirs = divergence.other, divergence.first
        if located.recording is not ours.recording:
            ours, theirs = theirs, ours
        a, b = values(ours, located.op, located.output), values(theirs, located.counterpart, located.output)
        return (a, b) if a and b else None
