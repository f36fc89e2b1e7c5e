"""The clock, as the user's own code reads it. Libraries always get the real one, since their time-outs depend on it.

Two things vary. The *moment* moves the date, which a seed feels and a duration does not. The *pace* makes time pass
faster, as on a slower machine. Under control the clock is a counter that advances at each reading.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from samebits import causes
from samebits.recording.facts import Source
from samebits.runtime import sites
from samebits.runtime.faults import guarded
from samebits.runtime.imports import when_imported
from samebits.runtime.patching import replace, wrap
from samebits.runtime.session import Session, now

WHAT = "the clock"
IN_PROCESS = True

MOMENT = Source(
    "clock",
    causes.CLOCK,
    meaning="the time is read here, and it reaches a seed or a result",
    pin="the time read here",
    fix="use a fixed value here; to vary a seed, pass it in and log it",
    control="clock",
    separate=True,
)
PACE = Source(
    "elapsed-time",
    causes.CLOCK,
    meaning="elapsed time is measured here, and a result depends on it",
    pin="the pace of the clock",
    fix="count steps or samples instead of seconds",
    control="clock",
)

_SECOND = 10**9
# Whole multiples of a power of two, so that moving the moment leaves every duration exactly as it was.
_UNIT = 2.0**-18
_SHIFT = 90_061 + 97_345 * _UNIT  # A day, an hour, a minute, a second, and a little.
FASTER = 1.5
_WALL = ("time",)
_OTHERS = ("perf_counter", "monotonic", "process_time")
#: Functions that read the clock when their argument at this position is missing.
_CALENDAR = {"localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0, "strftime": 1}


class Tick(NamedTuple):
    """The mean time between readings. A controlled clock that ticks by it lets a time budget last as long."""

    readings: int
    seconds: float


def install(session: Session) -> None:
    """Make each line that reads the time two knobs, for the moment and the pace."""
    clock = _Clock(session)
    for name in _WALL + _OTHERS:
        wrap(time, name, clock.reader(wall=name in _WALL, nanoseconds=False))
        wrap(time, f"{name}_ns", clock.reader(wall=name in _WALL, nanoseconds=True))
    for name in _CALENDAR:
        wrap(time, name, clock.calendar_reader(name))
    when_imported("datetime", clock.patch_datetime)
    session.at_end.append(clock.report_tick)


class _Clock:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._controlled = "clock" in session.plan.inputs.control
        self._tick = max(1, round(session.plan.inputs.tick / _UNIT)) * _UNIT
        self._time, self._localtime = time.time, time.localtime
        self._first = self._last = self._readings = 0

    def _read(self, real: float, wall: bool) -> tuple[float, float] | None:
        """The time to show and the shift to add to it, or None to show the real time."""
        session, site = self._session, sites.users_call()
        if site is None:
            return None
        moment = session.turn(MOMENT, site, sites.DIRECT if wall else sites.THROUGH_LIBRARY, group=MOMENT.name)
        pace = FASTER if session.turn(PACE, site, sites.THROUGH_LIBRARY, group=PACE.name) else 1.0
        if self._controlled:
            start = round(session.plan.inputs.epoch) if wall else 1000
            return start + session.lane.count(PACE.name) * self._tick * pace, moment * _SHIFT
        self._last, self._readings = now(), self._readings + 1
        self._first = self._first or self._last
        # Only the wall clock moves: a deadline on another one may be handed to a library, which would wait a day.
        return real + (pace - 1) * (self._last - self._first) / _SECOND, moment * _SHIFT if wall else 0

    def reader(self, *, wall: bool, nanoseconds: bool) -> Callable[..., float]:
        def read(original: Callable[[], float]) -> float:
            real = original()
            shown = self._read(real / _SECOND if nanoseconds else real, wall)
            if shown is None:
                return real
            if not nanoseconds:
                return sum(shown)
            whole, fraction = divmod(shown[0], 1)
            fine = 0 if self._controlled else real % 1000  # A float has no room for these digits.
            return int(whole) * _SECOND + int(fraction * _SECOND) + int(shown[1] * _SECOND) + fine

        return read

    def calendar_reader(self, name: str) -> Callable[..., Any]:
        def read(original: Callable[..., Any], *args: Any) -> Any:
            shown = self._read(self._time(), wall=True) if len(args) == _CALENDAR[name] else None
            if shown is None:
                return original(*args)
            return original(*args, self._localtime(sum(shown)) if name in ("asctime", "strftime") else sum(shown))

        return read

    def patch_datetime(self, module: Any) -> None:
        real_now, real_utcnow = vars(module.datetime)["now"], vars(module.datetime)["utcnow"]
        read = guarded(lambda: self._read(self._time(), wall=True))

        def now(cls: Any, tz: Any = None) -> Any:
            shown = read()
            return real_now.__get__(None, cls)(tz) if shown is None else cls.fromtimestamp(sum(shown), tz)

        def utcnow(cls: Any) -> Any:
            shown = read()
            if shown is None:
                return real_utcnow.__get__(None, cls)()
            return cls.fromtimestamp(sum(shown), module.timezone.utc).replace(tzinfo=None)

        replace(module.datetime, "now", classmethod(now))
        replace(module.datetime, "utcnow", classmethod(utcnow))

    def report_tick(self) -> None:
        if self._readings > 1:
            self._session.report(Tick(self._readings, (self._last - self._first) / _SECOND / (self._readings - 1)))
