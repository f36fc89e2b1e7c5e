"""The register of a trial's supervisors, in its folder.

The first supervisor starts the program. A Python process that a daemon starts, as under `srun`, descends from none, and
gets one of its own. Each has a file here for its findings, and keeps it locked until its processes are gone.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys
import time
from typing import TextIO

from samebits import process_tree

_SUPERVISORS, _OVER = "supervisors", "over"
_PATIENCE_SECONDS = 30


def command(module: str, *arguments: str) -> list[str]:
    """The one that runs the `main` of a supervisor's module, out of the reach of the user's environment."""
    packages = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    code = f"import sys; sys.path.append({packages!r}); from samebits.trials.{module} import main; main()"
    return [sys.executable, "-I", "-S", "-c", code, *arguments]


def _path(trial: str, pid: int) -> str:
    return os.path.join(trial, _SUPERVISORS, f"{pid}@{os.uname().nodename}")


def join(trial: str) -> TextIO:
    """Register this process, until the file is closed. Raises OSError if the trial's folder is gone."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(os.path.join(trial, _SUPERVISORS))
    file = open(_path(trial, os.getpid()), "w", encoding="utf-8", errors="replace")  # noqa: SIM115
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def is_supervised(trial: str, pid: int) -> bool:
    """Whether the process is a supervisor or descends from one."""
    return any(os.path.exists(_path(trial, each)) for each in process_tree.lineage(pid))


def is_over(trial: str) -> bool:
    """Whether the trial has ended, or its folder is out of reach."""
    return os.path.exists(os.path.join(trial, _OVER)) or not os.path.isdir(os.path.join(trial, _SUPERVISORS))


def end(trial: str) -> list[str | None]:
    """Have the others stop their processes. Returns what each has left, or None for one that did not stop."""
    folder = os.path.join(trial, _SUPERVISORS)
    if not os.path.isdir(folder):
        return []
    with contextlib.suppress(OSError):
        open(os.path.join(trial, _OVER), "w").close()
    deadline, left = time.monotonic() + _PATIENCE_SECONDS, list[str | None]()
    for name in sorted(os.listdir(folder)):
        if (path := os.path.join(folder, name)) != _path(trial, os.getpid()):
            with open(path, encoding="utf-8") as file:
                while not (is_free := _can_lock(file)) and time.monotonic() < deadline:
                    time.sleep(0.01)
                left.append(file.read() if is_free else None)
    return left


def _can_lock(file: TextIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
