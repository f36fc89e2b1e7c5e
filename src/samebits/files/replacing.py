"""Writes a file so that it is whole at every moment: the old one until the new one is complete."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from typing import BinaryIO


def discard(path: str, ignored: type[OSError] = OSError) -> None:
    """Remove a file, and pass over errors of that kind."""
    with contextlib.suppress(ignored):
        os.unlink(path)


def standard_stream(path: str) -> int | None:
    """Its number, if the path is our own output or error. That may be a file, which must be added to, not replaced."""
    for number in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(path), os.fstat(number)):
                return number
    return None


@contextlib.contextmanager
def draft_beside(path: str, name: str) -> Iterator[str]:
    """A hidden path in the same folder, from which a file can be renamed. Nothing is left there afterwards."""
    draft = os.path.join(os.path.dirname(path), f".samebits-{name}")
    try:
        yield draft
    finally:
        discard(draft)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, with its permissions, if the block ends well. A link is followed."""
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    with draft_beside(target, f"{os.urandom(6).hex()}.tmp") as draft:
        with open(draft, "xb") as file:
            with contextlib.suppress(OSError):
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        try:
            os.replace(draft, target)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            shutil.copyfile(draft, target)  # A file that is mounted into a container can only be written in place.
