"""Explains a divergence by experiment.

The *baseline* is a run with every knob at setting 0. If it repeats, any difference from it is the work of the knobs
that were turned, so a bisection finds one that is enough. That one stays pinned and the search starts again, until
turning all the others changes nothing. If the baseline does not repeat, something is at work that no knob reaches; the
ops of two such runs say what to pin next.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from samebits.analysis.findings import INCONCLUSIVE, Finding, Outcome
from samebits.analysis.match import Difference
from samebits.experiments import attribute, hardware
from samebits.experiments.baseline import AGREEING_RUNS, Baseline, Pin
from samebits.experiments.breakdowns import breakdowns
from samebits.experiments.suspects import Group, Suspects, bisect
from samebits.experiments.timings import is_timing, may_be_timing
from samebits.experiments.trials import Divergence, Trial, Trials
from samebits.plan import EVERYWHERE, HASH_SEED, NO_BENCHMARK, Plan
from samebits.recording.facts import Use
from samebits.recording.model import COMPILED_REGION, Op
from samebits.recording.scratch import ScratchRecording
from samebits.sources.reductions import Benchmark

_MOST_ROUNDS = 40
_MORE_SETTINGS = 5


class Explainer:
    """Starts from two runs of the verdict that differ."""

    def __init__(self, trials: Trials, divergence: Divergence, outcome: Outcome) -> None:
        self._trials, self._divergence, self._outcome = trials, divergence, outcome
        self._other = divergence.other.plan.inputs.default
        self._suspects = Suspects()
        self._suspects.learn(divergence.first.recording)
        self._suspects.learn(divergence.other.recording)
        self._baseline = Baseline(trials, divergence, self._suspects)
        self._convictions: list[tuple[Finding, Difference, set[str]]] = []
        self._tried_pins: set[tuple[str, tuple[str, ...]]] = set()
        self._replayed: set[str] = set()
        #: Those that may be mere timings, which only an experiment that broke could have told.
        self._doubtful: list[Finding] = []
        #: A sentence for each result that turned out to be a timing.
        self.timings: list[str] = []

    def explain(self) -> None:
        """Add the findings to the outcome, and say which experiments broke."""
        outcome, earlier_trials = self._outcome, len(self._trials.all)
        self._experiment()
        outcome.not_observed += breakdowns(self._trials, earlier_trials)
        if outcome.findings and all(finding in self._doubtful for finding in outcome.findings):
            who = "samebits itself failed in" if self._has_our_fault else "the program failed in"
            outcome.verdict = INCONCLUSIVE
            outcome.reason = f"what differs may be a mere timing, and {who} the experiment that would tell"

    @property
    def _has_our_fault(self) -> bool:
        return any(trial.recording.probe_fault() for trial in self._trials.all)

    @property
    def _can_record_ops(self) -> bool:
        """Once that has broken a run, the search goes on without it, and finds origins but no ops."""
        broken = [trial for trial in self._trials.all if trial.plan.observe.ops and trial.broke]
        return not any(trial.recording.probe_fault() or not trial.plan.inputs.settings for trial in broken)

    def _run_pinned(self, up_to: Difference | None) -> Trial:
        """With every op recorded, if that can be done."""
        if self._can_record_ops:
            trial = self._trials.run(self._baseline.plan(ops=True), "recording every op", up_to=up_to)
            if not trial.broke:
                return trial
        return self._trials.run(self._baseline.plan(), "with every source pinned", up_to=up_to)

    def _experiment(self) -> None:
        if self._baseline.control and not self._baseline.renew():
            return self._give_up("the program fails when its sources are pinned")
        self._explain_all(None if self._baseline.control else self._divergence.difference)
        self._conclude_pins()
        if not self._has_explained and "threads" in self._baseline.control:
            self._free_the_threads()
        for _ in range(_MORE_SETTINGS):  # A controlled value may fall the same way twice, as a coin does.
            if not self._has_explained and self._baseline.control - {"threads"}:
                self._other += 1
                self._explain_all(None)
        if not self._has_explained:
            self._give_up("no experiment brought the difference back")

    @property
    def _has_explained(self) -> bool:
        return bool(self._outcome.findings or self.timings)

    def _explain_all(self, up_to: Difference | None) -> None:
        for _ in range(_MOST_ROUNDS):
            up_to = up_to or self._remaining_difference()
            if up_to is None or not self._explain_one(up_to):
                return
            up_to = None
        self._outcome.not_observed.append(f"any further cause: the search stops after {_MOST_ROUNDS} rounds")

    def _turning(self, uses: list[Use], **changes: Any) -> Plan:
        return self._baseline.plan(settings={use.knob: self._other for use in uses}, **changes)

    def _remaining_difference(self) -> Difference | None:
        """Turn every knob that is not yet explained."""
        plan = self._baseline.plan(default=self._other, settings=dict.fromkeys(sorted(self._suspects.pinned), 0))
        trial = self._trials.run(plan, "looking for other causes", self._baseline.trial)
        self._suspects.learn(trial.recording)
        if trial.broke:
            self._outcome.not_observed.append("any further cause: the program failed when other sources were varied")
        elif trial.difference is None:
            self._baseline.agreeing += 1
        return trial.difference

    def _explain_one(self, up_to: Difference) -> bool:
        """Returns whether there is any point in looking again."""
        trials, pinned = self._trials, self._run_pinned(up_to)
        if trials.compare(self._baseline.trial, pinned):
            if divergence := trials.run(pinned.plan, "recording every op again", pinned, up_to).divergence:
                return self._steady(divergence)
            # Recording ops may itself change bits. Without it, the baseline has to repeat.
            if trials.run(self._baseline.plan(), "with every source pinned", self._baseline.trial, up_to).divergence:
                return self._catch_in_the_act()
        return self._search(pinned, up_to)

    def _search(self, pinned: Trial, up_to: Difference) -> bool:
        trials, has_ops = self._trials, pinned.plan.observe.ops
        recorded: dict[tuple[str, ...], Trial] = {}

        def record(uses: list[Use]) -> Trial:
            knobs = tuple(use.knob for use in uses)
            if knobs not in recorded:
                plan = self._turning(uses, ops=has_ops)
                recorded[knobs] = trials.run(plan, f"varying only {attribute.name_of(uses)}", pinned, up_to)
            return recorded[knobs]

        def run(uses: list[Use]) -> Trial:
            if len(uses) == 1:  # If it is the culprit, this run will serve to locate the difference as well.
                return record(uses)
            return trials.run(self._turning(uses), f"varying {attribute.name_of(uses)}", self._baseline.trial, up_to)

        def start_over() -> bool:
            if has_ops and not self._can_record_ops:
                return self._explain_one(up_to)
            return self._catch_in_the_act()

        group = bisect(self._suspects.groups(), run)
        if group is None:
            return start_over()
        if group[0].knob == HASH_SEED and self._baseline.go_deeper():
            return self._baseline.renew()
        line = bisect([[use] for use in group], run)
        for culprits in [line, group] if line else [group]:
            if divergence := record(culprits).divergence:
                # A fault may fall in with a setting by luck, and few sources can change an op whose inputs are equal.
                if self._blame_hardware(divergence):
                    return False
                if not self._repeats(divergence, culprits):
                    break
                culprit, result = max(culprits, key=lambda use: use.weight), divergence.difference.result
                timing = is_timing(trials, culprit, self._baseline.trial, divergence, lambda: record(group))
                if timing:
                    trials.tolerance.timings.add((result.kind, result.label))
                    self.timings.append(attribute.timing_note(divergence.difference))
                else:
                    self._convict(culprit, group, divergence, may_be_harmless=timing is None)
                return True
        return start_over()

    def _repeats(self, divergence: Divergence, culprits: list[Use]) -> bool:
        """Whether enough runs with this setting have the very same value, which a race would not keep giving."""
        plan, difference = divergence.other.plan, divergence.difference
        alike = [x for x in self._trials.all if all(x.plan.setting(use.knob) == self._other for use in culprits)]
        agreeing = [trial for trial in alike if trial.repeats(difference)]
        if not all(trial.plan.observe.ops for trial in agreeing):  # Then recording ops changes no bit.
            plan = plan.but(ops=False)
        purpose, missing = f"varying only {attribute.name_of(culprits)} again", AGREEING_RUNS - len(agreeing)
        return all(self._trials.run(plan, purpose, up_to=difference).repeats(difference) for _ in range(missing))

    def _forced(self, culprit: Use, divergence: Divergence) -> Finding:
        return attribute.forced(culprit, self._trials.describe(divergence), divergence, self._baseline.trial.recording)

    def _convict(self, culprit: Use, group: Group, divergence: Divergence, *, may_be_harmless: bool) -> None:
        finding = self._forced(culprit, divergence)
        if may_be_harmless:
            evidence = f"{finding.evidence}; but without the ops, a timing that is only logged cannot be ruled out"
            self._doubtful.append(finding := dataclasses.replace(finding, proved=False, evidence=evidence))
        known = [(other.cause, other.origin, other.meaning) for other in self._outcome.findings]
        knobs = self._suspects.pin(culprit, group)
        if (finding.cause, finding.origin, finding.meaning) not in known:
            self._outcome.findings.append(finding)
            self._convictions.append((finding, divergence.difference, knobs))

    def _retract(self, recording: ScratchRecording, unstable: Difference) -> None:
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
        if divergence := self._repeat_until_it_differs(self._run_pinned(None), "recording every op again"):
            return self._steady(divergence)
        if self._outcome.findings:
            self._outcome.not_observed.append("the cause of a further difference, which did not come back")
        return False

    def _repeat_until_it_differs(self, first: Trial, purpose: str) -> Divergence | None:
        if first.broke:
            return None
        repeats = (self._trials.run(first.plan, purpose, first).divergence for _ in range(AGREEING_RUNS))
        return next(filter(None, repeats), None)

    def _steady(self, divergence: Divergence) -> bool:
        """Two runs with equal settings differ. Pin what their ops point to, or report what is known."""
        self._retract(divergence.first.recording, divergence.difference)
        if (located := divergence.located) and located.same_arguments:
            line = str(located.op.site)
            failed = [pin for pin in self._baseline.pins if pin.label == located.op.label]
            self._baseline.pins = [pin for pin in self._baseline.pins if pin not in failed]
            if self._blame_hardware(divergence):
                return False
            for choice in _pins_to_try(located.op, divergence.first.recording):
                if (line, choice) not in self._tried_pins:
                    self._tried_pins.add((line, choice))
                    described = failed[0].first if failed else self._trials.describe(divergence)
                    self._baseline.pins += [Pin(each, located.op.label, described) for each in choice]
                    return self._baseline.renew()
        if self._baseline.go_deeper():
            return self._baseline.renew()
        described = self._trials.describe(divergence)
        self._outcome.findings.append(attribute.unforced(described, divergence))
        self._outcome.not_observed.append(f"any other cause from step {described.step} on, which that one hides")
        self._trials.tolerance.unstable_from = divergence.difference.step
        return divergence.difference.step > 0 and self._baseline.renew()

    def _blame_hardware(self, divergence: Divergence) -> bool:
        located = divergence.located
        if located is None or not located.same_arguments or located.op.name == COMPILED_REGION:
            return False
        if located.op.label in self._replayed:
            return False
        self._replayed.add(located.op.label)
        if fault := hardware.fault_at(self._trials, divergence):
            self._outcome.findings.append(fault)
            self._outcome.not_observed.append("any other cause, since no run on this machine can be trusted")
            self._trials.tolerance.unstable_from = 0
        return fault is not None

    def _conclude_pins(self) -> None:
        comparable = self._trials.tolerance.unstable_from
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
        free = self._baseline.plan(control=sorted(self._baseline.control - {"threads"}), ops=self._can_record_ops)
        first = self._trials.run(free, purpose := "with only threads left free")
        if divergence := self._repeat_until_it_differs(first, purpose):
            threads = next(use for use in first.recording.uses() if use.source.control == "threads")
            finding = self._forced(threads, divergence)
            agreeing = self._baseline.count_agreeing_runs()
            self._outcome.findings.append(attribute.by_counts(finding, agreeing, agreeing >= AGREEING_RUNS))

    def _give_up(self, why: str) -> None:
        described = self._trials.describe(self._divergence)
        finding = attribute.unexplained(described, why, self._divergence.first.recording)
        if self._has_our_fault:
            finding = attribute.not_looked_into(described)
            if may_be_timing(self._divergence.difference, self._divergence.first):
                self._doubtful.append(finding)
        self._outcome.findings.append(finding)


def _pins_to_try(op: Op, recording: ScratchRecording) -> list[tuple[str, ...]]:
    """One switch at a time, the narrowest first, and then both. Of PyTorch's own ops, only convolutions are timed."""
    switches: list[tuple[str, ...]] = [(EVERYWHERE,)]
    if op.site is not None and op.name != COMPILED_REGION:
        switches.insert(0, (str(op.site),))
    if recording.facts(Benchmark) and ("conv" in op.name or not op.name.startswith("aten.")):
        return [(NO_BENCHMARK,), *switches, *((NO_BENCHMARK, *each) for each in switches)]
    return switches
