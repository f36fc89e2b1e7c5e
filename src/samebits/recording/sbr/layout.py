"""The bytes of a .sbr file. docs/format.md describes them for people; change neither without a new format version."""

from __future__ import annotations

import hashlib
import struct
import zlib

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

#: The blind spot of a run whose `saved` notes stop.
UNFOLLOWED = "what becomes of saved files, since there are too many"


def header(length: int, frames: int, seal: bytes) -> bytes:
    """The first bytes of a file that has this much committed."""
    fields = HEADER.pack(MAGIC, FORMAT_VERSION, length, frames, seal, 0)[:-4]
    return fields + zlib.crc32(fields).to_bytes(4, "little")


def chained(link: bytes, data: bytes) -> bytes:
    """The next link of a hash chain."""
    return hashlib.sha256(link + data).digest()


def lane_id(name: str) -> bytes:
    """What frames call a lane."""
    return hashlib.sha256(name.encode(errors="replace")).digest()[:8]
