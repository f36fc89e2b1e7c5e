"""The environment of a trial sets the thread count. This reports what it came to, and varies the number of cores."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from samebits import causes
from samebits.recording.facts import Source
from samebits.runtime import sites
from samebits.runtime.imports import when_imported
from samebits.runtime.patching import wrap
from samebits.runtime.session import Session
from samebits.sources import environment, processor

CORES = Source(
    "core-count",
    causes.THREAD_COUNT,
    meaning="the number of cores is read here, and a result depends on it",
    pin="that number",
    fix="use a fixed number here, or pass it in",
    axis="threads",
)


class ThreadCount(NamedTuple):
    """What a process starts with, or has set by itself."""

    threads: int
    is_own: bool = False


def install(session: Session) -> None:
    """Observe the count, and make each reading of the number of cores a knob."""

    def observe(torch: Any) -> None:
        forced = int(session.plan.start.environment.get(environment.THREAD_COUNT, 0))
        if forced and processor.is_asked_for(forced):
            torch.set_num_threads(forced)  # MKL would stop at the number of cores.
        session.report(ThreadCount(torch.get_num_threads()))
        processor.on_own_count(torch, lambda count: session.report_once(ThreadCount(count, is_own=True)))

    when_imported("torch", observe)
    _vary_cores(session)


def _vary_cores(session: Session) -> None:
    def count(original: Callable[..., Any], /, *args: Any) -> Any:
        real, frame = original(*args), sites.caller()
        if frame is not None and frame.f_code.co_name == "cpu_count":  # That of multiprocessing.
            frame = frame.f_back
        if not real or frame is None or sites.owner(frame) != sites.USER:
            return real
        setting = session.turn(CORES, sites.site_of(frame), sites.DIRECT)
        cores = len(real) if isinstance(real, set) else real
        # Never one, since programs subtract from it.
        other = [cores, 2 if cores > 2 else cores + 1, cores + 2][setting]
        return other if isinstance(real, int) else real if other == cores else set(range(other))

    for name in ("cpu_count", "process_cpu_count", "sched_getaffinity"):
        if hasattr(os, name):
            wrap(os, name, count)
