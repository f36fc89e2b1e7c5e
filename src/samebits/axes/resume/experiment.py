"""Finds a checkpoint from which the program resumes, and tells whether it then goes on as the unbroken run did."""

from __future__ import annotations

from samebits.axes.resume.losses import Search
from samebits.axes.resume.probe import Restore
from samebits.experiments.resuming import first_step
from samebits.experiments.trials import Trial
from samebits.experiments.variants import AxisCheck, CannotVary, insist_on_usable
from samebits.experiments.verdict import why_it_broke
from samebits.plan import leftover_knob
from samebits.recording.model import SAVE, STEP, Result
from samebits.recording.scratch import ScratchRecording

_MOST_CHECKPOINTS = 3


def vary(check: AxisCheck) -> str:
    """Its arguments are those that the program needs to resume."""
    problem = None
    for step, save in _checkpoints(check.control.recording).items():
        try:
            return _resume_from(check, step, save)
        except CannotVary as reason:
            problem = problem or reason
    raise problem or CannotVary("the program saves no tensors between its first step and its last")


def replaces_rerun(first: ScratchRecording, second: ScratchRecording) -> bool:
    """Whether the first run has a checkpoint, and the second, over its files, did not start as it did."""
    step = first_step(second)
    return bool(_checkpoints(first)) and not (step and step.equals(first.result(step.key)))


def _resume_from(check: AxisCheck, step: int, save: Result) -> str:
    unbroken, plain, trials = check.control.recording, check.plan.but(sbr=False), check.trials
    # A checkpoint may be several files, from several ranks. It is complete once the next step has ended.
    to_stop = plain.but(keep_files=True, steps=step + 1)
    stopped = trials.run(to_stop, f"stopping after the save that follows step {step - 1}").recording
    insist_on_usable(stopped, "when it was to be stopped")
    plan = plain.but(
        leftovers=stopped.ending.changes,
        settings=dict.fromkeys(map(leftover_knob, stopped.ending.changes), 1),
        arguments=check.arguments,
        steps=plain.observe.steps and plain.observe.steps - step,
        axis_options={check.axis: Restore(0)},
    )
    resumed = trials.run(plan, "resuming").recording
    # One that takes no step may have no result at all, and that is a fault.
    if resumed.steps() or why_it_broke(resumed.ending, 0, ""):
        insist_on_usable(resumed, "started again")
    if not (offset := _offset(unbroken, resumed, step)):
        trials.conclude("starts from the beginning")
        advice = "" if check.arguments else "; if it needs an option to resume, give --resume-args"
        raise CannotVary(f"started again, the program trains from the beginning{advice}")
    check.findings += Search(check, Trial(plan, resumed), offset, save.site).explain()
    return f"stopped and resumed at step {offset} of {unbroken.steps()}"


def _checkpoints(unbroken: ScratchRecording) -> dict[int, Result]:
    """By the steps that came before it, the first save of each line that has steps on both sides.

    Those that hold weights of the moment come first, since the others may be logs.
    """
    firsts: dict[str, Result] = {}
    for result in unbroken.results():
        if result.kind == SAVE and 0 < unbroken.step_of(result) < unbroken.steps():
            firsts.setdefault(result.label, result)

    def lacks_weights(save: Result) -> bool:
        state = unbroken.result((save.process, unbroken.step_of(save) - 1, STEP, "", 0))
        return state is None or set(state.part_digests).isdisjoint(save.part_digests)

    found: dict[int, Result] = {}
    for save in sorted(firsts.values(), key=lacks_weights):
        found.setdefault(unbroken.step_of(save), save)
    return dict(list(found.items())[:_MOST_CHECKPOINTS])


def _offset(unbroken: ScratchRecording, resumed: ScratchRecording, saved_at: int) -> int:
    """The step of the unbroken run that the resumed one starts with. A program may go back further than it saved."""
    if first := first_step(resumed):
        for step in range(saved_at, -1, -1):
            if first.equals(unbroken.result(first._replace(step=step).key)):
                return step
    return saved_at
