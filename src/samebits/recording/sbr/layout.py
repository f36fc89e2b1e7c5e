"""The bytes of a tape. docs/format.md describes them for people; change neither without a new format version."""

from __future__ import annotations

import hashlib
import struct
import zlib
from typing import Any, NamedTuple

MAGIC = b"\x89samebits\r\n\x1a"
FORMAT_VERSION = 1

MOST_BYTES, MOST_FRAMES, MOST_FRAME_BYTES, MOST_NOTE_BYTES = 1 << 38, 1 << 25, 1 << 26, 1 << 29

#: The magic, the version, the length and the number of frames that are committed, the seal, and a CRC-32 of those.
HEADER = struct.Struct("<12sIQQ32sI")
#: The length of what follows, and its kind.
FRAME = struct.Struct("<Ic")
NOTE, RESULTS, OPS = b"N", b"R", b"O"
#: Begins a RESULTS frame: the lane, the key, the loss, the link of the lane's chain, and the length of the JSON.
RESULTS_HEAD = struct.Struct("<8s37sd32sI")
#: Equal keys mean equal results: the step, whether it ends here, their number, their digest and that of the readouts.
KEY = struct.Struct("<Q?I16s8s")
#: Begins an OPS frame: the lane and the step.
OPS_HEAD = struct.Struct("<8sQ")
START = bytes(32)

#: The kind of result that holds the parameters as an optimizer finds them. The other kinds are those of a trial.
BEFORE = "before"
#: Whether an output or a readout came before its step began to train. `--every` passes over only the second kind.
EVALUATION, TRAINING = 0, 1
#: The blind spot of a run whose `saved` notes stop.
UNFOLLOWED = "what becomes of saved files, since there are too many"


class Entry(NamedTuple):
    """One result. Its file and line describe it, but don't identify it, since they change between commits."""

    kind: str
    #: That of a watched value, or the class of a model.
    name: str
    #: The id of the note that names the parts, and their number.
    names: str
    parts: int
    file: str | None
    line: int | None
    #: A watched number, the SHA-256 of a final model, the id of a save, or EVALUATION or TRAINING.
    value: Any
    #: With ops: how many of the step's came before, and the storage of each part.
    ops: int
    storages: list[int]


class TapedOp(NamedTuple):
    """The fields are those of `events.Op`."""

    op: str
    file: str | None
    line: int | None
    #: The CRC-32 of that line's text, by which it is known again in another commit.
    text: int
    module: str | None
    phase: str
    flags: int
    scalars: str
    generator: str | None
    inputs: list[list[Any]]
    outputs: list[list[Any]]


def header(length: int, frames: int, seal: bytes) -> bytes:
    fields = HEADER.pack(MAGIC, FORMAT_VERSION, length, frames, seal, 0)[:-4]
    return fields + zlib.crc32(fields).to_bytes(4, "little")


def chained(link: bytes, data: bytes) -> bytes:
    return hashlib.sha256(link + data).digest()


def lane_id(name: str) -> bytes:
    return hashlib.sha256(name.encode(errors="replace")).digest()[:8]
