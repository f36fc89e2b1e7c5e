"""Says which experiments broke, and why. A report must not pass over what they were to show."""

from __future__ import annotations

import re

from samebits.experiments.trials import Trials
from samebits.experiments.verdict import why_unusable
from samebits.recording.scratch import ScratchRecording


def why_with_error(recording: ScratchRecording, who: str) -> str | None:
    """`why_unusable`, with the line of the output that most likely tells more."""
    reason = why_unusable(recording, who)
    if reason is None or recording.probe_fault():
        return reason
    lines = recording.ending.output.splitlines()
    # torchrun ends with a report of its own, after the rank's error.
    errors = [line for line in lines if re.search(r"\w(Error|Exception): \S", line) and "ChildFailed" not in line]
    last_line = "".join((errors or lines)[-1:])[:200]
    return f"{reason} ({last_line})" if last_line else reason


def breakdowns(trials: Trials, since: int) -> list[str]:
    """The blind spots that the trials after the first `since` have left, one for each way in which some broke."""
    broken: dict[str | None, list[int]] = {}
    for at, trial in enumerate(trials.all[since:], since):
        if trial.broke:
            broken.setdefault(why_with_error(trial.recording, "the program"), []).append(at)
    found = []
    for reason, (first, *others) in broken.items():
        more = f" and {len(others)} more" if others else ""
        found.append(f"what run {first + 1} ({trials.experiments[first].purpose}){more} was to show: {reason}")
    return found
