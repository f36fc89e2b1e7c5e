"""The order of a directory listing, which the file system chooses. `glob`, `os.walk` and pathlib all pass it on."""

from __future__ import annotations

import operator
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from samebits.runtime.faults import for_program, guarded
from samebits.runtime.patching import replace, wrap
from samebits.sources._pinning import Pinning

WHAT = "the order of listings"

#: Classes that took hold of the functions if they were imported before us, by Python version.
_HOLDERS = (("pathlib", "_NormalAccessor"), ("glob", "_StringGlobber"))

Order = Callable[[list[Any], Callable[[Any], Any] | None], list[Any]]


def pin(pinning: Pinning) -> None:
    """Sort every listing."""
    put_in_order(lambda entries, key: sorted(entries, key=key))


def put_in_order(order: Order) -> None:
    """Pass every listing through `order`, with the function that gives the name of an entry."""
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
