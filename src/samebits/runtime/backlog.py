"""Events whose digests are still on a device. They wait, in order, so that the device is waited for once a step."""

from __future__ import annotations

import _thread
from collections.abc import Callable

#: What an event counts for, out of the whole. A program without steps is thus read back now and then.
RESULT, OP, _MOST = 64, 1, 1 << 14


class Backlog:
    """The writes that are waiting."""

    def __init__(self) -> None:
        self._writes: list[Callable[[], None]] = []
        self._weight, self._lock = 0, _thread.RLock()

    def __bool__(self) -> bool:
        return bool(self._writes)

    def add(self, write: Callable[[], None], weight: int) -> None:
        """Let a write wait, unless too much is waiting already."""
        self._writes.append(write)
        self._weight += weight
        if self._weight >= _MOST:
            self.flush()

    def flush(self) -> None:
        """Make them all, which waits for the device."""
        if self._writes:
            with self._lock:
                writes, self._writes, self._weight = self._writes, [], 0
                for write in writes:
                    write()
