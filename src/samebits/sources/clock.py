"""The clock. It is a knob only as the user's own code reads it, since the time-outs of libraries depend on it.

Two things vary. The *moment* moves the date, which a seed feels and a duration does not. The *pace* makes time pass
faster, as on a slower machine. Under control the clock is a counter that advances at each reading.

A run that is played the readings of another, libraries' too, gets the same durations and the same dates. Only the
number of seconds since 1970 that the user's code reads is still moved, so that what is computed from it still differs.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from samebits import causes
from samebits.recording.facts import Source
from samebits.recording.model import Site
from samebits.runtime import sites
from samebits.runtime.faults import guarded
from samebits.runtime.imports import when_imported
from samebits.runtime.patching import replace, wrap
from samebits.runtime.readings import CLOCK, OWN_CLOCK, readings_of
from samebits.runtime.session import Session, now
from samebits.sources._time_limits import TimeLimits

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
_FASTER = 1.5
_YEAR = 365 * 86_400
_WALL = "time"
_OTHERS = ("perf_counter", "monotonic", "process_time", "thread_time")
#: The modules of the standard library that put times into files.
_STAMPING = ("logging", "timeit", "gzip", "tarfile", "zipfile")
#: Functions that read the clock when their argument at this position is missing.
_CALENDAR = {"localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0, "strftime": 1}
READERS = [*(name + unit for name in (_WALL, *_OTHERS) for unit in ("", "_ns")), *_CALENDAR]


class Tick(NamedTuple):
    """The mean time between readings. A controlled clock that ticks by it lets a time budget last as long."""

    readings: int
    seconds: float


def install(session: Session) -> None:
    """Make each line that reads the time two knobs, for the moment and the pace."""
    clock = _Clock(session)
    for name in READERS:
        wrap(time, name, clock.calendar_reader(name) if name in _CALENDAR else clock.reader(name))
    when_imported("datetime", clock.patch_datetime)
    session.at_end.append(clock.report_tick)


class _Clock:
    def __init__(self, session: Session) -> None:
        self._session, self._tape, self._limits = session, readings_of(session), TimeLimits(session)
        self._controlled = "clock" in session.plan.inputs.control
        self._tick = max(1, round(session.plan.inputs.tick / _UNIT)) * _UNIT
        self._time, self._localtime = time.time, time.localtime
        self._first = self._last = self._readings = 0
        #: By clock, how far the last reading that was played lay from the real one.
        self._lags: dict[str, float] = {}

    def _read(self, name: str, real: float, *, as_date: bool = False) -> float | None:
        """What to show, or None for the real time. It is in nanoseconds if `name` ends in _ns."""
        frame = sites.caller()
        if frame is None or not _is_written_down(frame):
            return None
        clock, unit = name.removesuffix("_ns"), _SECOND if name.endswith("_ns") else 1
        is_own, shown, shift = sites.owner(frame) == sites.USER, real, 0.0
        if is_own:
            shown, shift = self._turn(sites.site_of(frame), real, unit, wall=clock == _WALL)
        else:
            self._limits.see_reading()
        if self._tape.is_playing:  # Once a line's readings run out, time goes on from the last that was played.
            shown = real + type(real)(self._lags.get(clock, 0) * unit)
        elif shift:
            shown += type(real)(shift * unit)
        played = self._tape.take(OWN_CLOCK if is_own else CLOCK, frame, [name, shown])
        if played is not None and played[0] == name:
            shown, self._lags[clock] = played[1], (played[1] - real) / unit
        if self._tape.is_playing and is_own and clock == _WALL and not as_date:
            shown += type(real)(_SHIFT * unit)
        return shown  # A second reading of the real clock would not be the one that was written down.

    def _turn(self, site: Site, real: float, unit: int, *, wall: bool) -> tuple[float, float]:
        """The time at the pace of this line, and the seconds by which its moment moves that."""
        session = self._session
        moment = session.turn(MOMENT, site, sites.DIRECT if wall else sites.THROUGH_LIBRARY, group=MOMENT.name)
        pace = _FASTER if session.turn(PACE, site, sites.THROUGH_LIBRARY, group=PACE.name) else 1.0
        if self._controlled:
            start = round(session.plan.inputs.epoch) if wall else 1000
            return start * unit + type(real)(session.lane.count(PACE.name) * self._tick * pace * unit), moment * _SHIFT
        self._last, self._readings = now(), self._readings + 1
        self._first = self._first or self._last
        # Only the wall clock moves: a deadline on another one may be handed to a library, which would wait a day.
        ahead = type(real)((pace - 1) * (self._last - self._first) / _SECOND * unit)
        return real + ahead, moment * _SHIFT if wall else 0

    def reader(self, name: str) -> Callable[..., float]:
        def read(original: Callable[[], float]) -> float:
            shown = self._read(name, real := original())
            return real if shown is None else shown

        return read

    def calendar_reader(self, name: str) -> Callable[..., Any]:
        def read(original: Callable[..., Any], *args: Any) -> Any:
            takes_seconds = name not in ("asctime", "strftime")
            if len(args) != _CALENDAR[name]:
                return original(self._moved(args[0], -1), *args[1:]) if args and takes_seconds else original(*args)
            if (shown := self._read(_WALL, self._time(), as_date=True)) is None:
                return original(*args)
            return original(*args, shown if takes_seconds else self._localtime(shown))

        return read

    def _moved(self, seconds: Any, direction: int) -> Any:
        """While readings are played: from the user's seconds to those of a date (-1), or back (1)."""
        if not self._tape.is_playing or not isinstance(seconds, int | float) or sites.calling_owner() != sites.USER:
            return seconds
        start = self._session.plan.inputs.epoch - 1 + (_SHIFT if direction < 0 else 0)
        return seconds + direction * _SHIFT if start <= seconds < start + _YEAR else seconds

    def patch_datetime(self, module: Any) -> None:
        real = dict(vars(module.datetime))
        read, moved = guarded(lambda: self._read(_WALL, self._time(), as_date=True)), guarded(self._moved)

        def now(cls: Any, tz: Any = None) -> Any:
            shown = read()
            return real["now"](cls, tz) if shown is None else real["fromtimestamp"](cls, shown, tz)

        def utcnow(cls: Any) -> Any:
            if (shown := read()) is None:
                return real["utcnow"](cls)
            return real["fromtimestamp"](cls, shown, module.timezone.utc).replace(tzinfo=None)

        def from_seconds(name: str) -> Callable[..., Any]:
            return lambda cls, timestamp, *args, **kw: real[name](cls, moved(timestamp, -1) or timestamp, *args, **kw)

        replace(module.datetime, "now", classmethod(now))
        replace(module.datetime, "utcnow", classmethod(utcnow))
        if self._tape.is_playing:
            for name in ("fromtimestamp", "utcfromtimestamp"):
                replace(module.datetime, name, classmethod(from_seconds(name)))
            wrap(module.datetime, "timestamp", lambda original, date: self._moved(original(date), 1))

    def report_tick(self) -> None:
        if self._readings > 1:
            self._session.report(Tick(self._readings, (self._last - self._first) / _SECOND / (self._readings - 1)))


def _is_written_down(frame: FrameType) -> bool:
    """Those that only wait for others by the clock are left alone."""
    module = str(frame.f_globals.get("__name__"))
    if sites.owner(frame) in (sites.STDLIB, sites.IMPORTER):
        return module in _STAMPING
    return not module.startswith("torch.distributed.")
