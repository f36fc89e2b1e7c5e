"""Writes results and the ends of steps to the stream."""

from __future__ import annotations

import contextlib
import numbers
import os
from collections.abc import Callable
from typing import Any

import torch

from samebits import devices, marks
from samebits import torch_internals as internals
from samebits.probe.results.background import Background
from samebits.probe.results.contents import Part, parts_of, settled_parts
from samebits.probe.sbr.sink import Taper
from samebits.recording.device import item_later, settled
from samebits.recording.digest import PLAIN_TYPES, Quiet
from samebits.recording.events import AT_END, BACKGROUND, FINAL, MAIN, OUTPUT, READOUT, STEP, TASK, WATCH, WORKER, Site
from samebits.recording.hashing import hash_text
from samebits.recording.sbr.layout import BEFORE, EVALUATION, TRAINING
from samebits.runtime import backlog, sites
from samebits.runtime.patching import replace, wrap
from samebits.runtime.session import Lane, Session, now, sleep


def label_of(site: Site | None) -> str:
    """What matches a line between runs. The folder is left out, since it may be a temporary one."""
    return "" if site is None else f"{os.path.basename(site.file)}:{site.line}"


class Results:
    def __init__(self, session: Session, taper: Taper | None) -> None:
        self._session, self.taper = session, taper
        self._background = Background(session)
        replace(marks, "on_watch", self._watch)
        if devices.HAS_CUDA_BUILD:
            wrap(torch.cuda.CUDAGraph, "capture_begin", self._begin_capture)

    def _begin_capture(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self._session.backlog.flush()  # Waiting for the device would break the capture.
        self._session.cannot_observe("the ops, model calls and steps inside CUDA graphs")
        original(*args, **kwargs)

    def _in_turn(self, lane: Lane, is_on_device: bool, write: Callable[[], None]) -> None:
        session = self._session
        if lane is session.main and (is_on_device or session.backlog):
            session.backlog.add(write, backlog.RESULT)
        else:
            write()

    def wanted(self, kind: str) -> bool:
        lane = self._session.lane
        if lane.role == WORKER:  # Its results reach the main process if they matter; it also loads unused batches.
            return kind not in (OUTPUT, READOUT, BEFORE)
        if self.taper is None:
            return kind != BEFORE
        return self.taper.taping.samples(lane.step) or (kind in (OUTPUT, READOUT) and not lane.is_training)

    def add(self, kind: str, parts: list[Part], site: Site | None, label: str | None = None, value: Any = None) -> None:
        """`value` goes only on a tape."""
        if parts or kind == STEP:
            self.reserve(kind, site, label, value)(parts)

    def add_loss(self, loss: object) -> None:
        lane, taper = self._session.lane, self.taper
        if taper and lane.role in (MAIN, TASK) and self.wanted(STEP):
            number = _number(loss)
            self._in_turn(lane, callable(number), lambda: taper.add_loss(lane, settled(number)))

    def reserve(
        self, kind: str, site: Site | None, label: str | None = None, value: Any = None
    ) -> Callable[[list[Part]], None]:
        """Fix a result's place in the run now. The returned function writes it."""
        session, lane = self._session, self._session.lane
        if lane.role == WORKER:
            if kind in (STEP, WATCH):
                session.cannot_observe("steps and `watch` values inside loader workers")
            return lambda parts: None
        aside = (lane.role == BACKGROUND and kind in (OUTPUT, READOUT)) or (lane.role == TASK and kind == READOUT)
        if aside and not session.plan.background:
            if kind == OUTPUT and self.taper and session.folder is None:
                session.cannot_observe("model calls on background threads or in daemon processes")
            return lambda parts: self._background.add(kind, settled_parts(parts))
        if kind in (OUTPUT, READOUT):
            value = TRAINING if lane.is_training else EVALUATION
        label = label_of(site) if label is None else label
        step, nth = (AT_END, 0) if kind == FINAL else (lane.step, lane.count_in_step((kind, label)))
        process, key = session.name, (lane.name, step, kind, label, nth)

        def accept(parts: list[Part]) -> None:
            if session.name != process:  # Inherited through a fork.
                return
            if self.taper:
                self.taper.expect(lane, kind)
            if not devices.MAY_USE_TRITON:
                return write(parts, value, now())
            time, is_on_device = now(), callable(value) or any(callable(part.digest) for part in parts)
            self._in_turn(lane, is_on_device, lambda: write(settled_parts(parts), settled(value), time))

        def write(parts: list[Part], value: Any, time: int) -> None:
            parts = sorted(parts)
            if self.taper:
                name = label if kind == WATCH else label.partition(" ")[0] if kind == FINAL else ""
                self.taper.add(lane, kind, name, parts, site, value)
            if session.folder is None or kind == BEFORE:
                return
            names = [part.name for part in parts]
            names_id, digests = hash_text("\0".join(names)), "".join(part.digest for part in parts)
            if session.first_time(names_id):
                session.emit("names", names_id, names)
            storages = [part.storage for part in parts] if session.plan.ops else []
            digest = hash_text(names_id + digests)
            session.emit(
                "results", time, *key, digest, session.rank, *(site or (None, None)), names_id, digests, storages
            )

        return accept

    def end_step(self, parts: list[Part]) -> None:
        session, lane = self._session, self._session.lane
        if self.wanted(STEP):
            self.add(STEP, parts, sites.user_site(sites.caller()), label="")
        if lane is session.main:
            session.backlog.flush()
        if self.taper and lane.role != WORKER:
            self.taper.end_step(lane)
        lane.end_step()
        self._background.end_step()
        for action in session.after_step:
            action()
        if lane.step == session.plan.steps and lane.role != WORKER:
            session.fact("world-size", session.world_size)
            session.end("limit")
            while True:  # Leaving would break the other ranks, or let a shell script go on. The runner stops us all.
                sleep(60)

    def _watch(self, name: str, value: object) -> None:
        parts = parts_of(value, objects=True, scalars=True)
        if not parts and not isinstance(value, list | tuple | dict | set):
            self._session.cannot_observe(f"the `watch` value {name!r}: samebits cannot digest a {type(value).__name__}")
        self.add(WATCH, parts, sites.user_site(sites.caller()), name, _number(value) if self.taper else None)


def _number(value: Any) -> float | Callable[[], float | None] | None:
    if type(value) in PLAIN_TYPES and not internals.is_building_graph():
        if devices.MAY_USE_TRITON and (item := item_later(value)):
            return lambda: _as_float(item())
        with Quiet(), contextlib.suppress(RuntimeError, NotImplementedError):
            value = internals.plain_item(value) if value.numel() == 1 else None
    return _as_float(value)


def _as_float(value: Any) -> float | None:
    with contextlib.suppress(OverflowError):
        return float(value) if isinstance(value, numbers.Real) else None
    return None
