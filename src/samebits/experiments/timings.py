"""Tells a result that only reports or follows time, for a log, from one that the clock has corrupted."""

from __future__ import annotations

from collections.abc import Callable

from samebits.analysis.magnitude import in_proportion
from samebits.analysis.match import Difference
from samebits.analysis.match.by_site import OPTIONAL
from samebits.causes import CLOCK
from samebits.experiments.trials import Divergence, Trial, Trials
from samebits.recording.facts import Use
from samebits.recording.model import IMPORTED, OUTPUT, READOUT, SAVE, STEP
from samebits.sources.clock import FASTER, PACE


def is_timing(
    trials: Trials, culprit: Use, baseline: Trial, divergence: Divergence, whole_clock: Callable[[], Trial]
) -> bool | None:
    """The two runs differ in the culprit. `whole_clock` runs with every reading of the clock turned.

    None if it takes ops to tell, and they could not be recorded.
    """
    if divergence.difference.is_unmatched:
        return culprit.source.cause == CLOCK and _is_on_a_timer(divergence)
    if culprit.source != PACE or not may_be_timing(divergence.difference, baseline):
        return False
    if not divergence.first.plan.observe.ops:
        return None
    earlier_trials, faster = len(trials.all), whole_clock()
    if faster.divergence and _is_duration(trials, faster.divergence):
        return True
    return None if any(trial.broke for trial in [faster, *trials.all[earlier_trials:]]) else False


def may_be_timing(difference: Difference, trial: Trial) -> bool:
    """Whether it is the kind of result that an experiment may show to be a timing, in a program that reads a clock."""
    if not any(use.source.cause == CLOCK for use in trial.recording.uses()):
        return False
    if difference.is_unmatched:
        return difference.result.kind in OPTIONAL
    counts = trial.recording.result_counts()
    return difference.result.kind in (READOUT, SAVE) and bool(counts.get(STEP) or counts.get(OUTPUT))


def _is_on_a_timer(divergence: Divergence) -> bool:
    """A timer decides when to log, evaluate or save."""
    result = divergence.difference.result
    steps = [trial.recording.steps(result.lane) for trial in (divergence.first, divergence.other)]
    lacking = steps[0 if divergence.difference.other else 1]
    after_training = result.kind != OUTPUT and 0 < result.step == steps[0] == steps[1]
    return result.kind in OPTIONAL and (result.step < lacking or after_training)


def _is_duration(trials: Trials, divergence: Divergence) -> bool:
    """What differs comes in from Python, and follows the pace of the clock as a duration or a rate does."""
    if not divergence.located or not divergence.located.op.flags & IMPORTED:
        return False
    values = trials.kept_outputs(divergence)
    return values is not None and in_proportion(*values, FASTER)
