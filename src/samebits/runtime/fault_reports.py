"""Tells of a fault in the probe: in the trial's recording, on the tape, and on standard error.

It does without the session, which may be what failed.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from samebits import variables
from samebits.plan import Taping
from samebits.recording.events import FAULT, ProbeFault, StreamWriter
from samebits.runtime import claims

#: What is lost when the probe cannot start, or cannot follow the program's processes and threads.
WHOLE_PROCESS = "the work of one process"


def tell(fault: ProbeFault, blind: Callable[[str], None] | None = None) -> None:
    """Tell whoever started this process. `blind` writes to its tape, if that is open."""
    folder, taping = os.environ.get(variables.TRIAL), os.environ.get(variables.TAPE)
    if taping:
        _tell_tape(fault, taping, blind)
    if not (folder and tell_trial(fault, folder)):
        lost = "not pinned"
        if folder or taping:
            lost = "not observed or not pinned" if variables.PINS in os.environ else "not observed"
        text = f"samebits: {lost} from here on: {fault}; the program goes on\n"
        with contextlib.suppress(Exception):
            if claims.claim(text):
                os.write(2, text.encode(errors="replace"))


def tell_trial(fault: ProbeFault, folder: str) -> bool:
    """Write it to a stream of its own. Returns whether that worked."""
    with contextlib.suppress(Exception), contextlib.closing(StreamWriter(folder)) as stream:
        stream.write("facts", "", *((FAULT, fault) if fault.is_needed else ("not-observed", str(fault))))
        return True
    return False


def _tell_tape(fault: ProbeFault, options: str, blind: Callable[[str], None] | None) -> None:
    if blind is not None:
        with contextlib.suppress(Exception):
            return blind(str(fault))
    with contextlib.suppress(Exception):
        from samebits.recording.sbr import writer

        taping = Taping.from_json(options)
        writer.Writer(taping.path, taping.inode).append([writer.note("blind", what=str(fault))])
