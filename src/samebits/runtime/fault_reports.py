"""Tells of a fault in the probe: in the trial's recording, in the .sbr file, and on standard error.

It does without the session, which may be what failed.
"""

from __future__ import annotations

import contextlib
import os

from samebits import variables
from samebits.plan import RecordOptions
from samebits.recording.facts import NotObserved, ProbeFault
from samebits.recording.streams import StreamWriter
from samebits.runtime import claims
from samebits.runtime.sinks import Sink

#: What is lost when the probe cannot start, or cannot follow the program's processes and threads.
WHOLE_PROCESS = "the work of one process"


def tell(fault: ProbeFault, sink: Sink | None = None) -> None:
    """Tell whoever started this process. `sink` is that of its session, if it has one."""
    folder, recorded = os.environ.get(variables.TRIAL), os.environ.get(variables.RECORD)
    if recorded:
        _tell_file(fault, recorded, sink)
    if not (folder and tell_trial(fault, folder)):
        lost = "not pinned"
        if folder or recorded:
            lost = "not observed or not pinned" if variables.PINS in os.environ else "not observed"
        with contextlib.suppress(Exception):
            claims.say_once(f"{lost} from here on: {fault}; the program goes on")


def tell_trial(fault: ProbeFault, folder: str) -> bool:
    """Write it to a stream of its own. Returns whether that worked."""
    with contextlib.suppress(Exception), contextlib.closing(StreamWriter(folder)) as stream:
        stream.write_fact("", fault if fault.is_needed else NotObserved(str(fault)))
        return True
    return False


def _tell_file(fault: ProbeFault, options: str, sink: Sink | None) -> None:
    with contextlib.suppress(Exception):
        if sink is not None and sink.add_fault(fault):
            return
    with contextlib.suppress(Exception):
        from samebits.recording.sbr import writer

        recorded = RecordOptions.from_json(options)
        writer.Writer(recorded.path, recorded.inode).append([writer.note("blind", what=str(fault))])
