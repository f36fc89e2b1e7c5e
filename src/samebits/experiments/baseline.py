"""The run that experiments are compared with: every knob at setting 0, under the controls and pins chosen so far."""

from __future__ import annotations

import dataclasses
from typing import Any

from samebits.analysis.findings import FirstDifference
from samebits.analysis.locate import Located
from samebits.experiments.suspects import Suspects
from samebits.experiments.trials import Lab
from samebits.experiments.verdict import Divergence
from samebits.plan import Plan

#: A proof takes this many runs that agree: under the forced setting, or pinned where nothing can be forced.
AGREEING_RUNS = 3
#: The controls that reach further than the user's own lines, for when those explain nothing.
_DEEPER = {"libraries", "hashes", "entropy"}
#: If the program breaks under control, they are given up in this order.
_RISKIEST_FIRST = ("pid", "libraries", "threads", "hashes", "clock", "entropy")


@dataclasses.dataclass
class Pin:
    """A source that cannot be forced, the line where it is pinned, and what the unpinned runs showed."""

    line: str
    located: Located
    first: FirstDifference


class Baseline:
    def __init__(self, lab: Lab, divergence: Divergence, suspects: Suspects) -> None:
        self._lab, self._suspects = lab, suspects
        first = divergence.first
        ticks = [fact.value for fact in first.recording.facts("tick")]
        self._plan = dataclasses.replace(
            first.plan, keep_files=False, leftovers=divergence.other.plan.leftovers, tick=max(ticks or [[0, 0.001]])[1]
        )
        self._given_up: set[str] = set()
        self.control = suspects.controls() | {fact.value for fact in first.recording.facts("control")}
        self.pins: list[Pin] = []
        self.trial = first
        #: How many runs, this one included, have agreed from start to end under the present pins.
        self.agreeing = 1

    def plan(self, **changes: Any) -> Plan:
        lines = [pin.line for pin in self.pins]
        pinned = dataclasses.replace(self._plan, control=sorted(self.control), deterministic=lines)
        return dataclasses.replace(pinned, **changes)

    def renew(self) -> bool:
        """Run it under the present controls and pins. Returns whether the program survives any of that."""
        while (trial := self._lab.run(self.plan(), "with every source pinned")).broke:
            risky = next((control for control in _RISKIEST_FIRST if control in self.control), None)
            if risky is None:
                return False
            self.control.remove(risky)
            self._given_up.add(risky)
        self.trial, self.agreeing = trial, 1
        self._suspects.learn(trial.recording)
        return True

    def go_deeper(self) -> bool:
        """Extend control. Returns whether there was any left to take."""
        missing = _DEEPER - self.control - self._given_up
        self.control |= missing
        return bool(missing)

    def count_agreeing_runs(self) -> int:
        while self.agreeing < AGREEING_RUNS:
            trial = self._lab.run(self.plan(), "with every source pinned again", self.trial)
            if trial.broke or trial.difference is not None:
                break
            self.agreeing += 1
        return self.agreeing
