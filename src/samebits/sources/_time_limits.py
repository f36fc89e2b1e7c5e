"""Notices a library that works until its time is up. Its clock is no knob, so two runs may get equally far by luck."""

from __future__ import annotations

import dis
import functools
from types import CodeType, FrameType

from samebits.recording.facts import TimeLimit
from samebits.recording.model import Site
from samebits.runtime import sites
from samebits.runtime.session import Session, now
from samebits.sources._libraries import library_frames

_USUAL = frozenset({"time_limit", "time_budget", "max_time", "max_seconds"})
#: What libraries call a limit in seconds. A `timeout` that is not the user's own is mostly for a lock or a server.
_ARGUMENTS = _USUAL | {"timeout"}
#: `_duration` is that of Lightning's Timer.
_ATTRIBUTES = _USUAL | {f"_{name}" for name in _USUAL} | {"_duration"}
#: This much of a limit, and a slower machine would reach it.
_NEARLY = 2 / 3


class TimeLimits:
    """Reports a limit once the library has watched the clock for about that long. Most are never reached."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._first_readings: dict[Site, int] = {}

    def see_reading(self) -> None:
        """A library reads the clock. Its limit is an argument of the user's call, or an attribute near the reader."""
        frames = library_frames()
        if not frames or (site := sites.user_site(frames[-1])) is None:
            return
        seconds = (now() - self._first_readings.setdefault(site, now())) / 1e9
        limits = _arguments(frames[-1]) + [value for frame in frames[:2] for value in _attributes(frame)]
        if any(isinstance(limit, int | float) and 0 < _NEARLY * limit <= seconds for limit in limits):
            self._session.report_once(TimeLimit(sites.library_called(frames[-1]), site))


def _arguments(frame: FrameType) -> list[object]:
    return [frame.f_locals.get(name) for name in _names_of_limits(frame.f_code)[0]]


def _attributes(frame: FrameType) -> list[object]:
    return [getattr(frame.f_locals.get("self"), "__dict__", {}).get(name) for name in _names_of_limits(frame.f_code)[1]]


@functools.lru_cache(1024)
def _names_of_limits(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Its variables that may hold one, and the attributes that it reads."""
    if "locals" in code.co_names:  # Looking at its variables could change the dict that this has given it.
        return frozenset(), frozenset()
    attributes = _ATTRIBUTES.intersection(code.co_names)
    read = (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_ATTR") if attributes else ()
    return _ARGUMENTS.intersection(code.co_varnames), attributes.intersection(read)
