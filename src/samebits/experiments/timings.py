"""Tells a result that only reports or follows time, for a log, from one that the clock has corrupted."""

from __future__ import annotations

from collections.abc import Callable

from samebits.analysis.compare import Difference
from samebits.analysis.describe import kept_outputs
from samebits.analysis.locate import locate
from samebits.analysis.magnitude import in_proportion
from samebits.experiments.suspects import leak_of
from samebits.experiments.trials import Lab, Trial
from samebits.recording.events import IMPORTED, OUTPUT, READOUT, SAVE, STEP, Use
from samebits.sources.clock import FASTER, PACE


def is_timing(
    lab: Lab, culprit: Use, baseline: Trial, pinned: Trial, turned: Trial, whole_clock: Callable[[], Trial]
) -> bool | None:
    """`turned` differs from `pinned` in the culprit. `whole_clock` runs with every reading of the clock turned.

    None if it takes ops to tell, and they could not be recorded.
    """
    difference = turned.difference
    assert difference is not None
    if difference.is_unmatched:
        return leak_of(culprit).cause == "clock" and _is_on_a_timer(difference, pinned, turned)
    if leak_of(culprit).name != PACE.name or not may_be_timing(difference, baseline):
        return False
    if not pinned.plan.ops:
        return None
    earlier_trials, faster = len(lab.trials), whole_clock()
    if _is_duration(lab, pinned, faster):
        return True
    return None if any(trial.broke for trial in [faster, *lab.trials[earlier_trials:]]) else False


def may_be_timing(difference: Difference, trial: Trial) -> bool:
    """Whether it is the kind of result that an experiment may show to be a timing, in a program that reads a clock."""
    if not any(leak_of(use).cause == "clock" for use in trial.recording.uses()):
        return False
    if difference.is_unmatched:
        return difference.result.kind in (OUTPUT, READOUT, SAVE)
    counts = trial.recording.result_counts()
    return difference.result.kind in (READOUT, SAVE) and bool(counts.get(STEP) or counts.get(OUTPUT))


def _is_on_a_timer(difference: Difference, pinned: Trial, turned: Trial) -> bool:
    """A timer decides when to log, evaluate or save."""
    result = difference.result
    steps = [trial.recording.steps(result.lane) for trial in (pinned, turned)]
    lacking = steps[0 if difference.other else 1]
    after_training = result.kind != OUTPUT and 0 < result.step == steps[0] == steps[1]
    return result.kind in (OUTPUT, READOUT, SAVE) and (result.step < lacking or after_training)


def _is_duration(lab: Lab, pinned: Trial, faster: Trial) -> bool:
    """What differs comes in from Python, and follows the pace of the clock as a duration or a rate does."""
    located = faster.difference and locate(pinned.recording, faster.recording, faster.difference)
    if faster.difference is None or not located or not located.op.flags & IMPORTED:
        return False
    values = kept_outputs(lab, pinned, faster, faster.difference, located)
    return values is not None and in_proportion(*values, FASTER)
