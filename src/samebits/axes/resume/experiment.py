"""Finds a checkpoint from which the program resumes, and tells whether it then goes on as the unbroken run did."""

from __future__ import annotations

import dataclasses

from samebits.analysis.describe import site_of
from samebits.analysis.findings import Outcome
from samebits.analysis.match import by_offset as align
from samebits.axes.resume.losses import Search
from samebits.experiments.trials import Lab, Trial
from samebits.experiments.variants import CannotVary, insist_on_usable
from samebits.experiments.verdict import why_it_broke
from samebits.plan import leftover_knob
from samebits.recording.events import Result


def vary_resume(lab: Lab, control: Trial, arguments: list[str], outcome: Outcome) -> str:
    problem = None
    for step, save in align.checkpoints(control.recording).items():
        try:
            return _resume_from(lab, control, step, save, arguments, outcome)
        except CannotVary as reason:
            problem = problem or reason
    raise problem or CannotVary("the program saves no tensors between its first step and its last")


def _resume_from(lab: Lab, control: Trial, step: int, save: Result, arguments: list[str], outcome: Outcome) -> str:
    unbroken, plain = control.recording, dataclasses.replace(control.plan, keep_files=False, taped=False)
    # A checkpoint may be several files, from several ranks. It is complete once the next step has ended.
    to_stop = dataclasses.replace(plain, keep_files=True, steps=step + 1)
    stopped = lab.run(to_stop, f"stopping after the save that follows step {step - 1}").recording
    insist_on_usable(stopped, "when it was to be stopped")
    files = stopped.ending.changes
    plan = dataclasses.replace(
        plain,
        leftovers=files,
        settings=dict.fromkeys(map(leftover_knob, files), 1),
        arguments=arguments,
        steps=plain.steps and plain.steps - step,
        state_from=0,
    )
    resumed = lab.run(plan, "resuming").recording
    # One that takes no step may have no result at all, and that is a fault.
    if resumed.steps() or why_it_broke(resumed.ending, 0, ""):
        insist_on_usable(resumed, "started again")
    if not (offset := align.offset(unbroken, resumed, step)):
        lab.conclude("starts from the beginning")
        advice = "" if arguments else "; if it needs an option to resume, give --resume-args"
        raise CannotVary(f"started again, the program trains from the beginning{advice}")
    mismatch = align.first_mismatch(unbroken, resumed, offset)
    lab.conclude(f"differs from the unbroken run at step {mismatch.first.step}" if mismatch else "agrees with it")
    if mismatch:
        outcome.findings += Search(lab, control, Trial(plan, resumed), offset, site_of(save)).explain(mismatch)
    return f"stopped and resumed at step {offset} of {unbroken.steps()}"
