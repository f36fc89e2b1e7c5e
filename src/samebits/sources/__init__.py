"""The ways in which the outside leaks into a run, one to a file.

Each has an `install(session)`, and reports every knob that the program reaches through `Session.turn`. The setting
that comes back does the rest: an equal one holds the source still, and a different one varies it. A source that is safe
to hold still in a real run also has a `pin(pinning)`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samebits.plan import Pins
    from samebits.runtime.session import Session

#: Those that can be varied in a process that is already running, and let go of again.
IN_PROCESS = ("clock", "completion", "entropy", "memory", "numpy_random", "python_random", "reductions", "torch_random")
_ALL = sorted(
    (*IN_PROCESS, "environment", "hashes", "leftovers", "listings", "processor", "ranks", "sets", "threads", "workers")
)
_PINNED = (
    "completion",
    "environment",
    "listings",
    "memory",
    "numpy_random",
    "processor",
    "python_random",
    "reductions",
    "torch_random",
)


def install(session: Session, names: Iterable[str] = _ALL) -> None:
    for module in _modules(names):
        module.install(session)


def pin(session: Session, pins: Pins) -> None:
    from samebits.sources._pinning import Pinning

    pinning = Pinning(session, pins)
    for module in _modules(_PINNED):
        module.pin(pinning)


def _modules(names: Iterable[str]) -> list[Any]:
    return [__import__(f"{__name__}.{name}", fromlist=["install"]) for name in names]
