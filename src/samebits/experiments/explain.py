"""Explains a divergence by experiment.

The *baseline* is a run with every knob at setting 0. If it repeats, any difference from it is the work of the knobs
that were turned, so a bisection finds one that is enough. That one stays pinned and the search starts again, until
turning all the others changes nothing. If the baseline does not repeat, something is at work that no knob reaches; the
ops of two such runs say what to pin next.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from samebits.analysis.compare import Difference
from samebits.analysis.describe import describe, describe_result, site_of
from samebits.analysis.findings import INCONCLUSIVE, Finding, Outcome
from samebits.analysis.locate import Located, locate
from samebits.experiments import attribute, hardware
from samebits.experiments.baseline import AGREEING_RUNS, Baseline, Pin
from samebits.experiments.breakdowns import breakdowns
from samebits.experiments.suspects import Family, Suspects, bisect, leak_of
from samebits.experiments.timings import is_timing, may_be_timing
from samebits.experiments.trials import Lab, Trial
from samebits.experiments.verdict import Divergence
from samebits.plan import EVERYWHERE, HASH_SEED, NO_BENCHMARK, Plan
from samebits.recording.events import COMPILED_REGION, Use
from samebits.recording.scratch import Recording

_MOST_ROUNDS = 40
_MORE_SETTINGS = 5


class Explainer:
    def __init__(self, lab: Lab, divergence: Divergence, outcome: Outcome) -> None:
        self._lab, self._divergence, self._outcome = lab, divergence, outcome
        self._other = divergence.other.plan.default
        self._suspects = Suspects()
        self._suspects.learn(divergence.first.recording)
        self._suspects.learn(divergence.other.recording)
        self._baseline = Baseline(lab, divergence, self._suspects)
        self._convictions: list[tuple[Finding, Difference, set[str]]] = []
        self._tried_pins: set[tuple[str, tuple[str, ...]]] = set()
        self._replayed: set[str] = set()
        #: Those that may be mere timings, which only an experiment that broke could have told.
        self._doubtful: list[Finding] = []
        #: A sentence for each result that turned out to be a timing.
        self.timings: list[str] = []

    def explain(self) -> None:
        """Add the findings to the outcome, and say which experiments broke."""
        outcome, earlier_trials = self._outcome, len(self._lab.trials)
        self._experiment()
        outcome.not_observed += breakdowns(self._lab, earlier_trials)
        if outcome.findings and all(finding in self._doubtful for finding in outcome.findings):
            who = "samebits itself failed in" if self._has_our_fault else "the program failed in"
            outcome.verdict = INCONCLUSIVE
            outcome.reason = f"what differs may be a mere timing, and {who} the experiment that would tell"

    @property
    def _has_our_fault(self) -> bool:
        return any(trial.recording.probe_fault() for trial in self._lab.trials)

    @property
    def _can_record_ops(self) -> bool:
        """Once that has broken a run, the search goes on without it, and finds origins but no ops."""
        broken = [trial for trial in self._lab.trials if trial.plan.ops and trial.broke]
        return not any(trial.recording.probe_fault() or not trial.plan.settings for trial in broken)

    def _run_pinned(self, horizon: Difference | None) -> Trial:
        """With every op recorded, if that can be done."""
        if self._can_record_ops:
            trial = self._lab.run(self._baseline.plan(ops=True), "recording every op", horizon=horizon)
            if not trial.broke:
                return trial
        return self._lab.run(self._baseline.plan(), "with every source pinned", horizon=horizon)

    def _experiment(self) -> None:
        if self._baseline.control and not self._baseline.renew():
            return self._give_up("the program fails when its sources are pinned")
        self._explain_all(None if self._baseline.control else self._divergence.difference)
        self._conclude_pins()
        if not self._has_explained and "threads" in self._baseline.control:
            self._free_the_threads()
        for _ in range(_MORE_SETTINGS if self._baseline.control - {"threads"} else 0):
            if not self._has_explained:  # A controlled value may fall the same way twice, as a coin does.
                self._other += 1
                self._explain_all(None)
        if not self._has_explained:
            self._give_up("no experiment brought the difference back")

    @property
    def _has_explained(self) -> bool:
        return bool(self._outcome.findings or self.timings)

    def _explain_all(self, horizon: Difference | None) -> None:
        for _ in range(_MOST_ROUNDS):
            horizon = horizon or self._remaining_difference()
            if horizon is None or not self._explain_one(horizon):
                return
            horizon = None
        self._outcome.not_observed.append(f"any further cause: the search stops after {_MOST_ROUNDS} rounds")

    def _turning(self, uses: list[Use], **changes: Any) -> Plan:
        return self._baseline.plan(settings={use.knob: self._other for use in uses}, **changes)

    def _remaining_difference(self) -> Difference | None:
        """Turn every knob that is not yet explained."""
        plan = self._baseline.plan(default=self._other, settings=dict.fromkeys(sorted(self._suspects.pinned), 0))
        trial = self._lab.run(plan, "looking for other causes", self._baseline.trial)
        self._suspects.learn(trial.recording)
        if trial.broke:
            self._outcome.not_observed.append("any further cause: the program failed when other sources were varied")
        elif trial.difference is None:
            self._baseline.agreeing += 1
        return trial.difference

    def _explain_one(self, horizon: Difference) -> bool:
        """Returns whether there is any point in looking again."""
        lab, pinned = self._lab, self._run_pinned(horizon)
        if lab.compare(self._baseline.trial, pinned) is not None:
            again = lab.run(pinned.plan, "recording every op again", pinned, horizon)
            if again.difference is not None:
                return self._steady(pinned, again, again.difference)
            # Recording ops may itself change bits. Without it, the baseline has to repeat.
            if (
                lab.run(self._baseline.plan(), "with every source pinned", self._baseline.trial, horizon).difference
                is not None
            ):
                return self._catch_in_the_act()
        return self._search(pinned, horizon)

    def _search(self, pinned: Trial, horizon: Difference) -> bool:
        recorded: dict[tuple[str, ...], Trial] = {}

        def record(uses: list[Use]) -> Trial:
            knobs = tuple(use.knob for use in uses)
            if knobs not in recorded:
                plan = self._turning(uses, ops=pinned.plan.ops)
                recorded[knobs] = self._lab.run(plan, f"varying only {attribute.name_of(uses)}", pinned, horizon)
            return recorded[knobs]

        def differs(uses: list[Use]) -> bool | None:
            if len(uses) == 1:  # If it is the culprit, this run will serve to locate the difference as well.
                trial = record(uses)
            else:
                trial = self._lab.run(
                    self._turning(uses), f"varying {attribute.name_of(uses)}", self._baseline.trial, horizon
                )
            return None if trial.broke else trial.difference is not None

        def start_over() -> bool:
            if pinned.plan.ops and not self._can_record_ops:
                return self._explain_one(horizon)
            return self._catch_in_the_act()

        family = bisect(self._suspects.families(), differs)
        if family is None:
            return start_over()
        if family[0].knob == HASH_SEED and self._baseline.go_deeper():
            return self._baseline.renew()
        line = bisect([[use] for use in family], differs)
        for culprits in [line, family] if line else [family]:
            turned = record(culprits)
            if turned.difference is not None:
                located = locate(pinned.recording, turned.recording, turned.difference) if pinned.plan.ops else None
                # A fault may fall in with a setting by luck, and few sources can change an op whose inputs are equal.
                if self._blame_hardware(pinned, turned, turned.difference, located):
                    return False
                if not self._repeats(turned, turned.difference, culprits):
                    break
                culprit = max(culprits, key=lambda use: use.odds)
                timing = is_timing(self._lab, culprit, self._baseline.trial, pinned, turned, lambda: record(family))
                if timing:
                    self._lab.judge.timings.add((turned.difference.result.kind, turned.difference.result.label))
                    self.timings.append(attribute.timing_note(turned.difference))
                else:
                    self._convict(culprit, family, pinned, turned, located, may_be_harmless=timing is None)
                return True
        return start_over()

    def _repeats(self, turned: Trial, difference: Difference, culprits: list[Use]) -> bool:
        """Whether enough runs with this setting have the very same value, which a race would not keep giving."""
        alike = [
            trial for trial in self._lab.trials if all(trial.plan.setting(use.knob) == self._other for use in culprits)
        ]
        purpose = f"varying only {attribute.name_of(culprits)} again"
        # Unless recording ops changed the bits, the repeats can do without it.
        plan = dataclasses.replace(
            turned.plan, ops=not any(t.repeats(difference) for t in alike if not t.plan.ops) and turned.plan.ops
        )
        missing = AGREEING_RUNS - sum(trial.repeats(difference) for trial in alike)
        return all(self._lab.run(plan, purpose, horizon=difference).repeats(difference) for _ in range(missing))

    def _convict(
        self,
        culprit: Use,
        family: Family,
        pinned: Trial,
        turned: Trial,
        located: Located | None,
        *,
        may_be_harmless: bool,
    ) -> None:
        difference = turned.difference
        assert difference is not None
        first = describe(self._lab, pinned, turned, difference, located)
        finding = attribute.forced(culprit, first, located, self._baseline.trial.recording, turned.recording)
        if may_be_harmless:
            evidence = f"{finding.evidence}; but without the ops, a timing that is only logged cannot be ruled out"
            self._doubtful.append(finding := dataclasses.replace(finding, proved=False, evidence=evidence))
        known = [(other.cause, other.origin, other.meaning) for other in self._outcome.findings]
        knobs = self._suspects.pin(culprit, family)
        if (finding.cause, finding.origin, finding.meaning) not in known:
            self._outcome.findings.append(finding)
            self._convictions.append((finding, difference, knobs))

    def _retract(self, recording: Recording, unstable: Difference) -> None:
        """A proof that rests on a result which has since differed by itself may have been luck."""
        since = recording.result(unstable.result.key)
        for conviction in list(self._convictions):
            finding, difference, knobs = conviction
            result = recording.result(difference.result.key)
            earlier = result.time < since.time if result and since else difference.result.step < unstable.result.step
            if not earlier:
                self._convictions.remove(conviction)
                self._outcome.findings.remove(finding)
                self._suspects.pinned -= knobs

    def _catch_in_the_act(self) -> bool:
        """The experiments contradict each other, so pinned runs must differ at least now and then."""
        first = self._run_pinned(None)
        for _ in range(0 if first.broke else AGREEING_RUNS):
            again = self._lab.run(first.plan, "recording every op again", first)
            if again.difference is not None:
                return self._steady(first, again, again.difference)
        if self._outcome.findings:
            self._outcome.not_observed.append("the cause of a further difference, which did not come back")
        return False

    def _steady(self, first: Trial, again: Trial, difference: Difference) -> bool:
        """Two runs with equal settings differ. Pin what their ops point to, or report what is known."""
        self._retract(first.recording, difference)
        located = locate(first.recording, again.recording, difference) if first.plan.ops else None
        if located is not None and located.same_arguments:
            line = str(site_of(located.op))
            failed = [pin for pin in self._baseline.pins if pin.located.op.label == located.op.label]
            self._baseline.pins = [pin for pin in self._baseline.pins if pin not in failed]
            if self._blame_hardware(first, again, difference, located):
                return False
            for choice in _pins_to_try(located, first.recording):
                if (line, choice) not in self._tried_pins:
                    self._tried_pins.add((line, choice))
                    described = failed[0].first if failed else describe(self._lab, first, again, difference, located)
                    self._baseline.pins += [Pin(each, located, described) for each in choice]
                    return self._baseline.renew()
        if self._baseline.go_deeper():
            return self._baseline.renew()
        described = describe(self._lab, first, again, difference, located)
        self._outcome.findings.append(attribute.unforced(described, located, first.recording, again.recording))
        self._outcome.not_observed.append(f"any other cause from step {described.step} on, which that one hides")
        self._lab.judge.unstable_from = difference.result.step
        return difference.result.step > 0 and self._baseline.renew()

    def _blame_hardware(self, first: Trial, other: Trial, difference: Difference, located: Located | None) -> bool:
        if located is None or not located.same_arguments or located.op.op == COMPILED_REGION:
            return False
        if located.op.label in self._replayed:
            return False
        self._replayed.add(located.op.label)
        described = functools.partial(describe, self._lab, first, other, difference, located)
        if fault := hardware.fault_at(self._lab, [first.plan, other.plan], located, difference, described):
            self._outcome.findings.append(fault)
            self._outcome.not_observed.append("any other cause, since no run on this machine can be trusted")
            self._lab.judge.unstable_from = 0
        return fault is not None

    def _conclude_pins(self) -> None:
        comparable = self._lab.judge.unstable_from
        for pin in self._baseline.pins:
            is_comparable = comparable is None or comparable > (pin.first.step or 0)
            agreeing = self._baseline.count_agreeing_runs() if is_comparable else 0
            proved = agreeing >= AGREEING_RUNS
            if pin.line == NO_BENCHMARK:
                finding = attribute.autotuning(pin.first, self._baseline.trial.recording, agreeing, proved=proved)
            else:
                finding = attribute.reduction(pin.first, pin.line, agreeing, proved=proved)
            self._outcome.findings.append(finding)

    def _free_the_threads(self) -> None:
        """Neither forced schedule shows a race that needs a switch in mid-statement. Free threads may."""
        lab = self._lab
        free = self._baseline.plan(control=sorted(self._baseline.control - {"threads"}), ops=self._can_record_ops)
        first = lab.run(free, "with only threads left free")
        for _ in range(0 if first.broke else AGREEING_RUNS):
            again = lab.run(free, "with only threads left free", first)
            if again.difference is not None:
                located = locate(first.recording, again.recording, again.difference) if free.ops else None
                described = describe(lab, first, again, again.difference, located)
                threads = next(use for use in first.recording.uses() if leak_of(use).control == "threads")
                finding = attribute.forced(threads, described, located, self._baseline.trial.recording, again.recording)
                agreeing = self._baseline.count_agreeing_runs()
                return self._outcome.findings.append(attribute.by_counts(finding, agreeing, agreeing >= AGREEING_RUNS))

    def _give_up(self, why: str) -> None:
        first, other = self._divergence.first.recording, self._divergence.other.recording
        described = describe_result(self._divergence.difference, first, other)
        finding = attribute.unexplained(described, why, first)
        if self._has_our_fault:
            finding = attribute.not_looked_into(described)
            if may_be_timing(self._divergence.difference, self._divergence.first):
                self._doubtful.append(finding)
        self._outcome.findings.append(finding)


def _pins_to_try(located: Located, recording: Recording) -> list[tuple[str, ...]]:
    """One switch at a time, the narrowest first, and then both. Of PyTorch's own ops, only convolutions are timed."""
    op = located.op
    is_reachable = op.file is not None and op.op != COMPILED_REGION
    switches: list[tuple[str, ...]] = [(each,) for each in [str(site_of(op))] * is_reachable + [EVERYWHERE]]
    if recording.facts("benchmark") and ("conv" in op.op or not op.op.startswith("aten.")):
        return [(NO_BENCHMARK,), *switches, *((NO_BENCHMARK, *each) for each in switches)]
    return switches
