"""A task of any pool runs in a lane that its submitter names, whichever worker takes it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from samebits.recording.model import BACKGROUND, WORKER
from samebits.runtime import sites
from samebits.runtime.conflicts import tell
from samebits.runtime.patching import transparent
from samebits.runtime.session import Lane, Session

#: Where a task finds its session after it was pickled. A child process may have none.
sessions: list[Session] = []


class Task:
    """A function and the lane to run it in. It can be pickled, for pools of processes."""

    def __init__(self, function: Callable[..., Any], lane: Lane, *, in_process: bool, has_rivals: bool = False) -> None:
        self._function, self._lane, self._in_process, self._has_rivals = function, lane, in_process, has_rivals

    @transparent
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not sessions:
            return self._function(*args, **kwargs)
        with entered(self._lane):
            if self._in_process:
                take_over_process(has_rivals=self._has_rivals)
            return self._function(*args, **kwargs)


@contextlib.contextmanager
def entered(lane: Lane) -> Iterator[None]:
    """Make it the lane of the calling thread."""
    session = sessions[-1]
    outer, session.lane = session.lane, lane
    try:
        yield
    finally:
        session.lane = outer


def take_over_process(*, has_rivals: bool) -> None:
    """Give the global generators of this worker to the present lane."""
    session = sessions[-1]
    session.lane.is_process_task, session.lane.has_rivals = True, has_rivals
    session.before_process_task.run()
    session.in_process_task.run()


def new_lane(label: str, role: str, *past: str, library_role: str = BACKGROUND) -> Lane:
    """The next one that the present lane starts. Those of a library, beyond the modules `past`, count apart."""
    parent = sessions[-1].lane
    site, route = sites.trace_back(*past)
    if route != sites.DIRECT:
        label, role = f"library-{label}", library_role
    if parent.role == WORKER or (parent.role == BACKGROUND and role != BACKGROUND):
        role = parent.role
    lane = parent.child(label, role, site or parent.site)
    lane.has_called_module = parent.has_called_module
    return lane


def meets_rivals(submitter: Lane, kind: object) -> bool:
    """Whether the task that is being submitted may find a worker whose generators another task has used.

    Until the program submits a second task of one kind, a seed that its workers get as they start does its job.
    """
    session = sessions[-1]
    if submitter is not session.main or not session.first_time(("task", kind)):
        session.shared["has rival tasks"] = True
    return "has rival tasks" in session.shared


def note_luck() -> None:
    """The program has handed tasks to several worker processes."""
    sessions[-1].cannot_force("what a pool's worker keeps from task to task: which one takes a task is not forced")


def note_out_of_reach(workers: str) -> None:
    """Tasks go to these workers, and we cannot follow them there."""
    session = sessions[-1]
    if session.first_time(workers):
        session.cannot_observe(f"the tasks that go to {workers}")
        tell(session, f"the tasks that go to {workers} are not pinned", sites.trace_back()[0])
