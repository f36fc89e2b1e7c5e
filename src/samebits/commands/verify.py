"""`samebits verify`: runs a program once more, and compares it with a recording as it goes."""

from __future__ import annotations

import contextlib
import functools
import shlex
import time
from collections.abc import Callable

from samebits.analysis import changes
from samebits.analysis.compare import Comparison
from samebits.analysis.details import Experiment
from samebits.analysis.findings import DIVERGES, INCONCLUSIVE, REPRODUCIBLE, Outcome
from samebits.analysis.match.by_order import ByOrder, Scope
from samebits.commands.details import saved_files
from samebits.commands.diff import conclude, our_fault, zoom_commands, zoomed_path
from samebits.experiments.trials import RunTrial
from samebits.experiments.verdict import why_it_broke
from samebits.files.sums import sha256_of
from samebits.plan import Plan
from samebits.recording.sbr.reader import SbrRecording
from samebits.recording.scratch import ScratchRecording

#: Once one rank differs, how long the others get to reach that step, since the difference may have begun on them.
_STRAGGLER_SECONDS = 10


def verify(
    run_trial: RunTrial, reference: SbrRecording, scope: Scope, progress: Callable[[int], None], *, details: bool
) -> Outcome:
    """The run is stopped once the answer is known."""
    with contextlib.ExitStack() as stack:
        deadline: float | None = None

        @functools.cache
        def comparison_with(trial: ScratchRecording) -> Comparison[ByOrder]:
            other = stack.enter_context(contextlib.closing(SbrRecording(trial.sbr_path, "this run")))
            return Comparison(ByOrder(reference, other, scope), for_timeline=details)

        def is_settled(trial: ScratchRecording) -> bool:
            nonlocal deadline
            matching = comparison_with(trial).matching
            matching.other.catch_up()
            differences = comparison_with(trial).advance().by_lane()
            progress(matching.other.steps())
            if our_fault(matching):  # Nothing may be left to count the steps.
                return True
            if not differences:
                return _has_got_to(matching, matching.limit, or_the_end=not reference.is_complete)
            deadline = deadline or time.monotonic() + _STRAGGLER_SECONDS
            return _has_got_to(matching, differences[0].step + 1, or_the_end=True) or time.monotonic() > deadline

        trial = run_trial(Plan().but(sbr=True, passive=True, keep_files=details), "to verify", is_settled)
        stack.callback(trial.close)
        comparison, ending = comparison_with(trial), trial.ending
        (other := comparison.matching.other).catch_up()
        outcome = conclude(comparison, has_ended=ending.how == "finished", details=details)
        outcome.runs = 1
        outcome.not_observed += ending.not_observed
        if outcome.verdict != DIVERGES and (reason := why_it_broke(ending, other.steps(), "the program")):
            outcome.verdict, outcome.reason, outcome.output = INCONCLUSIVE, reason, ending.output
        if zoom := zoom_commands(comparison, outcome, [reference]):
            again = f"samebits verify {shlex.quote(zoomed_path(reference))} {changes.command(other)}"
            outcome.next_commands = [*zoom, again]
        result = "agrees with the recording" if outcome.verdict == REPRODUCIBLE else outcome.verdict
        outcome.details.experiments = [Experiment(1, "to verify", result)]
        if details and outcome.verdict == REPRODUCIBLE:
            outcome.details.recording_sha256 = sha256_of(reference.path)
            saved_files(outcome, [ending])
        return outcome


def _has_got_to(matching: ByOrder, steps: int, *, or_the_end: bool) -> bool:
    """Whether every rank has ended that many steps, or else all that the reference has."""
    wanted = {
        lane.name: min(steps, lane.steps) if or_the_end else steps for lane in matching.reference.stepping_lanes()
    }
    return bool(wanted) and all(matching.other.steps(name) >= count for name, count in wanted.items())
