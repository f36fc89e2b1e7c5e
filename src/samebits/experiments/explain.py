"""Explains a divergence by experiment.

The *baseline* is a run with every knob at setting 0. If it repeats, any difference from it is the work of the knobs
that were turned. A run with all of them turned shows where the difference enters, and so which knob to try first;
failing that, a bisection finds one that is enough. That one stays pinned and the search starts again, until turning all
the others changes nothing. If the baseline does not repeat, something is at work that no knob reaches; the ops of two
such runs say what to pin next.
"""

from __future__ import annotations

from collections.abc import Callable

from samebits.analysis.findings import Finding, Outcome, at_site
from samebits.analysis.match import Difference
from samebits.causes import CLOCK, UNKNOWN
from samebits.experiments import attribute, hardware, library_pins, noise, proofs
from samebits.experiments.baseline import AGREEING_RUNS, Baseline
from samebits.experiments.breakdowns import breakdowns
from samebits.experiments.lines import first_differing_line, heaviest_line
from samebits.experiments.op_pins import OpPins, may_be_timed
from samebits.experiments.ranking import Clues
from samebits.experiments.suspects import Group, Suspects, find_culprits
from samebits.experiments.trials import Divergence, Trial, Trials
from samebits.outputs.matching import Stance
from samebits.plan import HASH_SEED, NO_BENCHMARK, Plan
from samebits.recording.facts import DIRECT, Use
from samebits.recording.model import COMPILED_REGION
from samebits.recording.scratch import ScratchRecording

_MOST_ROUNDS = 40
_MORE_SETTINGS = 5
_MOST_NAMED = 3


def news_of(finding: Finding) -> str:
    """One line, for the moment at which it is made."""
    return f"found {finding.cause.name}{at_site(finding.origin)}, {'proved' if finding.proved else 'not proved'}"


