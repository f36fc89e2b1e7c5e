"""Running code of ours inside a thread that the program is about to start."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from samebits.runtime.faults import Part
from samebits.runtime.patching import shielded


def around_run(part: Part, thread: Any, around: Callable[[Callable[[], None]], None]) -> None:
    """Have the unstarted `thread` call `around(its run method)`, `shielded` by `part`. The latest call is outermost."""
    run = thread.run

    def run_once() -> None:
        vars(thread).pop("run", None)  # It would keep the thread alive in a cycle.
        shielded(part, around, run, (), {})

    thread.run = run_once
