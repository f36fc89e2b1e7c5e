"""Files that an earlier run wrote. The supervisor lays them out; this notes which line first looks at each."""

from __future__ import annotations

import os
from typing import Any

from samebits import causes, variables
from samebits.files.caches import shown
from samebits.plan import leftover_knob
from samebits.recording.facts import Source
from samebits.runtime import sites
from samebits.runtime.patching import before, on_audit, wrap
from samebits.runtime.reads import on_read
from samebits.runtime.session import Session

WHAT = "the files that an earlier run left"

GROUP = "leftover"
_READ, _LOOKED_AT, _UNSEEN = sites.DIRECT, sites.THROUGH_LIBRARY, 1


def _source(path: str) -> Source:
    name = shown(path, os.environ.get(variables.PROJECT, os.sep))
    return Source(
        GROUP,
        causes.LEFTOVER_STATE,
        meaning=f"a run finds {name} as an earlier run left it, and that changes its results",
        pin="the files that a run starts with",
        fix="make the results the same with and without it, or clear it before each run (--prepare)",
    )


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

    def list_folder(event: str, arguments: tuple[Any, ...]) -> None:
        if sites.trace_back()[1] != sites.THROUGH_IMPORT:
            folder = absolute(arguments[0] or os.curdir)
            reach(folder, _LOOKED_AT)
            for leftover in carried:
                if os.path.dirname(leftover) == folder:
                    touch(leftover, _LOOKED_AT)

    for leftover in carried:  # Native code may read it without our seeing.
        touch(leftover, _UNSEEN)
    on_read(lambda path: reach(path, _READ))
    on_audit({"os.listdir", "os.scandir"}, list_folder)
    wrap(os, "stat", before(lambda path, *_, **__: reach(path, _LOOKED_AT)))
