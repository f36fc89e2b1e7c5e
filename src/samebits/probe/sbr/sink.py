"""Turns the results and ops of a process into the frames of a tape."""

from __future__ import annotations

import _thread
import contextlib
import functools
import hashlib
import linecache
import math
import os
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from samebits.plan import Taping
from samebits.probe.sbr import conditions, inputs
from samebits.recording.events import FINAL, MAIN, READOUT, SAVE, Op, Site
from samebits.recording.hashing import hash_text
from samebits.recording.sbr import layout, writer
from samebits.runtime import claims
from samebits.runtime.patching import wrap
from samebits.runtime.session import Lane, Session

if TYPE_CHECKING:
    from samebits.probe.results.contents import Part

#: A long step is written in pieces. By count and not by time, so that equal runs have equal frames.
_RESULTS_IN_FRAME, _OPS_IN_FRAME = 256, 1024
_MOST_FINALS = 1000


@dataclass
class _Pending:
    """What one lane has not written yet."""

    process: str
    id: bytes
    link: bytes = layout.START
    results: list[tuple[layout.Entry, bytes]] = field(default_factory=list)
    ops: list[layout.TapedOp] = field(default_factory=list)
    ops_in_step: int = 0
    loss: float = math.nan
    has_watched_loss: bool = False
    has_conditions: bool = False


