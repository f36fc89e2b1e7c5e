"""The ways in which the outside leaks into a run, one to a file.

Each has an `install(session)`, and reports every knob that the program reaches through `Session.turn`. The setting
that comes back does the rest: an equal one pins the source, and a different one varies it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from samebits.runtime.session import Session

_SOURCES = (
    "clock",
    "completion",
    "entropy",
    "hashes",
    "leftovers",
    "memory",
    "numpy_random",
    "python_random",
    "reductions",
    "sets",
    "threads",
    "torch_random",
)


def install(session: Session) -> None:
    modules = [__import__(f"{__name__}.{name}", fromlist=["install"]) for name in _SOURCES]
    for module in modules:
        module.install(session)
