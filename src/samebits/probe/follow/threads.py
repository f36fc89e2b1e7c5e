"""Gives each thread, and each task of a pool, a lane of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from samebits.recording.model import BACKGROUND, MAIN, TASK, WORKER
from samebits.runtime import sites
from samebits.runtime.imports import when_imported, wrap_on_import
from samebits.runtime.patching import around_run, on_undo, transparent, wrap
from samebits.runtime.session import Lane, Session

#: Where a task finds its session after it was pickled. A child process may have none.
_sessions: list[Session] = []


class _Task:
    """A function and the lane to run it in. It can be pickled, for pools of processes."""

    def __init__(self, function: Callable[..., Any], lane: Lane, *, in_process: bool) -> None:
        self._function, self._lane, self._in_process = function, lane, in_process

    @transparent
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not _sessions:
            return self._function(*args, **kwargs)
        session = _sessions[-1]
        outer, session.lane = session.lane, self._lane
        try:
            if self._in_process:
                session.in_process_task.run()
            return self._function(*args, **kwargs)
        finally:
            session.lane = outer


def follow(session: Session) -> None:
    """Wrap the calls that start a thread or submit a task."""
    _sessions.append(session)
    on_undo(_sessions.pop)
    with session.probe:
        wrap_on_import("threading", "Thread.start", _start_thread)
        wrap_on_import("concurrent.futures.thread", "ThreadPoolExecutor.submit", _submit(TASK))
        wrap_on_import("concurrent.futures.process", "ProcessPoolExecutor.submit", _submit(MAIN))
        when_imported("multiprocessing.pool", _patch_pool)


def _new_lane(label: str, role: str) -> Lane:
    parent = _sessions[-1].lane
    site, route = sites.trace_back()
    if route != sites.DIRECT:
        label, role = f"library-{label}", BACKGROUND
    if parent.role == WORKER or (parent.role == BACKGROUND and role != BACKGROUND):
        role = parent.role
    lane = parent.child(label, role, site or parent.site)
    lane.has_called_module = parent.has_called_module
    return lane


def _start_thread(original: Callable[[Any], None], thread: Any) -> None:
    session = _sessions[-1]
    # A pool starts as many threads as it happens to need, so they must not shift the numbers of the program's own.
    lane = _new_lane("thread" if sites.users_call() else "helper", BACKGROUND)

    def run_in_lane(run: Callable[[], None]) -> None:
        session.lane = lane
        session.in_new_thread.run()
        run()

    around_run(session.probe, thread, run_in_lane)
    original(thread)


def _note_luck(pool: Any, role: str) -> None:
    session, workers = _sessions[-1], getattr(pool, "_processes", None)
    workers = workers if isinstance(workers, int) else getattr(pool, "_max_workers", 1)
    is_open = role == MAIN and workers > 1 and not session.plan.output.passive  # Only a check forces anything.
    if is_open and session.first_time("pool") and sites.trace_back()[1] == sites.DIRECT:
        session.cannot_observe("what a pool's worker keeps from task to task: which one takes a task is not forced")


def _submit(role: str) -> Callable[..., Any]:
    def submit(original: Callable[..., Any], pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _note_luck(pool, role)
        return original(pool, _Task(function, _new_lane("task", role), in_process=role == MAIN), *args, **kwargs)

    return submit


def _patch_pool(module: Any) -> None:
    def role_in(pool: Any) -> str:
        return TASK if isinstance(pool, module.ThreadPool) else MAIN

    def apply(original: Callable[..., Any], pool: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
        return _submit(role_in(pool))(original, pool, func, *args, **kwargs)

    def generate(original: Callable[..., Any], pool: Any, *args: Any) -> Iterator[tuple[Any, ...]]:
        _note_luck(pool, role_in(pool))
        lane, in_process = _new_lane("task", role_in(pool)), role_in(pool) == MAIN
        return (
            (job, index, _Task(function, lane.part(f".{index}", lane.role, lane.site), in_process=in_process), *rest)
            for job, index, function, *rest in original(pool, *args)
        )

    wrap(module.Pool, "apply_async", apply)
    wrap(module.Pool, "_guarded_task_generation", generate)
