"""Files that an earlier run wrote. The supervisor lays them out; this notes which line first looks at each."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from samebits import causes, variables
from samebits.files.caches import is_within
from samebits.plan import leftover_knob
from samebits.recording.facts import Source
from samebits.runtime import sites
from samebits.runtime.imports import when_imported
from samebits.runtime.patching import on_audit, wrap
from samebits.runtime.session import Session

WHAT = "the files that an earlier run left"

GROUP = "leftover"
_READ, _LOOKED_AT, _UNSEEN = sites.DIRECT, sites.THROUGH_LIBRARY, 1


def _source(path: str) -> Source:
    project = os.environ.get(variables.PROJECT, os.sep)
    shown = os.path.relpath(path, project) if is_within(path, project) else path
    return Source(
        GROUP,
        causes.LEFTOVER_STATE,
        meaning=f"a run finds {shown} as an earlier run left it, and that changes its results",
        pin="the files that a run starts with",
        fix="make the results the same with and without it, or clear it before each run (--prepare)",
    )


def _opens_to_read(flags: int) -> bool:
    return flags & os.O_ACCMODE != os.O_WRONLY and not flags & os.O_TRUNC


def install(session: Session) -> None:
    """Make each file that the trial starts with a knob."""
    carried = session.plan.carried()
    if not carried:
        return
    best: dict[str, int] = {}

    def touch(leftover: str, weight: int) -> None:
        if weight > best.get(leftover, 0):
            best[leftover] = weight
            site = None if weight == _UNSEEN else sites.trace_back()[0]
            session.turn(_source(leftover), site, weight, knob=leftover_knob(leftover), group=GROUP)

    def absolute(path: Any) -> str:
        try:
            return os.path.abspath(os.fsdecode(path)) if isinstance(path, str | bytes | os.PathLike) else os.sep
        except FileNotFoundError:  # The working folder is gone.
            return os.sep

    def reach(path: Any, weight: int) -> None:
        path = absolute(path)
        while path != os.sep and path not in carried and path != (parent := os.path.dirname(path)):
            path = parent
        if path in carried:
            touch(path, weight)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "sqlite3.connect" or (event == "open" and _opens_to_read(arguments[2])):
            reach(arguments[0], _READ)
        elif event in ("os.listdir", "os.scandir") and sites.trace_back()[1] != sites.THROUGH_IMPORT:
            folder = absolute(arguments[0] or os.curdir)
            reach(folder, _LOOKED_AT)
            for leftover in carried:
                if os.path.dirname(leftover) == folder:
                    touch(leftover, _LOOKED_AT)

    def stat(original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        reach(path, _LOOKED_AT)
        return original(path, *args, **kwargs)

    def load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        reach(args[0] if args else kwargs.get("filename"), _READ)
        return original(*args, **kwargs)

    for leftover in carried:  # Native code may read it without our seeing.
        touch(leftover, _UNSEEN)
    on_audit({"open", "sqlite3.connect", "os.listdir", "os.scandir"}, audit)
    wrap(os, "stat", stat)
    when_imported("safetensors.torch", lambda module: wrap(module, "load_file", load))
