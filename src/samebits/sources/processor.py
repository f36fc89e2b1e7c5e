"""What another machine has differently: its number of threads and of cores, and its instruction set.

The environment of a trial sets the thread count and the instruction set. This reports what they came to.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from samebits.plan import ISA, THREADS
from samebits.recording.events import Leak
from samebits.runtime import sites
from samebits.runtime.conflicts import tell
from samebits.runtime.imports import when_imported
from samebits.runtime.patching import wrap
from samebits.runtime.session import Session
from samebits.sources._pinning import Pinning
from samebits.sources.environment import OTHER_THREAD_COUNTS, THREAD_COUNT

SPLIT = Leak(
    "thread-count",
    "thread-count",
    meaning="the bits of this op depend on how many threads share its work",
    pin="the thread count",
    fix="call torch.set_num_threads with one number on every machine",
    axis=THREADS,
    cure="--portable",
)
CORES = Leak(
    "core-count",
    "thread-count",
    meaning="the number of cores is read here, and a result depends on it",
    pin="that number",
    fix="use a fixed number here, or pass it in",
    axis=THREADS,
)
VECTORS = Leak(
    "instruction-set",
    "instruction-set",
    meaning="this op rounds differently on a processor with other vector instructions",
    pin="the instruction set",
    fix="run on one kind of processor, or on every x86 machine export ATEN_CPU_CAPABILITY=default, "
    "MKL_CBWR=COMPATIBLE and ONEDNN_MAX_CPU_ISA=SSE41, which is slow",
    axis=ISA,
    cure="--portable",
)


def install(session: Session) -> None:
    axes = session.plan.axes
    if THREADS in axes:
        when_imported("torch", lambda torch: _observe_threads(session, torch))
        _vary_cores(session)
    if ISA in axes:
        when_imported("torch", lambda torch: session.fact("capability", torch.backends.cpu.get_cpu_capability()))


def pin(pinning: Pinning) -> None:
    wanted = pinning.pins.threads

    def set_count(count: int) -> None:
        if count != wanted:
            conflict = f"the program's own count of {count} threads stands, in place of --threads {wanted}"
            tell(pinning.session, conflict, sites.trace_back()[0])

    def pin_torch(torch: Any) -> None:
        # Setting the count, even to what it is, also stops MKL from choosing one for each call.
        torch.set_num_threads(wanted if wanted and _is_asked_for(wanted) else torch.get_num_threads())
        if wanted:
            set_count(torch.get_num_threads())
            _on_own_count(torch, set_count)

    when_imported("torch", pin_torch)


def _is_asked_for(count: int) -> bool:
    """False if the program has changed the variables since it started."""
    others = (os.environ.get(name, str(count)) for name in OTHER_THREAD_COUNTS)
    return {os.environ.get(THREAD_COUNT, str(count)), *others} == {str(count)}


def _on_own_count(torch: Any, action: Callable[[int], None]) -> None:
    def set_num_threads(original: Callable[[int], None], count: int) -> None:
        original(count)
        frame = sites.caller()
        if frame is not None and sites.owner(frame) in (sites.USER, sites.LIBRARY):
            action(count)

    wrap(torch, "set_num_threads", set_num_threads)


def _observe_threads(session: Session, torch: Any) -> None:
    forced = int(session.plan.environment.get(THREAD_COUNT, 0))
    if forced and _is_asked_for(forced):
        torch.set_num_threads(forced)  # MKL would stop at the number of cores.
    session.fact("threads", torch.get_num_threads())
    _on_own_count(torch, lambda count: session.fact("own-threads", count))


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
