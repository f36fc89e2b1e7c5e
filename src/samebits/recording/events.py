"""The rows of a recording, and the stream in which one process sends them.

A stream is one JSON array a line: a table's name, then the row. Each line is one unbuffered append, so a process that
is killed loses nothing that it had finished writing. Ops go to a second stream, in marshalled batches, which is read
only when the trial is over.
"""

from __future__ import annotations

import json
import marshal
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

# The roles of a lane, which decide what counts as a result there.
MAIN, TASK, BACKGROUND, WORKER = "main", "task", "background", "worker"

# The kinds of result.
STEP, FINAL, OUTPUT, SAVE, WATCH, READOUT = "step", "final", "output", "save", "watch", "readout"

# The step of every FINAL result, since a model may be let go of at any time.
AT_END = 1 << 62

# The flags of an op.
VIEW, FRESH, IN_PLACE, IMPORTED, OPAQUE, SHARED = (1 << bit for bit in range(6))

# How a line reached a source: by itself, through a library, or by importing one. Each is also the odds we give it.
DIRECT, THROUGH_LIBRARY, THROUGH_IMPORT = 64, 8, 1

COMPILED_REGION = "torch.compile region"
DIGEST_LENGTH = 16


class Site(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Process(NamedTuple):
    process: str
    role: str
    #: running (no end marker), finished, failed, or limit (stopped by --steps)
    state: str


class Result(NamedTuple):
    process: str
    time: int
    lane: str
    step: int
    kind: str
    label: str
    nth: int
    digest: str
    rank: int
    file: str | None
    line: int | None
    #: The id of the row in `names` that names the parts.
    names: str
    #: The digests of the parts, end to end.
    parts: str
    #: The storage of each part, when ops are recorded.
    storages: list[int]

    @property
    def key(self) -> tuple[str, int, str, str, int]:
        return self.lane, self.step, self.kind, self.label, self.nth

    @property
    def part_digests(self) -> list[str]:
        return [self.parts[at : at + DIGEST_LENGTH] for at in range(0, len(self.parts), DIGEST_LENGTH)]


class Names(NamedTuple):
    process: str
    id: str
    names: list[str]


class Op(NamedTuple):
    process: str
    time: int
    lane: str
    step: int
    op: str
    label: str
    nth: int
    rank: int
    file: str | None
    line: int | None
    module: str | None
    phase: str
    flags: int
    #: The arguments that are not tensors.
    scalars: str
    #: The digest of the generator's state, if the op drew from one.
    generator: str | None
    #: [argument name, storage, digest] for each tensor read. A collective has all its tensors here, without digests.
    inputs: list[list[Any]]
    #: [storage, digest] for each tensor written.
    outputs: list[list[Any]]
    #: [path, offset, dtype, shape] for each output, if the values were kept. They stand outside the recording.
    kept: list[list[Any] | None] | None

    @property
    def key(self) -> tuple[str, int, str, str, int]:
        return self.lane, self.step, self.op, self.label, self.nth


class Leak(NamedTuple):
    """One way in which a source reaches a run, with the words that a finding about it needs."""

    name: str
    cause: str
    #: What happens at the origin line; what is held still when it is pinned; what to change.
    meaning: str
    pin: str
    fix: str
    #: The entry of `Plan.control` without which equal settings don't give equal input.
    control: str | None = None
    #: Whether each line of a family is a fault of its own. Otherwise one fix cures the whole family.
    separate: bool = False
    #: The axis of --vary that turns it, if it stands still on one machine.
    axis: str | None = None
    #: The options with which `samebits run` cures it, if that does.
    cure: str | None = None


class Use(NamedTuple):
    """A knob that the program reached."""

    process: str
    knob: str
    time: int
    file: str | None
    line: int | None
    #: Knobs that must turn together to give a run that could really happen.
    family: str
    #: The odds that this knob is at fault, relative to others. They only order the search.
    odds: int
    #: The fields of its `Leak`.
    leak: dict[str, Any]


class Fact(NamedTuple):
    process: str
    kind: str
    value: Any


#: The kind of fact that holds a `ProbeFault`.
FAULT = "fault"
#: A tape whose blind spots have these words backs no verdict.
ITSELF_FAILED = "since samebits itself failed"
#: The part of the probe that records ops. After a fault in it, those on a tape are incomplete.
RECORDED_OPS = "the ops that were to be recorded"


class ProbeFault(NamedTuple):
    """An error in our own code, after which a part of the probe stepped aside. As text, it is a blind spot."""

    #: What that part observed or pinned.
    what: str
    error: str
    #: Whether a verdict needs that part.
    is_needed: bool = True

    def __str__(self) -> str:
        return f"{self.what}, {ITSELF_FAILED if self.is_needed else 'after an error in samebits'} ({self.error})"


# What came of running single rows beside a batch. MIXED rows differ by more than rounding.
SAME, DIFFERS, MIXED, SKIPPED = "same", "differs", "mixed", "skipped"


class RowTest(NamedTuple):
    """The value of a "rows" fact, about one model call."""

    outcome: str
    site: Any
    step: int
    rank: int
    #: Why the call was skipped.
    reason: str | None = None
    #: The rows in the batch, how many were run alone, and the one that differs.
    size: int = 0
    rows: int = 0
    row: int = 0
    op: str | None = None
    op_site: Any = None
    module: str | None = None
    #: Where that row of the op's output is kept, from the batch and alone.
    values: Any = None


class Replays(NamedTuple):
    """The value of a "replays" fact: the `signature` of each replay of one op."""

    #: 0 for an op on a device.
    threads: int
    #: As the program runs it, and on one thread on each core.
    together: list[str]
    by_core: dict[str, list[str]]


def signature(digests: Iterable[str]) -> str:
    """Of the outputs of an op."""
    return "".join(sorted(set(digests)))


TABLES: dict[str, Any] = {
    "processes": Process,
    "results": Result,
    "names": Names,
    "ops": Op,
    "uses": Use,
    "facts": Fact,
}

EVENTS, OP_BATCHES = ".events", ".ops"

_MARSHAL_VERSION = 4  # The target may run another Python.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_urandom = os.urandom


class StreamWriter:
    def __init__(self, folder: str, suffix: str = EVENTS) -> None:
        self.path = os.path.join(folder, _urandom(8).hex() + suffix)
        self._file = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def write(self, *event: Any) -> None:
        self._append((_encode(event) + "\n").encode())

    def write_batch(self, rows: list[Any]) -> None:
        data = marshal.dumps(rows, _MARSHAL_VERSION)
        self._append(len(data).to_bytes(8, "little") + data)

    def _append(self, data: bytes) -> None:
        while data:
            data = data[os.write(self._file, data) :]

    def close(self) -> None:
        os.close(self._file)


def read_batches(path: str) -> Iterator[Any]:
    """The rows of every whole batch in a stream of ops."""
    with open(path, "rb") as stream:
        while (size := int.from_bytes(stream.read(8), "little")) and len(data := stream.read(size)) == size:
            yield from marshal.loads(data)


class StreamReader:
    """Follows every stream in a folder as it grows."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._offsets: dict[str, int] = {}

    def read(self) -> Iterator[list[Any]]:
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
                yield from (["ops", *row] for row in read_batches(path))
            if name.endswith((EVENTS, OP_BATCHES)):
                os.unlink(path)
