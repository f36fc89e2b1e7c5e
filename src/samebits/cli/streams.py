"""Standard output and error that never raise, since click, rich and Python would each pick an exit status for that."""

from __future__ import annotations

import errno
import io
import os
import select
import sys
from typing import Any

import click


class _Descriptor(io.RawIOBase):
    """From its first error on, it drops what it is given."""

    def __init__(self, number: int, is_closed: bool) -> None:
        self._number = number
        self.problem = "it is closed" if is_closed else None
        self.has_lost_text = False

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._number

    def isatty(self) -> bool:
        return os.isatty(self._number)

    def write(self, data: Any) -> int:
        while self.problem is None:
            try:
                return os.write(self._number, data)
            except OSError as error:
                if error.errno == errno.EAGAIN:
                    select.select([], [self._number], [])
                else:
                    self.problem = error.strerror
        self.has_lost_text = True
        return len(data)


def protect() -> None:
    """Replace both streams, unless whoever calls us in process has done so."""
    for number, name in ((1, "stdout"), (2, "stderr")):
        old = getattr(sys, name)
        if old is not getattr(sys, f"__{name}__"):
            continue
        if old is None:  # The next file to be opened would get its number. A program that we become finds it closed.
            spare = os.open(os.devnull, os.O_WRONLY)
            if spare != number:
                os.dup2(spare, number, inheritable=False)
                os.close(spare)
        buffer = io.BufferedWriter(_Descriptor(number, is_closed=old is None))
        encoding = old.encoding if old else "utf-8"  # Source lines and paths may not fit it.
        setattr(sys, name, io.TextIOWrapper(buffer, encoding, "backslashreplace", line_buffering=True))


def lost_output() -> str | None:
    """Why something that was printed to standard output did not get there."""
    sys.stdout.flush()
    raw = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    return raw.problem if isinstance(raw, _Descriptor) and raw.has_lost_text else None


def say(message: str) -> None:
    """Print a message of ours to standard error."""
    from samebits.masking import masked_copy

    click.echo(masked_copy(message), err=True)
