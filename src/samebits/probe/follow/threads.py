"""Gives each thread, and each task of a pool, a lane of its own."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any

from samebits import variables
from samebits.probe.follow import joblib_tasks, ray_tasks, sent_code
from samebits.probe.follow.tasks import Task, new_lane, note_luck, sessions
from samebits.recording.model import BACKGROUND, MAIN, TASK
from samebits.runtime import sites
from samebits.runtime.imports import when_imported, wrap_on_import
from samebits.runtime.patching import around_run, on_undo, wrap
from samebits.runtime.session import Session

#: The tasks of joblib are forced, and PyTorch's pools only compile and write files.
_KNOWN = ("joblib", "torch")


def follow(session: Session) -> None:
    """Wrap the calls that start a thread or submit a task."""
    sessions.append(session)
    on_undo(sessions.pop)
    with session.probe:
        wrap_on_import("threading", "Thread.start", _start_thread)
        wrap_on_import("concurrent.futures.thread", "ThreadPoolExecutor.submit", _submit(TASK))
        wrap_on_import("concurrent.futures.process", "ProcessPoolExecutor.submit", _submit(MAIN))
        when_imported("multiprocessing.pool", _patch_pool)
    with session.probe.part("the code that is sent to workers"):
        sent_code.follow()
    with session.probe.part("the tasks of joblib"):
        joblib_tasks.follow(session)
    if variables.CLAIMS in os.environ:  # A check in process cannot reach Ray's workers.
        with session.probe.part("the tasks and actors of Ray"):
            ray_tasks.follow(session)


def _start_thread(original: Callable[[Any], None], thread: Any) -> None:
    session = sessions[-1]
    # A pool starts as many threads as it happens to need, so they must not shift the numbers of the program's own.
    lane = new_lane("thread" if sites.users_call() else "helper", BACKGROUND)

    def run_in_lane(run: Callable[[], None]) -> None:
        session.lane = lane
        session.in_new_thread.run()
        run()

    around_run(session.probe, thread, run_in_lane)
    original(thread)


def _note_luck(pool: Any, role: str) -> None:
    workers = getattr(pool, "_processes", None)
    workers = workers if isinstance(workers, int) else getattr(pool, "_max_workers", 1)
    session = sessions[-1]
    if workers < 2 or not session.first_time((role, id(pool))):
        return
    site, route = sites.trace_back()
    if role == MAIN and route == sites.DIRECT:
        note_luck()
    elif site and route == sites.THROUGH_LIBRARY and (library := sites.library_called(sites.caller())) not in _KNOWN:
        session.cannot_force(
            f"the order of the tasks that {library} gives to a pool: it is not forced, so luck can hide a race"
        )


def _submit(role: str) -> Callable[..., Any]:
    def submit(original: Callable[..., Any], pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _note_luck(pool, role)
        return original(pool, Task(function, new_lane("task", role), in_process=role == MAIN), *args, **kwargs)

    return submit


def _patch_pool(module: Any) -> None:
    def role_in(pool: Any) -> str:
        return TASK if isinstance(pool, module.ThreadPool) else MAIN

    def apply(original: Callable[..., Any], pool: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
        return _submit(role_in(pool))(original, pool, func, *args, **kwargs)

    def generate(original: Callable[..., Any], pool: Any, *args: Any) -> Iterator[tuple[Any, ...]]:
        _note_luck(pool, role_in(pool))
        lane, in_process = new_lane("task", role_in(pool)), role_in(pool) == MAIN
        return (
            (job, index, Task(function, lane.part(f".{index}", lane.role, lane.site), in_process=in_process), *rest)
            for job, index, function, *rest in original(pool, *args)
        )

    wrap(module.Pool, "apply_async", apply)
    wrap(module.Pool, "_guarded_task_generation", generate)
