"""Starts the probe and the pins, from `sitecustomize`. It imports neither torch nor NumPy before the program does."""

from __future__ import annotations

import atexit
import io
import os
import sys

from samebits import axes, sources, variables
from samebits.plan import Pins, Plan, RecordOptions
from samebits.probe.follow import names, processes, threads
from samebits.probe.install import hide_from_compiler, observe_results
from samebits.recording.facts import Started
from samebits.recording.hashing import hash_text
from samebits.runtime import fault_reports, patching, portability
from samebits.runtime.faults import Part
from samebits.runtime.imports import when_imported
from samebits.runtime.session import Session


def start() -> None:
    """Install whatever the environment of this process asks for."""
    folder, pins = os.environ.get(variables.TRIAL), os.environ.get(variables.PINS)
    if folder:
        from samebits.probe import file_guard

        file_guard.insist_on_guard(folder)
    if os.environ.get(variables.GUARD_ONLY):
        return
    options = Pins.from_json(pins) if pins else None
    with Part(fault_reports.WHOLE_PROCESS, fault_reports.tell) as probe:
        plan = _read_plan(folder) if folder else Plan().but(passive=True)
        session = Session(plan, None if plan.output.passive else folder, names.introduce(), is_launched=True)
        atexit.register(_at_exit, session)
        with session.probe as probe:
            _install(session, folder, options)
    if options and options.portable:  # In no part, since a program must not go on without the kernels that it asks for.
        from samebits.kernels import context

        when_imported("torch", lambda _: context.enter_for_good(strict=not options.warn_only, allow=options.allow))
    with probe:
        when_imported("torch", hide_from_compiler)


def _at_exit(session: Session) -> None:
    try:
        session.end("failed" if hasattr(sys, "last_value") else "finished")
    finally:
        session.probe.switch_off()  # Finalizers go on running while the interpreter takes our modules apart.


def _install(session: Session, folder: str | None, pins: Pins | None) -> None:
    plan, recorded = session.plan, os.environ.get(variables.RECORD)
    processes.follow(session)
    patching.replace(portability, "list_in_reports", session.cannot_observe)
    if folder and isinstance(sys.stdout, io.TextIOWrapper):  # So that a run that is stopped loses no output.
        sys.stdout.reconfigure(line_buffering=True)
    if not plan.output.passive:
        is_anonymous = sys.argv[:1] == ["-c"] or session.is_between_tasks  # A worker is told its pipes and ports.
        session.report(Started(None if is_anonymous else hash_text(repr(sys.argv))))
        halves = {axis: axes.half(axis, "probe") for axis in plan.observe.axes}  # Imported before anything is patched.
        if plan.inputs.has_knobs:
            sources.install(session)
        for axis, half in halves.items():
            with session.probe.part(f"the axis {axis}"):
                half.install(session)
    threads.follow(session)
    if recorded:
        from samebits.probe.sbr.sink import SbrSink

        session.add_sink(SbrSink(session, RecordOptions.from_json(recorded)))
    if recorded or not plan.output.passive:
        observe_results(session)
    if pins or plan.inputs.deterministic:
        from samebits.kernels import context

        with session.probe.part("the CUDA ops that have no deterministic version"):
            when_imported("torch", context.add_deterministic_ops)
    if pins:
        # The pins come last, and so act as lines of the program would. A check goes on varying what they leave free.
        sources.pin(session, pins)


def _read_plan(folder: str) -> Plan:
    with open(os.path.join(folder, "plan.json"), encoding="utf-8") as file:
        return Plan.from_json(file.read())
