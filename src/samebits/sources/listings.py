"""The order of a directory listing, which the file system chooses. `glob`, `os.walk` and pathlib all pass it on.

Setting 0 is the real order, 1 is sorted, and 2 is about the reverse of that.
"""

from __future__ import annotations

import operator
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from samebits.plan import LISTDIR
from samebits.recording.events import Leak
from samebits.runtime import sites
from samebits.runtime.faults import for_program, guarded
from samebits.runtime.patching import replace, wrap
from samebits.runtime.session import Session
from samebits.sources._orders import arrange
from samebits.sources._pinning import Pinning

LISTING = Leak(
    "listing-order",
    "file-order",
    meaning="a folder is listed here, in an order that differs between file systems and between copies",
    pin="the order of that listing",
    fix="put sorted(...) around the listing",
    axis=LISTDIR,
    cure="",
)

#: Their listings serve to clean up, to copy or to find code, and don't reach the program.
_HOUSEKEEPING = ("shutil", "importlib", "importlib_metadata", "pkgutil", "pkg_resources")
#: Classes that took hold of the functions if they were imported before us, by Python version.
_HOLDERS = (("pathlib", "_NormalAccessor"), ("glob", "_StringGlobber"))

Order = Callable[[list[Any], Callable[[Any], Any] | None], list[Any]]


def install(session: Session) -> None:
    def order(entries: list[Any], key: Callable[[Any], Any] | None) -> list[Any]:
        frame = sites.caller()
        site, route = sites.trace_back()
        asker = str(frame and frame.f_globals.get("__name__")).partition(".")[0]
        if len(entries) < 2 or route == sites.THROUGH_IMPORT or asker in _HOUSEKEEPING:
            return entries
        setting = session.turn(LISTING, site or session.lane.site, route)
        return arrange(sorted(entries, key=key), setting - 1) if setting else entries

    if LISTDIR in session.plan.axes:
        _put_in_order(order)


def pin(pinning: Pinning) -> None:
    _put_in_order(lambda entries, key: sorted(entries, key=key))


def _put_in_order(order: Order) -> None:
    in_order = guarded(order)  # By itself, since a scan is used up by then.

    def listdir(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        entries: list[Any] = original(*args, **kwargs)
        return in_order(entries, None) or entries

    def scandir(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> _Scan:
        with original(*args, **kwargs) as scan:
            entries: list[Any] = for_program(list, scan)
        return _Scan(in_order(entries, operator.attrgetter("name")) or entries)

    for name, around in (("listdir", listdir), ("scandir", scandir)):
        wrap(os, name, around)
        for module, holder in _HOLDERS:
            if name in vars(cls := getattr(sys.modules.get(module), holder, object)):
                replace(cls, name, getattr(os, name))


class _Scan:
    """Stands for the iterator of `os.scandir`."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries: Iterator[Any] = iter(entries)

    def __iter__(self) -> _Scan:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> _Scan:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
