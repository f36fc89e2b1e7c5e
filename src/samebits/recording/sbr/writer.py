"""Appends to a .sbr file. Every process of a run does so by itself, so no process of ours has to outlive a kill.

A frame counts once the header says so, and the header is one small write. A reader can therefore tell a run that was
killed, which leaves at most some bytes too many, from a file that was cut short.
"""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Iterable
from typing import Any

from samebits.masking import masked_copy, text_masker
from samebits.recording.sbr import layout

_as_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode(rows: Iterable[Iterable[Any]]) -> str:
    """Results or ops as JSON, without secrets. The lists within a row hold only digests, shapes and numbers."""
    mask = text_masker()
    return _as_json([[mask(field) if type(field) is str else field for field in row] for row in rows])


def frame(kind: bytes, payload: bytes) -> bytes:
    """The payload, after its length and its kind."""
    return layout.FRAME.pack(len(payload), kind) + payload


def note(kind: str, **fields: Any) -> bytes:
    """The frame of a note, without secrets."""
    return frame(layout.NOTE, _as_json({"type": kind, **masked_copy(fields)}).encode())


def start(first_note: bytes) -> bytes:
    """The bytes of a file that holds only this note."""
    return layout.header(layout.HEADER.size + len(first_note), 1, layout.chained(layout.START, first_note)) + first_note


class Writer:
    """Raises OSError unless `path` is still the file with this inode."""

    def __init__(self, path: str, inode: int) -> None:
        self._file = os.open(path, os.O_RDWR)
        self._identity = os.fstat(self._file)
        if self._identity.st_ino != inode:
            os.close(self._file)
            raise OSError("another run has replaced the file")
        self._waiting: list[bytes] = []
        self._is_writing = False

    def append(self, frames: list[bytes]) -> None:
        """All of them or none, from one thread at a time. Raises OSError."""
        self._waiting += frames
        if self._is_writing:  # A finalizer or a signal handler has interrupted this very thread.
            return
        self._is_writing = True
        try:
            while self._waiting:
                frames, self._waiting = self._waiting, []
                self._commit(frames)
        finally:
            self._is_writing = False

    def _commit(self, frames: list[bytes]) -> None:
        if not os.path.samestat(os.fstat(self._file), self._identity):
            raise OSError("the program has closed the file")
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        try:
            found = os.pread(self._file, layout.HEADER.size, 0)
            _, _, length, count, seal, _ = layout.HEADER.unpack(found.ljust(layout.HEADER.size))
            if found != layout.header(length, count, seal):
                raise OSError("something else has written to the file")
            data, count = b"".join(frames), count + len(frames)
            too_long = max(map(len, frames)) > layout.MOST_FRAME_BYTES or length + len(data) > layout.MOST_BYTES
            if too_long or count > layout.MOST_FRAMES:
                raise OSError("it has reached the size limit of the format; --every makes a recording smaller")
            for each in frames:
                seal = layout.chained(seal, each)
            while data:
                written = os.pwrite(self._file, data, length)
                data, length = data[written:], length + written
            os.pwrite(self._file, layout.header(length, count, seal), 0)
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)
