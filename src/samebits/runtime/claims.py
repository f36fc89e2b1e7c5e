"""Agreement between the processes of one run, through a folder that they share."""

from __future__ import annotations

import contextlib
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


def say_once(text: str, *, key: str = "") -> None:
    """On standard error, from the first process of the run that has this to say."""
    with contextlib.suppress(OSError):
        if claim(key or text):
            os.write(2, f"samebits: {text}\n".encode(errors="replace"))


def is_claimed(what: str) -> bool:
    """Whether any process of the run has asked for `what`."""
    return os.path.islink(_path(what))


def is_held(what: str) -> bool:
    """Whether the process that claimed it is still running."""
    return is_claimed(what) and is_alive(os.readlink(_path(what)))


def is_alive(pid: str) -> bool:
    """Whether this is the id of a process of the user's."""
    try:
        os.kill(int(pid), 0)
    except OSError:
        return False
    return True


def first_free(what: str, number: int = 0, step: int = 1) -> int:
    """How many other processes have asked for `what` before, if it counts from 0 and in ones."""
    while not claim(f"{what} {number}"):
        number += step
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
