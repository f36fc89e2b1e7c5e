"""Gives every trial the same standard input."""

from __future__ import annotations

import contextlib
import os
import threading
from pathlib import Path

_BLOCK = 1 << 16


class Replay:
    """Reads our own input only as fast as trials do, since it may be endless or never arrive, and keeps it on disk."""

    def __init__(self, spool: Path) -> None:
        self._spool = os.open(spool, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self._reading = threading.Lock()
        try:
            self._exhausted = os.isatty(0) or not os.fstat(0)
        except OSError:
            self._exhausted = True

    def open(self) -> int:
        """A pipe that delivers the input from its start. The caller closes it."""
        reader, writer = os.pipe()
        threading.Thread(target=self._feed, args=(writer,), daemon=True).start()
        return reader

    def _feed(self, writer: int) -> None:
        offset = 0
        with contextlib.suppress(OSError):  # The trial has ended.
            while block := self._block_at(offset):
                offset += os.write(writer, block)
        os.close(writer)

    def _block_at(self, offset: int) -> bytes:
        while not (block := os.pread(self._spool, _BLOCK, offset)) and not self._exhausted:
            # The feeder of an earlier trial may hold the lock, waiting for input; what it gets lands in the spool.
            if self._reading.acquire(timeout=0.05):
                try:
                    if os.fstat(self._spool).st_size <= offset and not self._exhausted:
                        self._exhausted = not os.write(self._spool, os.read(0, _BLOCK))
                finally:
                    self._reading.release()
        return block or os.pread(self._spool, _BLOCK, offset)
