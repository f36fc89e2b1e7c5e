"""Whether another program is using a file just now. No system tells that for certain, least of all across hosts."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import sys
import time

_POLL_SECONDS, _POLLS = 0.02, 50
#: How long a file that somebody keeps open must not have grown, before the trial's lines are taken out.
_QUIET_POLLS = 10


def is_being_written(path: str) -> bool:
    """Whether a process has it open for writing."""
    with open(path, "rb", buffering=0) as file:
        return _lease(file.fileno(), fcntl.F_RDLCK) is False


def is_locked(file: int) -> bool:
    """Whether a process keeps a lock on it, as a database does. If not, `file` holds the locks from now on."""
    for _ in range(_POLLS):
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return False
        except (BlockingIOError, PermissionError):
            time.sleep(_POLL_SECONDS)
        except OSError:  # A file system without locks.
            return False
    return True


def wait_for_quiet(file: int) -> bool:
    """Make others wait to open it until `file` is closed, or else see it stand still. Returns whether either came."""
    size, quiet = -1, 0
    for _ in range(_POLLS + _QUIET_POLLS):
        if _lease(file, fcntl.F_WRLCK):
            return True
        quiet = quiet + 1 if size == (size := os.fstat(file).st_size) else 0
        if quiet == _QUIET_POLLS:
            return True
        time.sleep(_POLL_SECONDS)
    return False


def _lease(file: int, kind: int) -> bool | None:
    """Whether it was granted. None where there are no leases."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # The usual notice that somebody waits would kill us.
            try:
                fcntl.fcntl(file, fcntl.F_SETLEASE, kind)
            except BlockingIOError:
                return False
            return True
    return None
