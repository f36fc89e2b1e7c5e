"""The ways in which the outside leaks into a run, one to a file.

Each has an `install(session)`, and reports every knob that the program reaches through `Session.turn`. The setting
that comes back does the rest: an equal one holds the source still, and a different one varies it. A source that is safe
to hold still in a real run also has a `pin(pinning)`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samebits.plan import Pins
    from samebits.runtime.session import Session

#: Those that can be varied in a process that is already running, and let go of again.
IN_PROCESS = ("clock", "completion", "entropy", "memory", "numpy_random", "python_random", "reductions", "torch_random")
#: What each is about, for the report of a fault in it.
_ALL = {
    "clock": "the clock",
    "completion": "the order in which tasks and batches finish",
    "entropy": "the system's entropy and the process id",
    "environment": "environment variables",
    "hashes": "hashes and addresses",
    "leftovers": "the files that an earlier run left",
    "listings": "the order of listings",
    "memory": "fresh memory",
    "numpy_random": "NumPy's generators",
    "processor": "the thread count and the instruction set",
    "python_random": "the generators of Python's random",
    "reductions": "the choice of deterministic algorithms",
    "sets": "the order of sets",
    "threads": "the order in which threads run",
    "torch_random": "PyTorch's generators",
}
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
    """Observe and vary these sources."""
    _set_up(session, names, lambda module: module.install(session))


def pin(session: Session, pins: Pins) -> None:
    """Hold still every source for which that is safe."""
    from samebits.sources._pinning import Pinning

    pinning = Pinning(session, pins)
    _set_up(session, _PINNED, lambda module: module.pin(pinning))


def _set_up(session: Session, names: Iterable[str], action: Callable[[Any], None]) -> None:
    """Each source is a part of the probe. All are imported first, since they take hold of what others will patch."""
    modules = {name: __import__(f"{__name__}.{name}", fromlist=["install"]) for name in names}
    for name, module in modules.items():
        if not session.probe.is_off:
            with session.probe.part(_ALL[name]):
                action(module)
