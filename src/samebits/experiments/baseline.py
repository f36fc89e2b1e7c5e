"""The run that experiments are compared with: every knob at setting 0, under the controls and pins chosen so far."""

from __future__ import annotations

import dataclasses
from typing import Any

from samebits.analysis.findings import FirstDifference
from samebits.analysis.match import Difference
from samebits.experiments.suspects import Suspects
from samebits.experiments.trials import Divergence, Trial, Trials
from samebits.plan import STRICTLY, Plan
from samebits.sources.clock import Tick
from samebits.sources.given_seeds import GivenSeed
from samebits.sources.hashes import UsesHashes

#: A proof takes this many runs that agree: under the forced setting, or pinned where nothing can be forced.
AGREEING_RUNS = 3
#: Ops are recorded from this many steps before a difference on, or from the start if it comes early.
_STEPS_BEFORE, _EARLY = 8, 64
#: The controls that reach further than the user's own lines, for when those explain nothing.
_DEEPER = {"libraries", "hashes", "entropy", "native"}
#: If the program breaks under control, they are given up in this order.
_RISKIEST_FIRST = ("native", "pid", "libraries", "threads", "hashes", "clock", "entropy")


@dataclasses.dataclass
class Pin:
    """A source that cannot be forced, the line where it is pinned, and what the unpinned runs showed."""

    line: str
    #: That of the op which showed it.
    label: str
    first: FirstDifference


class Baseline:
    """It starts as the first run of the verdict."""

    def __init__(self, trials: Trials, divergence: Divergence, suspects: Suspects) -> None:
        self._trials, self._suspects = trials, suspects
        first = divergence.first
        tick = max(first.recording.facts(Tick), default=Tick(0, first.plan.inputs.tick)).seconds
        self._plan = first.plan.but(keep_files=False, leftovers=divergence.other.plan.start.leftovers, tick=tick)
        self._given_up: set[str] = set()
        self.control = suspects.controls() | ({"hashes"} if first.recording.facts(UsesHashes) else set())
        self.control |= _unsteady_seeds(first, divergence.other, is_alike=False)
        self.pins: list[Pin] = []
        self.trial = first
        #: How many runs, this one included, have agreed from start to end under the present pins.
        self.agreeing = 1
        #: The steps that experiments look at, and whether those may leave out the early ones.
        self.window: list[Any] | None = None
        self._may_skip = True

    def plan(self, **changes: Any) -> Plan:
        """Its plan, with these changes."""
        pinned = self._plan.but(control=sorted(self.control), deterministic=[pin.line for pin in self.pins])
        return pinned.but(**changes)

    @property
    def is_old(self) -> bool:
        """Whether the controls or the pins have changed since it was run."""
        return not _has_same_inputs(self.trial.plan, self.plan())

    @property
    def can_record_ops(self) -> bool:
        """Once that has broken a run, the search goes on without it, and finds origins but no ops."""
        whole = [trial.plan for trial in self._trials.all if not trial.broke]
        for trial in self._trials.all:
            if trial.plan.observe.ops and trial.broke:
                survives = not trial.plan.inputs.settings and any(_has_same_inputs(x, trial.plan) for x in whole)
                if survives or trial.recording.probe_fault():
                    return False
        return True

    def aim_at(self, divergence: Divergence) -> None:
        """Choose the steps that experiments look at."""
        step = divergence.step
        first = step - _STEPS_BEFORE if step > _EARLY and self._may_skip else 0
        self.window = [divergence.difference.lane, first, max(step + 1, _STEPS_BEFORE)]

    def look_further_back(self, divergence: Divergence) -> bool:
        """Stop skipping steps, if the op that is to blame may lie among them. Returns whether that changes anything."""
        if not (self.window and self.window[1]) or (divergence.located and divergence.located.is_source):
            return False
        self._may_skip = False
        return True

    def run_with_ops(self, up_to: Difference | None) -> Trial | None:
        """Or without, if they cannot be recorded. That renews it if it is old. None if the program fails pinned."""
        is_old = self.is_old
        if self.can_record_ops:
            plan = self.plan(ops=True, window=self.window)
            trial = self._trials.run(plan, "with every source pinned, recording ops", up_to=None if is_old else up_to)
            self._suspects.learn(trial.recording)
            if not trial.broke:
                if is_old:
                    self.trial, self.agreeing = trial, 1
                return trial
        if not is_old:
            return self._trials.run(self.plan(window=self.window), "with every source pinned", up_to=up_to)
        if not self.renew():
            return None
        return self.run_with_ops(up_to) if self.can_record_ops else self.trial

    def renew(self) -> bool:
        """Run it under the present controls and pins. Returns whether the program survives any of that."""
        while (trial := self._trials.run(self.plan(), "with every source pinned")).broke:
            if any(pin.line == STRICTLY for pin in self.pins):  # Some other op has no deterministic form.
                self.pins = [pin for pin in self.pins if pin.line != STRICTLY]
                continue
            in_order = (*_RISKIEST_FIRST, *sorted(self.control))
            risky = next((control for control in in_order if control in self.control), None)
            if risky is None:
                return False
            self.control.remove(risky)
            self._given_up.add(risky)
        self.trial, self.agreeing = trial, 1
        self._suspects.learn(trial.recording)
        return True

    def go_deeper(self) -> bool:
        """Extend control. Returns whether there was any left to take."""
        wanted = set(_DEEPER)
        for divergence in filter(None, (trial.divergence for trial in self._trials.all)):
            is_alike = divergence.first.plan.inputs == divergence.other.plan.inputs
            wanted |= _unsteady_seeds(divergence.first, divergence.other, is_alike=is_alike)
        missing = wanted - self.control - self._given_up
        self.control |= missing
        return bool(missing)

    def count_agreeing_runs(self) -> int:
        """Run it again, until enough agree for a proof or one does not."""
        while self.agreeing < AGREEING_RUNS:
            trial = self._trials.run(self.plan(), "with every source pinned again", self.trial)
            if trial.broke or trial.divergence:
                break
            self.agreeing += 1
        return self.agreeing


def _has_same_inputs(a: Plan, b: Plan) -> bool:
    return dataclasses.replace(a.inputs, tick=b.inputs.tick) == b.inputs


def _unsteady_seeds(first: Trial, other: Trial, *, is_alike: bool) -> set[str]:
    """The controls for the seeds that libraries gave differently in two runs.

    Unless the runs had the same inputs, a library may only have passed on a seed that some knob changed.
    """
    digests = {seed[:3]: seed.digest for seed in first.recording.facts(GivenSeed)}
    differing = [seed for seed in other.recording.facts(GivenSeed) if digests.get(seed[:3], seed.digest) != seed.digest]
    return {seed.control for seed in differing if is_alike or seed.reads_outside}
