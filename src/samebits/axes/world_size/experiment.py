"""Runs with other numbers of ranks, and compares what rank 0 has, or the weights of all if they share the model."""

from __future__ import annotations

from samebits.analysis.compare import Comparison
from samebits.analysis.describe import describe
from samebits.analysis.match import Difference
from samebits.analysis.match.by_rank import ByRank, shared_results
from samebits.axes.world_size import by_shards
from samebits.axes.world_size.probe import COUNT, Launched, Replicated
from samebits.experiments import attribute
from samebits.experiments.baseline import AGREEING_RUNS
from samebits.experiments.variants import AxisCheck, CannotVary, drifted, insist_on_usable
from samebits.plan import Plan
from samebits.recording.scratch import ScratchRecording


def vary(check: AxisCheck) -> str:
    """One rank takes other code paths. More than there were may need devices that the machine lacks."""
    control = check.control.recording
    if not (launches := control.facts(Launched)):
        raise CannotVary("the program is not started by torchrun, on one machine")
    if not any(shared_results(control)):
        raise CannotVary("rank 0 takes no step, and neither saves nor watches anything")
    usual, tried = launches[0].ranks, []
    for count in [2] if usual == 1 else dict.fromkeys([1, usual - 1]):
        words = f"with {count} rank{'s' if count > 1 else ''} in place of {usual}"
        plan = check.plan.but(sbr=False, settings={check.axis: count})
        other = check.trials.run(plan, words).recording
        insist_on_usable(other, words)
        policy = by_shards.policy(control, other)
        where = "on rank 0" if policy is ByRank else "in the weights of all ranks"
        comparison = Comparison(policy(control, other)).finish()
        if comparison.first is not None:
            first = describe(comparison.matching, comparison.first)
            check.trials.conclude(f"differs {where} at step {first.step}")
            again = plan.but(steps=min(filter(None, [plan.observe.steps, (first.step or 0) + 1])))
            ours = comparison.first.reference
            if check.has_drifted(ours and Difference.between(ours, ours)):
                check.findings.append(drifted(first, words))
                return words
            proved = all(_repeats(check, again, words, other, policy) for _ in range(AGREEING_RUNS - 1))
            origin = next((fact.site for fact in control.facts(Replicated) if fact.site), None)
            check.findings.append(attribute.varied(COUNT, origin, first, words, proved=proved))
            return words
        if not comparison.results:
            raise CannotVary("with another number of ranks, rank 0 has none of the same results to compare")
        check.trials.conclude(f"agrees {where}")
        tried.append(words)
    return "; ".join(tried)


def _repeats(check: AxisCheck, plan: Plan, words: str, first: ScratchRecording, policy: type[ByRank]) -> bool:
    again = check.trials.run(plan, f"{words} again").recording
    comparison = Comparison(policy(first, again)).finish()
    agrees = again.ending.how in ("finished", "limit") and comparison.first is None and comparison.results > 0
    check.trials.conclude("repeats the varied value" if agrees else "differs again")
    return agrees
