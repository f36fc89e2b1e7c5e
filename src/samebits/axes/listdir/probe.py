"""Setting 0 is the real order of a listing, 1 is sorted, and 2 is about the reverse of that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from samebits import causes
from samebits.recording.facts import Source
from samebits.runtime import sites
from samebits.runtime.session import Session
from samebits.sources._orders import arrange
from samebits.sources.listings import put_in_order

LISTING = Source(
    "listing-order",
    causes.Cause("file-order", causes.ARGUMENTS),
    meaning="a folder is listed here, in an order that differs between file systems and between copies",
    pin="the order of that listing",
    fix="put sorted(...) around the listing",
    axis="listdir",
    cure="",
)

#: Their listings serve to clean up, to copy or to find code, and don't reach the program.
_HOUSEKEEPING = ("shutil", "importlib", "importlib_metadata", "pkgutil", "pkg_resources")


def install(session: Session) -> None:
    """Make each line that lists a folder a knob."""

    def order(entries: list[Any], key: Callable[[Any], Any] | None) -> list[Any]:
        frame = sites.caller()
        site, route = sites.trace_back()
        asker = str(frame and frame.f_globals.get("__name__")).partition(".")[0]
        if len(entries) < 2 or route == sites.THROUGH_IMPORT or asker in _HOUSEKEEPING:
            return entries
        setting = session.turn(LISTING, site or session.lane.site, route)
        return arrange(sorted(entries, key=key), setting - 1) if setting else entries

    put_in_order(order)
