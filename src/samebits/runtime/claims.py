"""Agreement between the processes of one run, through a folder that they share."""

from __future__ import annotations

import hashlib
import os

from samebits import variables

_getpid = os.getpid  # Bound before the entropy source replaces it.


def claim(what: str) -> bool:
    """Whether this process is the first of the run to ask for `what`. Without the folder, every process is."""
    path = _path(what)
    try:
        os.symlink(str(_getpid()), path)
    except FileExistsError:
        return os.readlink(path) == str(_getpid())  # It may have asked before an exec.
    except OSError:
        pass
    return True


def is_claimed(what: str) -> bool:
    """Whether any process of the run has asked for `what`."""
    return os.path.islink(_path(what))


def is_held(what: str) -> bool:
    """Whether the process that claimed it is still running."""
    try:
        os.kill(int(os.readlink(_path(what))), 0)
    except (OSError, ValueError):
        return False
    return True


def first_free(what: str) -> int:
    """How many other processes have asked for `what` before."""
    number = 0
    while not claim(f"{what} {number}"):
        number += 1
    return number


def _path(what: str) -> str:
    name = hashlib.sha256(what.encode(errors="replace")).hexdigest()[:32]
    return os.path.join(os.environ.get(variables.CLAIMS) or os.devnull, f"claim-{name}")


def tally(what: str) -> int:
    """Count one more, and return the count of the whole run. 0 without the folder."""
    try:
        counter = os.open(_path(what), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError:
        return 0
    try:
        os.write(counter, b".")
        return os.fstat(counter).st_size
    finally:
        os.close(counter)
