"""Results from the tensors and arrays that a program saves. They are matched by order and key, never by path."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from samebits.plan import RESUME
from samebits.recording.events import SAVE
from samebits.runtime import sites
from samebits.runtime.imports import when_imported
from samebits.runtime.patching import wrap
from samebits.runtime.session import Session, sleep

_USER = (sites.USER,)
#: The standard library calls a saver that is a thread's target, or a pool's task.
_USER_OR_LIBRARY = (sites.USER, sites.LIBRARY, sites.STDLIB)
#: The module, the function, which of its positional arguments hold data, and whose calls count.
_SAVERS = [
    ("torch", "save", slice(0, 1), _USER_OR_LIBRARY),
    ("torch.distributed.checkpoint", "save", slice(0, 1), _USER_OR_LIBRARY),
    ("torch.distributed.checkpoint", "async_save", slice(0, 1), _USER_OR_LIBRARY),
    ("torch.jit", "save", slice(0, 1), _USER_OR_LIBRARY),
    ("torch.jit", "RecursiveScriptModule.save", slice(0, 1), _USER_OR_LIBRARY),
    ("torch.jit", "ScriptModule.save", slice(0, 1), _USER_OR_LIBRARY),
    ("torch.onnx", "export", slice(0, 1), _USER_OR_LIBRARY),
    ("safetensors.torch", "save_file", slice(0, 1), _USER_OR_LIBRARY),
    ("safetensors.numpy", "save_file", slice(0, 1), _USER_OR_LIBRARY),
    ("numpy", "save", slice(1, 2), _USER),
    ("numpy", "savetxt", slice(1, 2), _USER),
    ("numpy", "savez", slice(1, None), _USER),
    ("numpy", "savez_compressed", slice(1, None), _USER),
    ("pickle", "dump", slice(0, 1), _USER),
]
_SETTLING_SECONDS = 1
_NOT_DATA = ("f", "file", "fname", "filename", "storage_writer", "planner", "process_group", "pickle_module")


def observe(session: Session) -> None:
    """Call this at start-up: some of these modules import torch themselves, half-way through their own import."""
    unfinished: list[object] = []
    elsewhere: list[Any] = []

    def save(data: slice, callers: tuple[int, ...], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        frame, results = sites.caller(), session.shared.get("results")
        if results is not None and frame is not None and sites.owner(frame) in callers:
            from samebits.probe.contents import parts_of

            saved = [*args[data], *([{key: value} for key, value in kwargs.items() if key not in _NOT_DATA])]
            parts = parts_of(saved[0] if len(saved) == 1 else saved, objects=True)
            results.add(SAVE, parts, sites.user_site(frame))
            for action in session.before_save:
                action()
        if RESUME not in session.plan.axes:
            return original(*args, **kwargs)
        unfinished.append(marker := object())
        try:
            result = original(*args, **kwargs)
        finally:
            unfinished.remove(marker)
        if session.lane is not session.main or hasattr(result, "result"):
            elsewhere.append(result)
        return result

    def finish_saves() -> None:
        """The resume axis stops a run only when its checkpoint is complete, which other threads may be writing."""
        if session.lane is session.main and session.lane.step == session.plan.steps and (unfinished or elsewhere):
            for future in elsewhere:
                getattr(future, "result", lambda: None)()
            is_quiet = False
            while not is_quiet:
                is_quiet = not unfinished
                sleep(_SETTLING_SECONDS)  # Renaming the file, or the next one of the same checkpoint.
                is_quiet &= not unfinished

    def patch(path: str, data: slice, callers: tuple[int, ...], module: Any) -> None:
        owner, _, name = path.rpartition(".")
        wrap(getattr(module, owner) if owner else module, name, functools.partial(save, data, callers))

    session.after_step.append(finish_saves)
    for module, path, data, callers in _SAVERS:
        when_imported(module, functools.partial(patch, path, data, callers))
