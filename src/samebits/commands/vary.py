"""`check --vary`: once the control runs agree, change one condition at a time."""

from __future__ import annotations

import dataclasses
from typing import Any

from samebits.analysis.compare import Difference
from samebits.analysis.describe import describe, describe_result, site_of
from samebits.analysis.findings import DIVERGES, INCONCLUSIVE, NOT_TESTED, REPRODUCIBLE, AxisVerdict, Finding, Outcome
from samebits.analysis.locate import Located, first_differing_draw, locate
from samebits.axes.batch.experiment import vary_batch
from samebits.axes.resume.experiment import vary_resume
from samebits.axes.world_size.experiment import vary_world_size
from samebits.experiments import attribute
from samebits.experiments.baseline import AGREEING_RUNS
from samebits.experiments.breakdowns import breakdowns
from samebits.experiments.suspects import Suspects, bisect, leak_of
from samebits.experiments.trials import Lab, Trial
from samebits.experiments.variants import CannotVary, Variant, insist_on_usable, variants
from samebits.plan import BATCH, ENVIRONMENT, RESUME, THREADS, WORKERS, WORLD_SIZE, Plan
from samebits.recording.events import Use

CONTROL = "control"
#: One thread, or no vector instructions, may take this many times as long as the control, and a minute more.
_PATIENCE = 100
_MOST_LINES = 10


def vary(lab: Lab, axes: list[str], resume_arguments: list[str], outcome: Outcome) -> None:
    outcome.axes.append(AxisVerdict(CONTROL, outcome.verdict, "nothing changed"))
    if outcome.verdict != REPRODUCIBLE or lab.control is None:
        outcome.axes += [AxisVerdict(axis, NOT_TESTED, "the control must be reproducible first") for axis in axes]
        return
    lab.patience = 60 + _PATIENCE * lab.control.recording.ending.seconds
    our_fault = None
    for axis in axes:
        before, earlier_trials = len(outcome.findings), len(lab.trials)
        try:
            if axis == RESUME:
                detail = vary_resume(lab, lab.control, resume_arguments, outcome)
            elif axis in (BATCH, WORLD_SIZE):
                detail = (vary_batch if axis == BATCH else vary_world_size)(lab, lab.control, outcome)
            else:
                detail = _vary(lab, lab.control, axis, outcome)
        except CannotVary as reason:
            outcome.axes.append(AxisVerdict(axis, NOT_TESTED, str(reason)))
            outcome.not_observed.append(f"the axis {axis} was not tested: {reason}")
            if any(trial.recording.probe_fault() for trial in lab.trials[earlier_trials:]):
                our_fault = our_fault or f"samebits itself failed, so the axis {axis} was not tested"
                outcome.not_observed += breakdowns(lab, earlier_trials)
        else:
            outcome.not_observed += breakdowns(lab, earlier_trials)
            outcome.axes.append(AxisVerdict(axis, DIVERGES if outcome.findings[before:] else REPRODUCIBLE, detail))
    if outcome.findings:
        outcome.verdict = DIVERGES
    elif our_fault:
        outcome.verdict, outcome.reason = INCONCLUSIVE, our_fault
    elif all(each.verdict == NOT_TESTED for each in outcome.axes[1:]):
        outcome.verdict, outcome.reason = INCONCLUSIVE, "the control runs agree, but no axis could be tested"


def _vary(lab: Lab, control: Trial, axis: str, outcome: Outcome) -> str:
    """Returns what was tried."""
    tried: dict[str, None] = {}
    problem = None
    for variant in variants(axis, control.recording):
        experiment = _Experiment(lab, control, variant)
        trial = lab.run(experiment.plan(), f"with {variant.words}", control, to_the_end=control.plan.taped)
        if trial.difference is not None:
            lab.contrast = lab.contrast if outcome.findings else trial
            outcome.findings += experiment.explain(trial)
            return f"with {variant.words}"
        try:
            insist_on_usable(trial.recording, f"with {variant.words}")
        except CannotVary as reason:
            problem = problem or reason
        tried[f"with {variant.words}"] = None
    if problem:
        raise problem
    counts = [{fact.value for fact in run.recording.facts("threads")} for run in (control, lab.trials[-1])]
    is_fixed = axis == THREADS and (control.recording.facts("own-threads") or counts[0] == counts[1])
    return "; ".join(tried) + ("; the run sets a count of its own" if is_fixed else "")


