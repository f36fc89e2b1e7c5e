"""Starts the probe, from `sitecustomize`. It imports neither torch nor NumPy, but waits until the program does."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from samebits import marks, sources, variables
from samebits.plan import Plan
from samebits.probe import file_guard, processes, saves, threads
from samebits.recording.hashing import hash_text
from samebits.runtime import patching
from samebits.runtime.imports import when_imported
from samebits.runtime.session import Session


def start() -> None:
    folder = os.environ[variables.TRIAL]
    if journal := os.environ.get(variables.JOURNAL):
        file_guard.install(journal, ours=os.path.dirname(folder))
    if os.environ.get(variables.GUARD_ONLY):
        return
    with open(os.path.join(folder, "plan.json"), encoding="utf-8") as file:
        plan = Plan.from_json(file.read())
    session = Session(plan, folder, *processes.introduce(folder))
    if isinstance(sys.stdout, io.TextIOWrapper):  # As on a terminal, so that a run that is stopped loses no output.
        sys.stdout.reconfigure(line_buffering=True)
    session.fact("started", None if sys.argv[:1] == ["-c"] else hash_text(repr(sys.argv)))
    processes.follow(session)
    sources.install(session)
    threads.follow(session)
    saves.observe(session)
    _connect_marks_to_torch()
    when_imported("torch", lambda torch: _observe_torch(session, torch))


def _connect_marks_to_torch() -> None:
    """A program may declare results without ever importing torch, which digesting them needs."""

    def watch(name: str, value: object) -> None:
        __import__("torch")
        marks.watch(name, value)

    def step() -> None:
        __import__("torch")
        marks.step()

    marks.on_watch, marks.on_step = watch, step


def _observe_torch(session: Session, torch: Any) -> None:
    from samebits import torch_internals
    from samebits.probe import models, ops, readouts
    from samebits.probe.results import Results

    results = session.shared["results"] = Results(session)
    models.observe(session, results)
    readouts.observe(session, results)
    ops.observe(session)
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
