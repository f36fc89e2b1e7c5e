"""Runs a program once more, and compares it with a tape as it goes."""

from __future__ import annotations

import contextlib
import shlex
import time
from collections.abc import Callable, Sequence

from samebits.analysis import changes
from samebits.analysis.details import Experiment
from samebits.analysis.findings import DIVERGES, INCONCLUSIVE, REPRODUCIBLE, Outcome
from samebits.analysis.match.by_order import Comparison
from samebits.analysis.match.coverage import stepping
from samebits.commands import gather
from samebits.commands.diff import conclude, our_fault, zoom_commands, zoomed_path
from samebits.experiments.trials import RunTrial
from samebits.experiments.verdict import why_it_broke
from samebits.plan import Plan
from samebits.recording.sbr.reader import Tape
from samebits.recording.scratch import Recording

#: Once one rank differs, how long the others get to reach that step, since the difference may have begun on them.
_STRAGGLER_SECONDS = 10


def verify(
    run_trial: RunTrial,
    reference: Tape,
    *,
    steps: int | None,
    ignore: Sequence[str],
    ignore_readouts: bool,
    exhibits: bool,
    progress: Callable[[int], None],
) -> Outcome:
    with contextlib.ExitStack() as stack:
        comparison: Comparison | None = None
        deadline: float | None = None

        def follow(recording: Recording) -> Comparison:
            nonlocal comparison
            if comparison is None:
                tape = stack.enter_context(contextlib.closing(Tape(recording.tape_path, "this run")))
                comparison = Comparison(
                    reference, tape, a_is_reference=True, steps=steps, ignore_readouts=ignore_readouts, ignore=ignore
                )
            comparison.tapes[1].catch_up()
            comparison.advance()
            return comparison

        def is_settled(recording: Recording) -> bool:
            nonlocal deadline
            so_far = follow(recording)
            progress(so_far.tapes[1].steps)
            if our_fault(so_far):  # Nothing may be left to count the steps.
                return True
            parted = min((parting.step for parting in so_far.partings.values()), default=None)
            if parted is None:
                return _has_got_to(so_far, so_far.limit, or_the_end=not reference.is_complete)
            deadline = deadline or time.monotonic() + _STRAGGLER_SECONDS
            return _has_got_to(so_far, parted + 1, or_the_end=True) or time.monotonic() > deadline

        recording = run_trial(Plan(taped=True, passive=True, keep_files=exhibits), "to verify", is_settled)
        stack.callback(recording.close)
        final, ending = follow(recording), recording.ending
        final.finish(b_is_complete=ending.how == "finished")
        outcome = conclude(final, exhibits=exhibits)
        outcome.runs = 1
        outcome.not_observed += ending.not_observed
        if outcome.verdict != DIVERGES and (reason := why_it_broke(ending, final.tapes[1].steps, "the program")):
            outcome.verdict, outcome.reason, outcome.output = INCONCLUSIVE, reason, ending.output
        if zoom := zoom_commands(final, outcome, [reference]):
            again = f"samebits verify {shlex.quote(zoomed_path(reference))} {changes.command(final.tapes[1])}"
            outcome.next_commands = [*zoom, again]
        result = "agrees with the recording" if outcome.verdict == REPRODUCIBLE else outcome.verdict
        outcome.exhibits.experiments = [Experiment(1, "to verify", result)]
        if exhibits and outcome.verdict == REPRODUCIBLE:
            outcome.exhibits.recording_sha256 = gather.sha256_of(reference.path)
            gather.saved_files(outcome, [ending])
        return outcome


def _has_got_to(comparison: Comparison, steps: int, *, or_the_end: bool) -> bool:
    """Whether every rank has ended that many steps, or else all that the reference has."""
    reference, tape = comparison.tapes
    wanted = {track.name: min(steps, track.steps) if or_the_end else steps for track in stepping(reference)}
    return bool(wanted) and all(name in tape.tracks and tape.tracks[name].steps >= n for name, n in wanted.items())
