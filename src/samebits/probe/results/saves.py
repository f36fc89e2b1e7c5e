"""Results from the tensors and arrays that a program saves. They are matched by order and key, not by path."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from samebits.plan import RESUME
from samebits.recording.events import SAVE, WORKER
from samebits.runtime import sites
from samebits.runtime.imports import when_imported
from samebits.runtime.patching import wrap
from samebits.runtime.session import Session, sleep

_USER = (sites.USER,)
#: The standard library calls a saver that is a thread's target, or a pool's task.
_USER_OR_LIBRARY = (sites.USER, sites.LIBRARY, sites.STDLIB)


class _Saver(NamedTuple):
    module: str
    function: str
    #: Which of its positional arguments hold data, and which is the file.
    data: slice = slice(0, 1)
    file: int = 1
    #: Whose calls count.
    callers: tuple[int, ...] = _USER_OR_LIBRARY
    #: What it appends to a path that lacks it.
    suffix: str = ""


_SAVERS = [
    _Saver("torch", "save"),
    _Saver("torch.distributed.checkpoint", "save"),
    _Saver("torch.distributed.checkpoint", "async_save"),
    _Saver("torch.jit", "save"),
    _Saver("torch.jit", "RecursiveScriptModule.save"),
    _Saver("torch.jit", "ScriptModule.save"),
    _Saver("torch.onnx", "export", file=2),
    _Saver("safetensors.torch", "save_file"),
    _Saver("safetensors.numpy", "save_file"),
    _Saver("numpy", "save", slice(1, 2), 0, _USER, ".npy"),
    _Saver("numpy", "savetxt", slice(1, 2), 0, _USER),
    _Saver("numpy", "savez", slice(1, None), 0, _USER, ".npz"),
    _Saver("numpy", "savez_compressed", slice(1, None), 0, _USER, ".npz"),
    _Saver("pickle", "dump", callers=_USER),
]
_SETTLING_SECONDS = 1
_FILES = ("f", "file", "fname", "filename", "storage_writer")
_NOT_DATA = (*_FILES, "planner", "process_group", "pickle_module")


def observe(session: Session) -> None:
    """Call this at start-up: some of these modules import torch themselves, half-way through their own import."""
    unfinished: list[object] = []
    elsewhere: list[Any] = []

    @functools.cache
    def saved_files() -> Any:
        from samebits.probe.sbr.saved_files import SavedFiles

        return SavedFiles(session, session.shared["results"].taper)

    def save(saver: _Saver, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        frame, results = sites.caller(), session.shared.get("results")
        if results is None or frame is None or sites.owner(frame) not in saver.callers:
            return write(original, args, kwargs)
        from samebits.probe.results.contents import parts_of

        saved = [*args[saver.data], *([{key: value} for key, value in kwargs.items() if key not in _NOT_DATA])]
        parts = parts_of(saved[0] if len(saved) == 1 else saved, objects=True)
        is_taped = results.taper is not None and session.lane.role != WORKER
        save_id = results.taper.new_save(session.lane) if is_taped and parts else None
        results.add(SAVE, parts, sites.user_site(frame), value=save_id)
        for action in session.before_save:
            action()
        result = write(original, args, kwargs)
        if is_taped:
            saved_files().add(save_id, _destination(saver, args, kwargs))
        return result

    def write(original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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

    def patch(saver: _Saver, module: Any) -> None:
        owner, _, name = saver.function.rpartition(".")
        wrap(getattr(module, owner) if owner else module, name, functools.partial(save, saver))

    session.after_step.append(finish_saves)
    for saver in _SAVERS:
        when_imported(saver.module, functools.partial(patch, saver))


def _destination(saver: _Saver, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The path or the open file that a call writes to."""
    given = [*(kwargs.get(name) for name in ("checkpoint_id", *_FILES)), *args[saver.file :]]
    file = next((each for each in given if each is not None), None)
    if isinstance(file, str | os.PathLike):
        return os.fsdecode(file).removesuffix(saver.suffix) + saver.suffix
    return getattr(file, "path", file)  # That of a storage writer.
