"""Finding and killing everything that a trial started."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time

_SET_CHILD_SUBREAPER = 36
_PATIENCE_SECONDS = 30


def adopt_orphans() -> None:
    """Become the parent of descendants whose own parent dies, so that a daemon cannot slip away. Linux only."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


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


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for pid, parent in _parents().items():
        children.setdefault(parent, []).append(pid)
    found = children.pop(os.getpid(), [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def _parents() -> dict[int, int]:
    parents = {}
    if os.path.exists("/proc/self/stat"):
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as status:
                parents[int(pid)] = int(status.read().rpartition(b")")[2].split()[1])
        return parents
    with subprocess.Popen(["ps", "-A", "-o", "pid=", "-o", "ppid="], stdout=subprocess.PIPE) as listing:
        rows = [line.split() for line in listing.communicate()[0].splitlines()]
    return {int(pid): int(parent) for pid, parent in rows if int(pid) != listing.pid}
