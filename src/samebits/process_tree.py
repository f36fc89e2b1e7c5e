"""Finding and killing everything that a trial started."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections.abc import Collection, Iterator

_SET_CHILD_SUBREAPER = 36
_PATIENCE_SECONDS, _GRACE_SECONDS = 30, 10


def adopt_orphans() -> None:
    """Become the parent of descendants whose own parent dies, so that a daemon cannot slip away. Linux only."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def ask_to_end(names: Collection[str]) -> None:
    """Send SIGTERM to the descendants that have one of these names, and give them a while. Linux only."""
    deadline, asked = time.monotonic() + _GRACE_SECONDS, set[int]()
    while time.monotonic() < deadline and (living := {pid for pid in _descendants() if _name(pid) in names}):
        for pid in living - asked:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGTERM)
        asked |= living
        time.sleep(0.01)


def kill_descendants(group: int | None = None) -> None:
    """Kill every descendant of this process, and the process group `group`, and wait until they are gone."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        living = _descendants()
        if group is not None:
            with contextlib.suppress(OSError):
                os.killpg(group, signal.SIGKILL)
            group = None
        for pid in living:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if not living or time.monotonic() > deadline:
            return
        time.sleep(0.005)


def lineage(pid: int) -> Iterator[int]:
    """The process, its parent, and so on."""
    parents = None
    while pid:
        yield pid
        if pid == os.getpid():
            pid = os.getppid()
        elif sys.platform == "linux":
            pid = _parent(pid)
        else:
            parents = parents or _parents()
            pid = parents.get(pid, 0)


def started_with(variable: str, value: str) -> list[int]:
    """The processes that had this in their environment when they started. Linux only."""
    if sys.platform != "linux":
        return []
    found, wanted = [], os.fsencode(f"{variable}={value}")
    for pid in _all():
        with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as environment:
            if wanted in environment.read().split(b"\0"):
                found.append(pid)
    return found


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for pid, parent in _parents().items():
        children.setdefault(parent, []).append(pid)
    found = children.pop(os.getpid(), [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def _all() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def _name(pid: int) -> str | None:
    """None for a process that has ended."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as status:
        name, _, rest = status.read().partition(b"(")[2].rpartition(b") ")
        return None if rest.startswith(b"Z") else os.fsdecode(name)
    return None


def _parent(pid: int) -> int:
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as status:
        return int(status.read().rpartition(b")")[2].split()[1])
    return 0


def _parents() -> dict[int, int]:
    if sys.platform == "linux":
        return {pid: _parent(pid) for pid in _all()}
    import subprocess

    with subprocess.Popen(["ps", "-A", "-o", "pid=", "-o", "ppid="], stdout=subprocess.PIPE) as listing:
        rows = [line.split() for line in listing.communicate()[0].splitlines()]
    return {int(pid): int(parent) for pid, parent in rows if int(pid) != listing.pid}