class _Experiment:
    def __init__(self, lab: Lab, control: Trial, variant: Variant) -> None:
        self._lab, self._control, self._variant = lab, control, variant

    def plan(self, **changes: Any) -> Plan:
        variant = self._variant
        changes.setdefault("settings", {str(variant.leak.axis): variant.setting})
        return dataclasses.replace(self._control.plan, keep_files=False, environment=variant.environment, **changes)

    def explain(self, turned: Trial) -> list[Finding]:
        if not self._variant.setting:
            return [self._finding(turned, None)]
        findings: list[Finding] = []
        suspects = Suspects(self._variant.leak.axis)
        while turned.difference is not None and len(findings) < _MOST_LINES:
            suspects.learn(self._control.recording)
            suspects.learn(turned.recording)
            found = self._find_line(suspects, turned)
            findings.append(self._finding(*found) if found else self._finding(turned, None))
            if found is None:
                break
            suspects.pin(found[1], [found[1]])
            if not suspects.families():
                break
            held = self.plan().settings | dict.fromkeys(suspects.pinned, 0)
            turned = self._lab.run(self.plan(settings=held), "looking for other lines", self._control)
        return findings

    def _find_line(self, suspects: Suspects, turned: Trial) -> tuple[Trial, Use] | None:
        """A knob that makes a difference by itself, and a run that shows it."""
        families = suspects.families()
        runs = {tuple(use.knob for family in families for use in family): turned}

        def run(uses: list[Use]) -> Trial:
            knobs = tuple(use.knob for use in uses)
            if knobs not in runs:
                plan = self.plan(settings=dict.fromkeys(knobs, self._variant.setting))
                purpose = f"varying only {attribute.name_of(uses)}"
                runs[knobs] = self._lab.run(plan, purpose, self._control, turned.difference)
            return runs[knobs]

        line = bisect(families, lambda uses: None if run(uses).broke else run(uses).difference is not None)
        return (run(line), line[0]) if line and run(line).difference is not None else None

    def _finding(self, turned: Trial, culprit: Use | None) -> Finding:
        lab, difference = self._lab, turned.difference
        assert difference is not None
        with_ops = dataclasses.replace(self._control.plan, keep_files=False, ops=True)
        usual = lab.run(with_ops, "recording every op", horizon=difference)
        other = lab.run(dataclasses.replace(turned.plan, ops=True), "recording every op, varied", usual, difference)
        if other.difference is None:  # Recording ops can change bits.
            located, first = None, describe_result(difference, self._control.recording, turned.recording)
        else:
            located = locate(usual.recording, other.recording, other.difference)
            first = describe(lab, usual, other, other.difference, located)
        leak, words = self._variant.leak, f"with {self._variant.words}"
        proved = self._repeats(turned.plan, difference, 1 + other.repeats(difference))
        evidence = attribute.proof(words) if proved else attribute.unsteady(words)
        origin = site_of(culprit) if culprit else first.site
        finding = Finding(leak.cause, proved, origin, leak.meaning, evidence, leak.fix, first, leak.cure)
        return self._refined(finding, located, turned)

    def _repeats(self, plan: Plan, difference: Difference, agreeing: int) -> bool:
        purpose = f"with {self._variant.words} again"
        missing = range(AGREEING_RUNS - agreeing)
        return all(self._lab.run(plan, purpose, horizon=difference).repeats(difference) for _ in missing)

    def _refined(self, finding: Finding, located: Located | None, turned: Trial) -> Finding:
        leak = self._variant.leak
        if leak.axis == WORKERS and located and (draw := first_differing_draw(located)):
            meaning = "this draws from a generator of the loader's worker, so a sample depends on which worker gets it"
            return dataclasses.replace(finding, origin=site_of(draw) or finding.origin, meaning=meaning)
        if leak.axis == ENVIRONMENT:
            reads = [use for use in turned.recording.uses() if leak_of(use).axis == ENVIRONMENT]
            return dataclasses.replace(finding, origin=site_of(reads[0]) if reads else None)
        if leak.cure == "--portable" and not (located and (located.same_arguments or located.is_pure_draw)):
            meaning = f"what reaches this line depends on {leak.pin}, perhaps through NumPy or other native code"
            return dataclasses.replace(finding, meaning=meaning, cure=None if located else leak.cure)
        return finding
