"""The supervisor of a Python process that a daemon has started for a trial, as `srun` does.

The process turns into this one, which runs its command again as a guarded child, passes signals on, and stops the child
when the trial is over. The trial's first supervisor does the rollback.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys

from samebits import variables
from samebits.files import supervisors
from samebits.files.journal import Journal
from samebits.trials.guarding import Guarded

_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_POLL_SECONDS = 0.02


def main() -> None:
    """Run the command in the arguments, and end as it does."""
    trial = os.environ[variables.TRIAL]
    try:
        with supervisors.join(trial) as findings:
            guarded = Guarded(Journal(os.path.join(trial, "journal"), home=os.environ[variables.HOME]))
            try:
                status = _run(guarded, trial)
            finally:
                guarded.stop()
                json.dump({"refused": guarded.refused, "not_observed": guarded.not_observed}, findings)
    except OSError as error:
        sys.exit(f"samebits: cannot guard the files of this process: {error}")
    if status < 0:
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def _run(guarded: Guarded, trial: str) -> int:
    process = guarded.start(sys.argv[1:], dict(os.environ), close_fds=False)
    for number in _PASSED_ON:
        signal.signal(number, lambda number, _: process.send_signal(number))
    while not supervisors.is_over(trial):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(_POLL_SECONDS)
    return -signal.SIGKILL
