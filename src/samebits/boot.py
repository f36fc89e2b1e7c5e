"""Starts the probe and the pins, from `sitecustomize`. It imports neither torch nor NumPy before the program does."""

from __future__ import annotations

import atexit
import io
import os
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from samebits import marks, sources, variables
from samebits.plan import BATCH, WORKERS, Pins, Plan, Taping
from samebits.probe.follow import names, processes, threads
from samebits.recording.hashing import hash_text
from samebits.runtime import fault_reports, patching
from samebits.runtime.faults import Part, guarded
from samebits.runtime.imports import when_imported
from samebits.runtime.session import Session

if TYPE_CHECKING:
    from samebits.probe.sbr.sink import Taper


def start() -> None:
    folder, pins = os.environ.get(variables.TRIAL), os.environ.get(variables.PINS)
    if folder:
        from samebits.probe import file_guard

        file_guard.insist_on_guard(folder)
    if os.environ.get(variables.GUARD_ONLY):
        return
    options = Pins.from_json(pins) if pins else None
    with Part(fault_reports.WHOLE_PROCESS, fault_reports.tell) as probe:
        plan = _read_plan(folder) if folder else Plan(passive=True)
        session = Session(plan, None if plan.passive else folder, names.introduce(), is_launched=True)
        atexit.register(_at_exit, session)
        with session.probe as probe:
            _install(session, folder, options)
    if options and options.portable:  # In no part, since a program must not go on without the kernels that it asks for.
        from samebits.kernels import context

        when_imported("torch", lambda _: context.enter_for_good(strict=not options.warn_only))
    with probe:
        when_imported("torch", hide_from_compiler)


def _at_exit(session: Session) -> None:
    try:
        session.end("failed" if hasattr(sys, "last_value") else "finished")
    finally:
        session.probe.switch_off()  # Finalizers go on running while the interpreter takes our modules apart.


def _install(session: Session, folder: str | None, pins: Pins | None) -> None:
    plan, taping = session.plan, os.environ.get(variables.TAPE)
    processes.follow(session)
    if folder and isinstance(sys.stdout, io.TextIOWrapper):  # So that a run that is stopped loses no output.
        sys.stdout.reconfigure(line_buffering=True)
    if not plan.passive:
        session.fact("started", None if sys.argv[:1] == ["-c"] else hash_text(repr(sys.argv)))
        sources.install(session)
        for axis in ("workers", "world_size"):
            __import__(f"samebits.axes.{axis}.probe", fromlist=["install"]).install(session)
    threads.follow(session)
    if taping:
        from samebits.probe.sbr.sink import Taper

        observe_results(session, Taper(session, Taping.from_json(taping)))
    elif not plan.passive:
        observe_results(session)
    if pins or plan.deterministic:
        from samebits.kernels import context

        with session.probe.part("the CUDA ops that have no deterministic version"):
            when_imported("torch", context.add_deterministic_ops)
    if pins:
        # The pins come last, and so act as lines of the program would. A check goes on varying what they leave free.
        sources.pin(session, pins)


def _read_plan(folder: str) -> Plan:
    with open(os.path.join(folder, "plan.json"), encoding="utf-8") as file:
        return Plan.from_json(file.read())


def observe_results(session: Session, taper: Taper | None = None) -> None:
    from samebits.probe.results import saves

    with session.probe.part("the results"):
        saves.observe(session)
        _connect_marks_to_torch()
        when_imported("torch", lambda _: _observe_torch(session, taper))
    patching.on_undo(session.probe.switch_off)  # The finalizers of arrays may outlive a check in process.


def _connect_marks_to_torch() -> None:
    """A program may declare results without ever importing torch, which digesting them needs."""

    def watch(name: str, value: object) -> None:
        __import__("torch")
        marks.watch(name, value)

    def step() -> None:
        __import__("torch")
        marks.step()

    patching.replace(marks, "on_watch", guarded(watch))
    patching.replace(marks, "on_step", guarded(step))


def _observe_torch(session: Session, taper: Taper | None) -> None:
    from samebits.axes.batch import rows
    from samebits.axes.workers import batches
    from samebits.probe.ops import recorder as ops
    from samebits.probe.results import models, readouts
    from samebits.probe.results.collector import Results

    if session.plan.settings.get(BATCH):
        rows.observe(session)
    if WORKERS in session.plan.axes:
        batches.follow(session)
    results = session.shared["results"] = Results(session, taper)
    models.observe(session, results)
    for name in ("on_watch", "on_step"):
        patching.replace(marks, name, guarded(getattr(marks, name)))
    if session.plan.state_from is not None:
        from samebits.axes.resume import state as resuming

        resuming.observe(session)
    readouts.observe(session, results)
    ops.observe(session, taper)


def hide_from_compiler(torch: Any) -> None:
    from samebits import torch_internals

    patching.traced = torch.compiler.is_dynamo_compiling
    for code in _our_code():
        torch_internals.hide_from_compiler(code, callees_too=code not in patching.transparent_code)


def _our_code() -> Iterator[CodeType]:
    pending: list[Any] = []
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "samebits":
            pending += [value for value in vars(module).values() if getattr(value, "__module__", None) == name]
    while pending:
        value = pending.pop()
        if isinstance(value, CodeType):
            yield value
            pending += value.co_consts
        elif isinstance(value, FunctionType):
            pending.append(value.__code__)
        elif isinstance(value, property):
            pending += [value.fget, value.fset]
        elif isinstance(value, type):
            pending += [member for member in vars(value).values() if not isinstance(member, type)]
        elif isinstance(value, staticmethod | classmethod):
            pending.append(value.__func__)
