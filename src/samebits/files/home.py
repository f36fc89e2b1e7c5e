"""The folder in which samebits keeps its state."""

from __future__ import annotations

import contextlib
import os

from samebits.errors import SamebitsError


def home() -> str:
    """Not the temporary folder by choice: a reboot may empty that, and a journal can hold a file's only copy."""
    chosen = os.environ.get("SAMEBITS_HOME")
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    last_resort = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"samebits-{os.getuid()}")
    for folder in [chosen] if chosen else [os.path.join(state, "samebits"), last_resort]:
        with contextlib.suppress(OSError):
            os.makedirs(folder, mode=0o700, exist_ok=True)
            if os.access(folder, os.W_OK) and (folder != last_resort or os.lstat(folder).st_uid == os.getuid()):
                return os.path.realpath(folder)
    raise SamebitsError(f"cannot write to {chosen or state}; set SAMEBITS_HOME to a folder where samebits can")
