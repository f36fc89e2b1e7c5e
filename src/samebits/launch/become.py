"""Turns this process into the program, so that streams, signals and the exit status need no passing on."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import sys
import time
from typing import NoReturn

from samebits import variables
from samebits.errors import SamebitsError
from samebits.files.home import home
from samebits.launch.environment import run_environment
from samebits.plan import Pins, RecordOptions, to_json
from samebits.probe.follow.names import drops_the_probe, mark_started
from samebits.runtime.claims import is_alive
from samebits.sources.environment import thread_conflicts

#: The least age at which the folder of an ended run is removed, and that of a run on another host.
_GRACE_SECONDS, _FOREIGN_SECONDS = 600, 60 * 86_400


def become(
    command: list[str], pins: Pins | None, recording: contextlib.AbstractContextManager[RecordOptions] | None = None
) -> NoReturn:
    """Raises SamebitsError if the program cannot be started. `recording` is entered just before that."""
    if drops_the_probe(command):
        raise SamebitsError("Python is out of reach when it is started with -E, -I or -S")
    for conflict in thread_conflicts(pins.threads if pins else None, os.environ):
        print(f"samebits: {conflict}", file=sys.stderr, flush=True)
    try:
        folder = _new_folder()
    except (SamebitsError, OSError) as error:
        folder = os.devnull
        if recording is not None:
            raise SamebitsError(str(error)) from error
        if command[0] != sys.executable:
            print(f"samebits: processes that a shell starts may go unpinned or share seeds: {error}", file=sys.stderr)
    environment = run_environment(os.environ, command, pins, folder)
    os.environ[variables.CLAIMS] = folder
    mark_started(os.getppid())  # The other children of the user's shell are no siblings to wait for.
    with recording or contextlib.nullcontext() as options:
        if options is not None:
            environment[variables.RECORD] = to_json(options)
        _execute(command, environment)


def _execute(command: list[str], environment: dict[str, str]) -> NoReturn:
    ignored = (signal.SIGPIPE, signal.SIGXFSZ)  # By Python, and a program would inherit that.
    for number in ignored:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        for number in ignored:
            signal.signal(number, signal.SIG_IGN)
        raise SamebitsError(f"cannot run {command[0]}: {error.strerror}") from error


def _new_folder() -> str:
    """No process of ours outlives the run to remove it, so a later run does."""
    runs, host = os.path.join(home(), "runs"), os.uname().nodename
    os.makedirs(runs, mode=0o700, exist_ok=True)
    for name in os.listdir(runs):
        with contextlib.suppress(OSError, ValueError):
            started, pid, where = name.split("-", 2)
            age = time.time() - int(started) / 1e9
            if age > _GRACE_SECONDS and (not is_alive(pid) if where == host else age > _FOREIGN_SECONDS):
                shutil.rmtree(os.path.join(runs, name))
    os.mkdir(folder := os.path.join(runs, f"{time.time_ns()}-{os.getpid()}-{host}"))
    return folder