class Explainer:
    """Starts from two runs of the verdict that differ."""

    def __init__(self, trials: Trials, divergence: Divergence, outcome: Outcome, tell: Callable[[str], None]) -> None:
        self._trials, self._divergence, self._outcome, self._tell = trials, divergence, outcome, tell
        self._other = divergence.other.plan.inputs.default
        self._suspects = Suspects()
        self._suspects.learn(divergence.first.recording)
        self._suspects.learn(divergence.other.recording)
        self._baseline = Baseline(trials, divergence, self._suspects)
        self._convictions: list[tuple[Finding, Difference, set[str]]] = []
        self._op_pins = OpPins(trials, self._baseline)
        self._replayed: set[str] = set()
        #: The difference that is being explained.
        self._open: Divergence | None = divergence
        #: A run with the ops before it that is known to repeat, and the knobs that are likeliest to be at fault.
        self._pinned: Trial | None = None
        self._likeliest: list[Use] = []
        self._earlier_trials = len(trials.all)

    def explain(self) -> None:
        """Add the findings to the outcome, and say which experiments broke."""
        first = self._trials.describe(self._divergence, with_size=False)
        self._tell(f"diverges at step {first.step}, in {first.result}; looking for the cause")
        self._experiment()
        self._open = None
        self._outcome.not_observed += breakdowns(self._trials, self._earlier_trials)

    def stop(self, why: str, fix: str) -> None:
        """Report what is known of the difference that has no cause yet."""
        if divergence := self._open or (None if self._outcome.findings else self._divergence):
            first, names = self._trials.describe(divergence, with_size=False), self._likeliest[:_MOST_NAMED]
            evidence = "; ".join(attribute.name_of([use]) for use in names)
            evidence = f"{why}; the likeliest suspects were {evidence}" if names else why
            meaning = "the runs differ, and the search for the cause did not end"
            self._outcome.findings.append(Finding(UNKNOWN, False, None, meaning, evidence, fix, first))

    def _add(self, finding: Finding) -> None:
        self._outcome.findings.append(finding)
        self._tell(news_of(finding))

    def _experiment(self) -> None:
        if not self._suspects.has_direct_one():
            self._baseline.go_deeper()
        self._explain_all()
        if self._baseline.is_old:
            if not self._outcome.findings:
                self._give_up("the program fails when its sources are pinned")
            return
        for finding in self._op_pins.findings():
            self._add(finding)
        if not self._outcome.findings and "threads" in self._baseline.control:
            self._free_the_threads()
        for _ in range(_MORE_SETTINGS):  # A controlled value may fall the same way twice, as a coin does.
            if not self._outcome.findings and self._baseline.control - {"threads"}:
                self._other += 1
                self._explain_all()
        if not self._outcome.findings:
            self._give_up("no experiment brought the difference back")

    def _explain_all(self) -> None:
        for _ in range(_MOST_ROUNDS):
            if self._open is None:
                self._open = self._turn_the_others(self._baseline.trial, "looking for other causes").divergence
                self._pinned, self._likeliest = None, []
            if self._open is None or not self._explain_one(self._open):
                self._open = None
                return
        self._outcome.not_observed.append(f"any further cause: the search stops after {_MOST_ROUNDS} rounds")

    def _turned(self) -> Plan:
        """With every knob turned that is not yet explained."""
        return self._baseline.plan(default=self._other, settings=dict.fromkeys(sorted(self._suspects.pinned), 0))

    def _turn_the_others(self, reference: Trial, purpose: str, up_to: Difference | None = None) -> Trial:
        trials, observe = self._trials, reference.plan.observe
        window = observe.window if observe.ops else self._baseline.window
        plan = self._turned().but(ops=observe.ops, window=window)
        if up_to is None:
            trial = noise.sort_out(trials, trials.run(plan, purpose, reference, stance=Stance.DOUBTING))
        else:
            trial = trials.run(plan, purpose, reference, up_to)
        self._suspects.learn(trial.recording)
        if trial.broke:
            self._outcome.not_observed.append("any further cause: the program failed when other sources were varied")
        elif trial.divergence is None and up_to is None:
            self._baseline.agreeing += 1
        return trial

    def _explain_one(self, seen: Divergence) -> bool:
        """Returns whether there is any point in looking again."""
        trials, baseline, up_to = self._trials, self._baseline, seen.difference
        is_new = self._pinned is None
        if (pinned := self._pinned) is None:
            baseline.aim_at(seen)
            if (pinned := self._baseline.run_with_ops(up_to)) is None:
                return False
            is_whole = pinned is baseline.trial
            if baseline.pins or not pinned.repeats(up_to.swapped()):
                again = trials.run(pinned.plan, "with every source pinned again", pinned, None if is_whole else up_to)
                if again.divergence:
                    return self._steady(again.divergence)
                baseline.agreeing += is_whole and not again.broke
                # Recording ops may itself change bits. Without it, the baseline has to repeat.
                if not is_whole and trials.run(baseline.plan(), "without ops", baseline.trial, up_to).divergence:
                    return self._catch_in_the_act()
        is_whole = pinned is baseline.trial
        turned = self._turn_the_others(pinned, "with every source varied", None if is_whole else up_to)
        if (divergence := turned.divergence) is None:
            self._open = self._pinned = None
            if is_whole and not turned.broke:
                return False
            return self._catch_in_the_act() if is_new else True
        self._open, self._pinned = divergence, pinned
        if divergence.is_out_of_sight:
            self._pinned = None
            return True
        return self._search(pinned, divergence)

    def _search(self, pinned: Trial, all_turned: Divergence) -> bool:
        trials, up_to, located = self._trials, all_turned.difference, all_turned.located
        recorded: dict[tuple[str, ...], Trial] = {}

        def run(uses: list[Use]) -> Trial:
            knobs = tuple(use.knob for use in uses)
            if knobs not in recorded:
                plan = pinned.plan.but(settings=dict.fromkeys(knobs, self._other))
                purpose = f"varying {'' if uses[1:] else 'only '}{attribute.name_of(uses)}"
                recorded[knobs] = trials.run(plan, purpose, pinned, up_to)
            return recorded[knobs]

        def start_over() -> bool:
            self._pinned = None
            return (pinned.plan.observe.ops and not self._baseline.can_record_ops) or self._catch_in_the_act()

        if located and located.same_arguments:  # Few sources can change an op whose inputs are equal.
            if self._blame_hardware(all_turned):
                return False
            has_failed_pin = any(pin.label == located.op.label for pin in self._baseline.pins)
            if self._op_pins.try_next(all_turned) or has_failed_pin:
                self._pinned = None
                return True
            if unstable := proofs.repeat_until_it_differs(trials, pinned, up_to=up_to):
                return self._steady(unstable)
        clues = Clues(all_turned, needs_control=not self._divergence.other.repeats(up_to))
        groups = self._suspects.groups(clues.weigh)
        self._likeliest = [max(group, key=lambda use: use.weight) for group in groups]
        found = find_culprits(groups, run, lambda trial: trial.repeats(up_to))
        if found is None:
            return start_over()
        group, line = found
        if group[0].knob == HASH_SEED and self._baseline.go_deeper():
            self._pinned = None
            return True
        for culprits in [line, group] if line else [group]:
            if divergence := run(culprits).divergence:
                # A fault may fall in with a setting by luck.
                if self._blame_hardware(divergence):
                    return False
                culprit = max(map(self._suspects.as_reported, culprits), key=lambda use: use.weight)
                if not proofs.repeats(trials, divergence, culprits):
                    break
                is_plausible = culprit.weight >= DIRECT or clues.points_to(culprit)
                if not is_plausible and not proofs.alternates(trials, divergence):
                    break
                self._convict(culprit, group, divergence)
                if divergence.other.repeats(up_to):  # It accounts for all that differs there.
                    self._open = None
                return True
        return start_over()

    def _forced(self, culprit: Use, divergence: Divergence) -> Finding:
        return attribute.forced(culprit, self._trials.describe(divergence), divergence, self._baseline.trial.recording)

    def _convict(self, culprit: Use, group: Group, divergence: Divergence) -> None:
        finding = self._forced(culprit, divergence)
        known = [
            other for other in self._outcome.findings if (other.cause, other.origin) == (finding.cause, finding.origin)
        ]
        knobs = self._suspects.pin(culprit, group)
        # The moment and the pace are two sides of one reading.
        if not any(other.meaning == finding.meaning or other.cause == CLOCK for other in known):
            self._add(finding)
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
                self._tell(f"withdrawn, since pinned runs differ too: {finding.cause.name}{at_site(finding.origin)}")

    def _catch_in_the_act(self) -> bool:
        """The experiments contradict each other, so pinned runs must differ at least now and then."""
        pinned = self._baseline.run_with_ops(None)
        if pinned and (divergence := proofs.repeat_until_it_differs(self._trials, pinned)):
            return self._steady(divergence)
        if self._outcome.findings:
            self._outcome.not_observed.append("the cause of a further difference, which did not come back")
        return False

    def _steady(self, divergence: Divergence) -> bool:
        """Two runs with equal settings differ. Pin what their ops point to, or report what is known."""
        self._retract(divergence.first.recording, divergence.difference)
        seen, self._open, self._pinned = self._open, divergence, None
        if divergence.is_out_of_sight:
            return True
        if divergence.located and divergence.located.same_arguments:
            if self._blame_hardware(divergence):
                return False
            if self._op_pins.try_next(divergence):
                return True
        if self._baseline.go_deeper() or self._baseline.look_further_back(divergence):
            return True
        described = self._trials.describe(divergence)
        self._add(
            library_pins.try_pins(self._trials, attribute.unforced(described, divergence), divergence, self._turned())
        )
        self._outcome.not_observed.append(f"any other cause from step {described.step} on, which that one hides")
        self._trials.tolerance.unstable_from = divergence.difference.step
        self._open = seen
        has_earlier_cause = seen is not None and seen.difference.step < divergence.difference.step
        return (not self._baseline.is_old or self._baseline.renew()) and has_earlier_cause

    def _blame_hardware(self, divergence: Divergence) -> bool:
        located = divergence.located
        if located is None or not located.same_arguments or located.op.name == COMPILED_REGION:
            return False
        # cuDNN keeps its choice for the life of a process, so all replays there agree, as after a passing fault.
        is_timed = NO_BENCHMARK not in divergence.first.plan.inputs.deterministic
        if located.op.label in self._replayed or (is_timed and may_be_timed(located.op, divergence.first.recording)):
            return False
        self._replayed.add(located.op.label)
        if fault := hardware.fault_at(self._trials, divergence):
            self._add(fault)
            why = "since no run on this machine can be trusted" if fault.cause == hardware.FAULT else "which that hides"
            self._outcome.not_observed.append(f"any other cause, {why}")
            self._trials.tolerance.unstable_from = 0
        return fault is not None

    def _free_the_threads(self) -> None:
        """Neither forced schedule shows a race that needs a switch in mid-statement. Free threads may."""
        free = self._baseline.plan(
            control=sorted(self._baseline.control - {"threads"}), ops=self._baseline.can_record_ops
        )
        first = self._trials.run(free, purpose := "with only threads left free")
        if divergence := proofs.repeat_until_it_differs(self._trials, first, purpose):
            threads = next(use for use in first.recording.uses() if use.source.control == "threads")
            finding = self._forced(threads, divergence)
            agreeing = self._baseline.count_agreeing_runs()
            self._add(attribute.by_counts(finding, agreeing, agreeing >= AGREEING_RUNS))

    def _give_up(self, why: str) -> None:
        described = self._trials.describe(self._divergence)
        traced = [trial for trial in self._trials.all if trial.plan.observe.ops and not trial.broke]
        lines = (first_differing_line(trial.divergence) for trial in traced if trial.divergence)
        line = next(filter(None, lines), None) or (heaviest_line(traced[0], described.site) if traced else None)
        finding = attribute.unexplained(described, why, self._divergence.first.recording, line)
        if any(trial.recording.probe_fault() for trial in self._trials.all):
            finding = attribute.not_looked_into(described)
        self._add(finding)
