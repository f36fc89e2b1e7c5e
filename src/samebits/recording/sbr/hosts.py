"""Opens the recordings that several hosts have made of one run, as one."""

from __future__ import annotations

import contextlib
import glob
import os

from samebits.recording.sbr.reader import SbrRecording


def paths_of(pattern: str) -> list[str]:
    """The files that it matches. One that names a file, or matches none, stands for itself."""
    return [pattern] if os.path.lexists(pattern) else sorted(glob.glob(pattern)) or [pattern]


def open_run(pattern: str) -> SbrRecording:
    """The hosts count in the order of their ranks, since their names change from job to job."""
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(contextlib.closing(SbrRecording(path))) for path in paths_of(pattern)]
        first, *others = sorted(hosts, key=lambda host: host.last_rank)
        first.label = pattern
        for other in others:
            first.take_in(other)
        stack.pop_all()
    return first
