"""Gives each thread, and each task of a pool, a lane of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from samebits.recording.events import BACKGROUND, MAIN, TASK, WORKER
from samebits.runtime import sites
from samebits.runtime.imports import when_imported
from samebits.runtime.patching import transparent, wrap
from samebits.runtime.session import Lane, Session
from samebits.runtime.threads import around_run

_session: Session


class _Task:
    """A function and the lane to run it in. It can be pickled, for pools of processes."""

    def __init__(self, function: Callable[..., Any], lane: Lane) -> None:
        self._function, self._lane = function, lane

    @transparent
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outer, _session.lane = _session.lane, self._lane
        try:
            return self._function(*args, **kwargs)
        finally:
            _session.lane = outer


def follow(session: Session) -> None:
    global _session
    _session = session
    when_imported("threading", lambda module: wrap(module.Thread, "start", _start_thread))
    when_imported("concurrent.futures.thread", lambda module: wrap(module.ThreadPoolExecutor, "submit", _submit(TASK)))
    when_imported(
        "concurrent.futures.process", lambda module: wrap(module.ProcessPoolExecutor, "submit", _submit(MAIN))
    )
    when_imported("multiprocessing.pool", _patch_pool)


def _new_lane(label: str, role: str) -> Lane:
    parent = _session.lane
    site, route = sites.trace_back()
    if route != sites.DIRECT:
        label, role = f"library-{label}", BACKGROUND
    if parent.role == WORKER or (parent.role == BACKGROUND and role != BACKGROUND):
        role = parent.role
    return Lane(parent.child_name(label), role, site or parent.site, has_called_module=parent.has_called_module)


def _start_thread(original: Callable[[Any], None], thread: Any) -> None:
    frame = sites.caller()
    # A pool starts as many threads as it happens to need, so they must not shift the numbers of the program's own.
    lane = _new_lane("thread" if frame and sites.owner(frame) == sites.USER else "helper", BACKGROUND)

    def run_in_lane(run: Callable[[], None]) -> None:
        _session.lane = lane
        for action in _session.in_new_thread:
            action()
        run()

    around_run(thread, run_in_lane)
    original(thread)


def _submit(role: str) -> Callable[..., Any]:
    def submit(original: Callable[..., Any], pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return original(pool, _Task(function, _new_lane("task", role)), *args, **kwargs)

    return submit


def _patch_pool(module: Any) -> None:
    def lane_for(pool: Any) -> Lane:
        return _new_lane("task", TASK if isinstance(pool, module.ThreadPool) else MAIN)

    def apply(original: Callable[..., Any], pool: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
        return original(pool, _Task(func, lane_for(pool)), *args, **kwargs)

    def generate(original: Callable[..., Any], pool: Any, *args: Any) -> Iterator[tuple[Any, ...]]:
        lane = lane_for(pool)
        return (
            (job, index, _Task(function, Lane(f"{lane.name}.{index}", lane.role, lane.site)), *arguments)
            for job, index, function, *arguments in original(pool, *args)
        )

    wrap(module.Pool, "apply_async", apply)
    wrap(module.Pool, "_guarded_task_generation", generate)
