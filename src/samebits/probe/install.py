"""Puts the probe on the results and ops of a process. It imports neither torch nor NumPy before the program does."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from samebits import marks
from samebits.recording.facts import Joined
from samebits.runtime import patching
from samebits.runtime.faults import current_part, guarded
from samebits.runtime.imports import when_imported, wrap_on_import
from samebits.runtime.session import Session


def observe_results(session: Session) -> None:
    """Find them from now on, and hand them to the session's sink."""
    from samebits.probe.results import saves

    with session.probe.part("the results"):
        saves.observe(session)
        _connect_marks_to_torch()
        when_imported("torch", lambda _: _observe_torch(session))
        _note_ranks(session)
    if session.plan.observe.ops:
        from samebits.probe.lines import tracer

        with session.probe.part("the values that lines assign"):
            tracer.observe(session)
    patching.on_undo(session.probe.switch_off)  # The finalizers of arrays may outlive a check in process.


def _note_ranks(session: Session) -> None:
    """So that a check can tell whether it has seen all of a job."""

    @patching.transparent
    def join(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        distributed = sys.modules["torch.distributed"]
        if distributed.get_backend() != "fake":  # That one only pretends to have other ranks.
            session.report(Joined(distributed.get_rank(), distributed.get_world_size()))

    wrap_on_import("torch.distributed.distributed_c10d", "init_process_group", join)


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


def _observe_torch(session: Session) -> None:
    from samebits.probe.ops import recorder
    from samebits.probe.results import collector, models, readouts

    results = session.shared["results"] = collector.Results(session)
    models.observe(session, results)
    for name in ("on_watch", "on_step"):
        patching.replace(marks, name, guarded(getattr(marks, name)))
    readouts.observe(session, results)
    recorder.observe(session)
    if session.plan.observe.shadow:
        from samebits.probe.shadow import mode

        with current_part().part("the run in float64"):
            mode.observe(session)


def hide_from_compiler(torch: Any) -> None:
    """Keep `torch.compile` from tracing our code, so that its graphs are those of a plain run."""
    from samebits import torch_internals

    def substitute(original: Callable[..., Any], original_fn: Any, **options: Any) -> Any:
        while isinstance(original_fn, patching.StandIn):  # It takes only real functions, and ours call those.
            original_fn = original_fn.__wrapped__
        return original(original_fn, **options)

    wrap_on_import(*torch_internals.SUBSTITUTION, substitute)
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
