"""The streams in which the processes of a trial send their events to its scratch store.

A stream is one JSON array a line: a table's name, then the row. Each line is one unbuffered append, so a process that
is killed loses nothing that it had finished writing. Ops go to a second stream, in marshalled batches, which is read
only when the trial is over.
"""

from __future__ import annotations

import json
import marshal
import os
from collections.abc import Iterator
from typing import Any

from samebits.recording.facts import Fact
from samebits.recording.model import Op

EVENTS, OP_BATCHES = ".events", ".ops"

_MARSHAL_VERSION = 4  # The target may run another Python.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_urandom = os.urandom


def name_of(kind: type) -> str:
    """What a kind of fact is stored under."""
    return f"{kind.__module__}.{kind.__name__}"


class StreamWriter:
    """A new stream in a trial's folder."""

    def __init__(self, folder: str, suffix: str = EVENTS) -> None:
        self.path = os.path.join(folder, _urandom(8).hex() + suffix)
        self._file = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def write(self, table: str, *row: Any) -> None:
        """One row of a table of the scratch store."""
        self._append((_encode((table, *row)) + "\n").encode())

    def write_fact(self, process: str, fact: Fact) -> None:
        """A fact that this process reports."""
        self.write("facts", name_of(type(fact)), process, getattr(fact, "key", None), *fact)

    def write_ops(self, ops: list[Op]) -> None:
        """One batch."""
        data = marshal.dumps(list(map(tuple, ops)), _MARSHAL_VERSION)
        self._append(len(data).to_bytes(8, "little") + data)

    def _append(self, data: bytes) -> None:
        while data:
            data = data[os.write(self._file, data) :]

    def close(self) -> None:
        os.close(self._file)


def _read_ops(path: str) -> Iterator[list[Any]]:
    """Those of every whole batch."""
    with open(path, "rb") as stream:
        while (size := int.from_bytes(stream.read(8), "little")) and len(data := stream.read(size)) == size:
            yield from (["ops", *row] for row in marshal.loads(data))


class StreamReader:
    """Follows every stream in a folder as it grows."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._offsets: dict[str, int] = {}

    def read(self) -> Iterator[list[Any]]:
        """The whole lines that are new."""
        with os.scandir(self._folder) as entries:
            sizes = {entry.path: entry.stat().st_size for entry in entries if entry.name.endswith(EVENTS)}
        for path, size in sizes.items():
            offset = self._offsets.get(path, 0)
            if offset == size:
                continue
            with open(path, "rb") as stream:
                stream.seek(offset)
                while offset < size and (line := stream.readline()).endswith(b"\n"):
                    offset += len(line)
                    self._offsets[path] = offset
                    yield json.loads(line)

    def read_rest(self) -> Iterator[list[Any]]:
        """Once the trial is over: its last events, and its ops. The streams are removed."""
        yield from self.read()
        for name in os.listdir(self._folder):
            path = os.path.join(self._folder, name)
            if name.endswith(OP_BATCHES):
                yield from _read_ops(path)
            if name.endswith((EVENTS, OP_BATCHES)):
                os.unlink(path)
