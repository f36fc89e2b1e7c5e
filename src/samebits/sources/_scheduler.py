"""Runs the user's threads one at a time, switching only where a thread waits, so that every run interleaves alike.

A waiting thread polls for what it needs and passes its turn on, in a fixed order. If the running one blocks on
something that is not modelled here (a socket, a native lock), the scheduler gives up and all threads run free.
"""

from __future__ import annotations

import _thread
import time
from collections.abc import Callable
from typing import Any

from samebits.runtime.session import now, sleep

_STUCK_SECONDS = 4
_processor_time = time.process_time


class Member:
    """A thread that takes turns."""

    def __init__(self) -> None:
        self.gate = _thread.allocate_lock()
        self.gate.acquire()
        self.done = False


class Scheduler:
    """`on_drop` is called if it has to give up."""

    def __init__(self, on_drop: Callable[[], None]) -> None:
        self._on_drop = on_drop
        self._local = _thread._local()
        self._switches = self._idle = 0
        self.restart()

    def restart(self) -> None:
        """Make the calling thread the holder and the only member."""
        self._dropped = False
        self._local.member = Member()
        self._members = [self._local.member]

    @property
    def is_shared(self) -> bool:
        """Whether the calling thread has the turn, and others want it."""
        return len(self._members) > 1 and not self._dropped and getattr(self._local, "member", None) is not None

    @property
    def is_held(self) -> bool:
        return not self._dropped and getattr(self._local, "member", None) is not None

    def enrol(self, start: Callable[[], None], member: Member) -> None:
        """Start a thread without letting go, and make it the next in turn."""
        holder, self._local.member = self._local.member, None
        try:
            start()
        finally:
            self._local.member = holder
        self._members.insert(self._members.index(holder) + 1, member)

    def join(self, member: Member) -> None:
        """Called by the new thread, which then waits for its turn."""
        self._wait(member)
        self._local.member = member

    def leave(self) -> None:
        """Called by a thread that ends."""
        member = getattr(self._local, "member", None)
        if member is None:
            return
        member.done, self._local.member = True, None
        following = self._after(member)
        self._members.remove(member)
        if following is not member and not self._dropped:
            following.gate.release()

    def pass_on(self) -> None:
        """Let every other thread have its turn."""
        if self.is_shared:
            member = self._local.member
            self._switches += 1
            self._after(member).gate.release()
            self._wait(member)

    def until(self, ready: Callable[[], bool], timeout: float | None) -> bool:
        """Pass the turn on until `ready` holds. Returns whether it did in time."""
        deadline = None if timeout is None else now() + timeout * 1e9
        while not ready():
            if deadline is not None and now() >= deadline:
                return False
            self._idle += 1
            if self._idle > 4 * len(self._members):
                sleep(0.0005)
            self.pass_on()
        self._idle = 0
        return True

    def _after(self, member: Member) -> Any:
        return self._members[(self._members.index(member) + 1) % len(self._members)]

    def _wait(self, member: Member) -> None:
        stuck, switches, used = 0, self._switches, _processor_time()
        while not self._dropped and not member.gate.acquire(timeout=0.5):
            quiet = self._switches == switches and _processor_time() - used < 0.02
            stuck, switches, used = stuck + 1 if quiet else 0, self._switches, _processor_time()
            if stuck >= 2 * _STUCK_SECONDS:
                self._dropped = True
                self._on_drop()


def lock_class(scheduler: Scheduler) -> type:
    """A `threading.Lock` that passes the turn on while it waits."""

    class Lock:
        """Conditions, events, queues and futures all wait on a lock, so this one class covers them."""

        def __init__(self) -> None:
            self._lock = _thread.allocate_lock()

        def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
            if not blocking or not scheduler.is_shared:
                return self._lock.acquire(blocking, timeout)
            return scheduler.until(lambda: self._lock.acquire(False), None if timeout < 0 else timeout)

        def release(self, *_: object) -> None:
            self._lock.release()

        def locked(self) -> bool:
            return self._lock.locked()

        def _at_fork_reinit(self) -> None:
            self._lock = _thread.allocate_lock()

        __enter__, __exit__ = acquire, release

    return Lock
