"""The process that stands between samebits and one trial.

It starts the target, guards the files, and afterwards kills what is left and rolls the files back. It runs in a session
of its own and stops the trial when its standard input closes, so Ctrl-C, a time-out and samebits being killed outright
all end in the same clean-up. The job arrives as one line of JSON on standard input; the report leaves on standard
output.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import select
import signal
import subprocess
import sys
from dataclasses import asdict, dataclass, field

from samebits import variables
from samebits.files.journal import Journal
from samebits.files.rollback import lay_out, roll_back
from samebits.files.syscalls import SyscallGuard
from samebits.launch.processes import adopt_orphans, kill_descendants


@dataclass(frozen=True)
class Job:
    command: list[str]
    environment: dict[str, str]
    prepare: str | None
    stdin: int
    #: This trial's folder, and the one that holds all of samebits's files.
    folder: str
    workspace: str
    leftovers: dict[str, str | None]
    keep_in: str | None


@dataclass
class Report:
    #: The exit status, or None if the trial was stopped.
    status: int | None = None
    prepare_status: int | None = 0
    #: Why the trial could not be started.
    error: str | None = None
    guarded_syscalls: bool = False
    refused: list[str] = field(default_factory=list)
    changes: dict[str, str | None] = field(default_factory=dict)
    rewritten: list[str] = field(default_factory=list)
    caches: list[str] = field(default_factory=list)
    not_restored: list[str] = field(default_factory=list)


class _Keeper:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._journal = Journal(os.path.join(job.folder, "journal"), ours=job.workspace)
        self._guard = SyscallGuard(self._journal)
        self._report = Report()
        self._group: int | None = None
        self._stopping = False
        self._wakeups, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "_stopping", True))

    def keep(self) -> Report:
        job, report = self._job, self._report
        os.mkdir(self._journal.folder)
        adopt_orphans()
        try:
            report.guarded_syscalls = self._can_guard_syscalls()
            lay_out(job.leftovers, self._journal)
            if job.prepare is not None:
                report.prepare_status = self._run(["/bin/sh", "-c", job.prepare], observe=False)
            if report.prepare_status == 0:
                report.status = self._run(job.command, observe=True)
        except OSError as error:
            report.error = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        finally:
            kill_descendants(self._group)
            with self._guard.lock:
                rollback = roll_back(self._journal.folder, job.keep_in, os.getcwd())
        report.guarded_syscalls &= not self._guard.unseen
        report.refused, report.not_restored = self._guard.refused, rollback.errors
        report.changes, report.rewritten, report.caches = rollback.changes, rollback.rewritten, rollback.caches
        return report

    def _can_guard_syscalls(self) -> bool:
        if os.environ.get("SAMEBITS_FILE_GUARD") == "python":
            return False
        with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
            self._guard.launch(lambda: subprocess.Popen(["/bin/sh", "-c", ": > /dev/null"])).wait(10)
        return self._guard.paths_read > 0

    def _run(self, command: list[str], *, observe: bool) -> int | None:
        job = self._job
        environment = dict(job.environment)
        if not observe:
            environment[variables.GUARD_ONLY] = "1"
        if not self._report.guarded_syscalls:
            environment[variables.JOURNAL] = self._journal.folder
        with open(f"{job.folder}/stdout", "ab") as stdout, open(f"{job.folder}/stderr", "ab") as stderr:
            start = functools.partial(
                subprocess.Popen,
                command,
                env=environment,
                stdin=job.stdin if observe else subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
            process = self._guard.launch(start) if self._report.guarded_syscalls else start()
        self._group = process.pid
        while process.poll() is None and not self._stopping:
            readable, _, _ = select.select([0, self._wakeups], [], [], 1.0)
            if 0 in readable:
                break
            if readable:
                os.read(self._wakeups, 512)
        return process.poll()


def main() -> None:
    line = sys.stdin.readline()
    if line.endswith("\n"):
        report = _Keeper(Job(**json.loads(line))).keep()
        with contextlib.suppress(BrokenPipeError), open(1, "w") as stdout:
            json.dump(asdict(report), stdout)
