"""Seeds for generators that would have taken theirs from the system."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from samebits.recording.events import WORKER, Leak, Site
from samebits.recording.hashing import hash_text
from samebits.runtime import sites
from samebits.runtime.session import Session

#: Given a seed, the outcomes of a few coin flips, each made as the first draw in one of the usual ways.
Flips = Callable[[int], Sequence[object]]


def seed_for(session: Session, knob: str, setting: int, flips: Flips | None) -> int:
    """The seed for this use of `knob`. At its first use, setting 1 turns every flip of setting 0 the other way.

    Otherwise a program whose only unseeded draw is a coin flip would pass for reproducible half the time.
    """
    lane = session.lane
    use = lane.count(knob)

    def candidate(setting: int, attempt: int) -> int:
        return int(hash_text(f"{lane.name} {knob} {use} {setting} {attempt}"), 16) >> 32

    if setting == 1 and use == 0 and flips is not None:
        usual = flips(candidate(0, 0))
        for attempt in range(1000):
            if all(ours != theirs for ours, theirs in zip(flips(candidate(1, attempt)), usual, strict=True)):
                return candidate(1, attempt)
    return candidate(setting, 0)


def seed_at_caller(session: Session, leak: Leak, flips: Flips, *, family: str = "") -> int:
    site, route = sites.trace_back()
    site = site or session.lane.site
    knob = f"{leak.name}@{site}"
    setting = session.turn(leak, site, route, knob=knob, family=family)
    return seed_for(session, knob, setting, None if route == sites.THROUGH_IMPORT else flips)


class GlobalGenerator:
    """Follows a global generator from import until the program seeds it.

    Until then, the first draw from each line reseeds it by that line's knob. The lines form one family, since one
    seed cures them all, and the first line that matters is the origin.
    """

    def __init__(self, session: Session, leak: Leak, flips: Flips, reseed: Callable[[int], object]) -> None:
        self._session, self._leak, self._flips, self._reseed = session, leak, flips, reseed
        self._drawn_at: set[Site | None] = set()

    def start(self) -> None:
        self._drawn_at.clear()
        name = self._leak.name
        setting = self._session.turn(self._leak, None, 0, knob=name, family=name)
        self._reseed(seed_for(self._session, name, setting, None))

    def before_draw(self) -> None:
        site, route = sites.trace_back()
        if site not in self._drawn_at and route != sites.THROUGH_IMPORT:
            self._drawn_at.add(site)
            self._reseed(seed_at_caller(self._session, self._leak, self._flips, family=self._leak.name))

    def seeded(self) -> None:
        if self._drawn_at:
            note_late_seed(self._session, self._leak)


def note_late_seed(session: Session, leak: Leak) -> None:
    site = sites.trace_back()[0]
    if site is not None and session.role != WORKER:
        session.fact("late-seed", [leak.name, *site])
