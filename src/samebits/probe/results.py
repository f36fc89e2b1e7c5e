"""Writes results and the ends of steps to the stream."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

from samebits import marks
from samebits.probe.background import Background
from samebits.probe.contents import Part, parts_of
from samebits.recording.events import AT_END, BACKGROUND, FINAL, OUTPUT, READOUT, STEP, TASK, WATCH, WORKER, Site
from samebits.recording.hashing import hash_text
from samebits.runtime import sites
from samebits.runtime.patching import replace
from samebits.runtime.session import Session, now, sleep


def label_of(site: Site | None) -> str:
    """What matches a line between runs. The folder is left out, since it may be a temporary one."""
    return "" if site is None else f"{os.path.basename(site.file)}:{site.line}"


class Results:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._background = Background(session)
        replace(marks, "on_watch", self._watch)

    def wanted(self, kind: str) -> bool:
        """A loader worker's results reach the main process if they matter; it also loads batches that go unused."""
        return self._session.lane.role != WORKER or kind not in (OUTPUT, READOUT)

    def add(self, kind: str, parts: list[Part], site: Site | None, label: str | None = None) -> None:
        if parts or kind == STEP:
            self.reserve(kind, site, label)(parts)

    def reserve(self, kind: str, site: Site | None, label: str | None = None) -> Callable[[list[Part]], None]:
        """Fix a result's place in the run now. The returned function writes it."""
        session, lane = self._session, self._session.lane
        if lane.role == WORKER:
            if kind in (STEP, WATCH):
                session.cannot_observe("steps and `watch` values inside loader workers")
            return lambda parts: None
        aside = (lane.role == BACKGROUND and kind in (OUTPUT, READOUT)) or (lane.role == TASK and kind == READOUT)
        if aside and not session.plan.background:
            return functools.partial(self._background.add, kind)
        label = label_of(site) if label is None else label
        step, nth = (AT_END, 0) if kind == FINAL else (lane.step, lane.count_in_step((kind, label)))
        process, key = session.name, (lane.name, step, kind, label, nth)

        def write(parts: list[Part]) -> None:
            if session.name != process:  # Inherited through a fork.
                return
            parts = sorted(parts, key=lambda part: (part.name, part.digest))
            names = [part.name for part in parts]
            names_id, digests = hash_text("\0".join(names)), "".join(part.digest for part in parts)
            if session.first_time(names_id):
                session.emit("names", names_id, names)
            storages = [part.storage for part in parts] if session.plan.ops else []
            digest = hash_text(names_id + digests)
            session.emit(
                "results", now(), *key, digest, session.rank, *(site or (None, None)), names_id, digests, storages
            )

        return write

    def end_step(self, parts: list[Part]) -> None:
        session, lane = self._session, self._session.lane
        self.add(STEP, parts, sites.user_site(sites.caller()), label="")
        lane.end_step()
        self._background.end_step()
        if lane.step == session.plan.steps and lane.role != WORKER:
            session.fact("world-size", session.world_size)
            session.end("limit")
            while True:  # Leaving would break the other ranks, or let a shell script go on. The runner stops us all.
                sleep(60)

    def _watch(self, name: str, value: object) -> None:
        parts = parts_of(value, objects=True, scalars=True)
        if not parts and not isinstance(value, list | tuple | dict | set):
            self._session.cannot_observe(f"the `watch` value {name!r}: samebits cannot digest a {type(value).__name__}")
        self.add(WATCH, parts, sites.user_site(sites.caller()), label=name)