class Taper:
    def __init__(self, session: Session, taping: Taping) -> None:
        self._session, self.taping = session, taping
        self._has_failed, self._exit_status = False, None
        self._start_afresh()
        session.listener = self
        session.in_new_process.append(self._start_afresh)
        wrap(sys, "exit", self._exit)
        inputs.observe(taping, self._write, self.blind)
        if session.name == "main":
            self._write([self._state_note("running")])

    def _start_afresh(self) -> None:
        self._lock = _thread.RLock()
        self._writer: writer.Writer | None = None
        self._notes: list[bytes] = []
        self._finals: list[tuple[layout.Entry, bytes]] = []
        self._root: str | None = None
        self._is_declared = False

    def _exit(self, original: Callable[..., None], status: Any = None) -> None:
        self._exit_status = status
        original(status)

    def expect(self, lane: Lane, kind: str) -> None:
        """Note the conditions when a frame's first result is made. A context may have closed when it is written."""
        pending = self._pending(lane)
        if not (pending.has_conditions or (kind == FINAL and lane is self._session.main)):
            pending.has_conditions = True
            self._note_conditions(with_settings=True, with_surroundings=self._session.first_time("surroundings"))

    def add(self, lane: Lane, kind: str, name: str, parts: list[Part], site: Site | None, value: Any = None) -> None:
        """The parts are sorted by name."""
        pending = self._pending(lane)
        names, digests, storages = zip(*parts, strict=True) if parts else ((), (), ())
        if self._session.first_time(("taped", names_id := hash_text("\0".join(names)))):
            self._notes.append(writer.note("names", id=names_id, names=names))
        kept = list(storages) if self.taping.has_ops(lane.step) and kind != FINAL else []
        file, line = (inputs.shown(site.file, self.taping.root), site.line) if site else (None, None)
        entry = layout.Entry(kind, name, names_id, len(parts), file, line, value, pending.ops_in_step, kept)
        result = entry, bytes.fromhex("".join(digests))
        if kind == FINAL and lane is self._session.main:  # They wait for the end, whenever the model was let go of.
            self._finals += [result] * (len(self._finals) < _MOST_FINALS)
            return
        pending.results.append(result)
        if name == "loss" and isinstance(value, int | float):
            pending.loss, pending.has_watched_loss = float(value), True
        # A task's process may be ended without warning.
        if len(pending.results) >= _RESULTS_IN_FRAME or lane is not self._session.main:
            self.flush(lane)

    def add_loss(self, lane: Lane, loss: float | None) -> None:
        pending = self._pending(lane)
        if loss is not None and not pending.has_watched_loss:
            pending.loss = loss if math.isnan(pending.loss) else pending.loss + loss

    def add_op(self, lane: Lane, op: Op) -> None:
        pending, file = self._pending(lane), op.file and inputs.shown(op.file, self.taping.root)
        place = file, op.line, _text_of(op.file, op.line), op.module, op.phase
        pending.ops.append(layout.TapedOp(op.op, *place, op.flags, op.scalars, op.generator, op.inputs, op.outputs))
        pending.ops_in_step += 1
        if len(pending.ops) >= _OPS_IN_FRAME:
            self._write(self._ops_frames(lane, pending))

    def flush(self, lane: Lane, *, ends_step: bool = False) -> None:
        pending = self._pending(lane)
        results, pending.results, pending.has_conditions = pending.results, [], False
        hard, soft = hashlib.sha256(), hashlib.sha256()
        for entry, digests in results:
            identity = f"{entry.kind} {entry.name} {entry.names} {entry.value if entry.kind == FINAL else ''}\0"
            (soft if entry.kind == READOUT else hard).update(identity.encode(errors="replace") + digests)
        key = layout.KEY.pack(lane.step, ends_step, len(results), hard.digest(), soft.digest())
        pending.link = layout.chained(pending.link, key)
        text = writer.encode([entry for entry, _ in results]).encode()
        head = layout.RESULTS_HEAD.pack(
            pending.id, key, pending.loss if ends_step else math.nan, pending.link, len(text)
        )
        frame = writer.frame(layout.RESULTS, b"".join([head, text, *(digests for _, digests in results)]))
        self._write([*self._ops_frames(lane, pending), frame])

    def end_step(self, lane: Lane) -> None:
        pending = self._pending(lane)
        if self.taping.samples(lane.step) or pending.results:
            self.flush(lane, ends_step=True)
        pending.ops_in_step, pending.loss = 0, math.nan

    def new_save(self, lane: Lane) -> str:
        """The id by which notes refer to the lane's next save."""
        return f"{self._pending(lane).id.hex()}-{lane.count((SAVE, 'taped'))}"

    def note(self, kind: str, **fields: Any) -> None:
        """Write a note at once."""
        self._write([writer.note(kind, **fields)])

    def blind(self, what: str) -> None:
        self.note("blind", what=what)

    def end(self, state: str) -> None:
        main = self._session.main
        if main.taped is not None and main.taped.process == self._session.name:
            if state == "finished":
                main.taped.results += self._finals
                self.flush(main)
            self._note_conditions(with_settings=False, with_surroundings=True)
        if self._is_declared:
            self._notes.append(self._state_note("failed" if self._exit_status and state == "finished" else state))
        if self._notes:
            self._write([])

    def _state_note(self, state: str) -> bytes:
        self._is_declared = True
        return writer.note("process", name=self._session.name, state=state)

    def _pending(self, lane: Lane) -> _Pending:
        session = self._session
        if lane.taped is None or lane.taped.process != session.name:
            if self._root is None:
                # A shell may start several programs as one rank.
                again = claims.first_free(f"tape {session.main.stream}")
                self._root = f"#{again}" if again else ""
                if session.role == MAIN and not self._is_declared:
                    self._notes.append(self._state_note("running"))
            name, is_main = lane.stream + self._root, lane is session.main and lane.role == MAIN
            lane.taped = _Pending(session.name, layout.lane_id(name))
            self._notes.append(writer.note("lane", name=name, rank=session.rank, main=is_main))
        pending: _Pending = lane.taped
        return pending

    def _ops_frames(self, lane: Lane, pending: _Pending) -> list[bytes]:
        ops, pending.ops = pending.ops, []
        if not ops:
            return []
        rows = zlib.compress(writer.encode(ops).encode(), 1)
        return [writer.frame(layout.OPS, layout.OPS_HEAD.pack(pending.id, lane.step) + rows)]

    def _note_conditions(self, *, with_settings: bool, with_surroundings: bool) -> None:
        values = conditions.settings() if with_settings else {}
        if with_surroundings:
            values |= conditions.surroundings()
            self._notes += inputs.source_notes(self.taping, self._session.first_time)
        values = {name: value for name, value in values.items() if self._session.first_time((name, value))}
        if values:
            self._notes.append(writer.note("conditions", rank=self._session.rank, values=values))

    def _write(self, frames: list[bytes]) -> None:
        """A full disk must not end the training, so the recording stops instead, and lacks its end marker."""
        if self._has_failed:
            return
        try:
            with self._lock:  # A frame must not overtake the notes that it refers to.
                notes = self._notes[: (count := len(self._notes))]
                del self._notes[:count]
                self._writer = self._writer or writer.Writer(self.taping.path, self.taping.inode)
                self._writer.append(notes + frames)
        except OSError as error:
            self._has_failed = True
            if claims.claim("cannot record"):
                with contextlib.suppress(OSError):
                    os.write(2, os.fsencode(f"samebits: the recording stops here, and the program goes on: {error}\n"))


@functools.lru_cache(maxsize=1 << 14)
def _text_of(file: str | None, line: int | None) -> int:
    return zlib.crc32(linecache.getline(file or "", line or 0).partition("  #")[0].strip().encode(errors="replace"))
