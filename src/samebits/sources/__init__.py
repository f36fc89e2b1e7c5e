"""The ways in which the outside reaches a run, one to a file. Those that begin with an underscore are their helpers.

Each file says in `WHAT` what it is about, for the report of a fault in it. Its `install(session)` patches the way in,
and reports every knob that the program reaches through `Session.turn`. The setting that comes back does the rest: an
equal one holds the source still, and a different one varies it. With `IN_PROCESS = True` it says that this can be done
in a process that is already running, and undone. If it is safe to hold still in a real run, it has a `pin(pinning)`.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samebits.plan import Pins
    from samebits.runtime.session import Session

_NAMES = sorted(file[:-3] for file in os.listdir(__path__[0]) if file.endswith(".py") and file[0].isalpha())


def install(session: Session, *, in_process: bool = False) -> None:
    """Observe and vary the sources."""
    _set_up(session, "IN_PROCESS" if in_process else "install", "install", session)


def pin(session: Session, pins: Pins) -> None:
    """Hold still every source for which that is safe."""
    from samebits.sources._pinning import Pinning

    _set_up(session, "pin", "pin", Pinning(session, pins))


def _set_up(session: Session, mark: str, function: str, argument: Any) -> None:
    """Each source is a part of the probe. All are imported first, since they take hold of what others will patch."""
    for module in [__import__(f"{__name__}.{name}", fromlist=["WHAT"]) for name in _NAMES]:
        if hasattr(module, mark) and not session.probe.is_off:
            with session.probe.part(module.WHAT):
                getattr(module, function)(argument)
