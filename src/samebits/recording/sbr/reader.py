"""Opens a tape, checks every byte of it, and indexes its frames. Results and ops are parsed only when asked for."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import stat
import struct
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

from samebits.errors import SamebitsError
from samebits.plan import GREATEST_SEED, Pins, Taping
from samebits.recording.events import SAVE
from samebits.recording.sbr import layout, shapes
from samebits.recording.sbr.layout import FRAME, HEADER, KEY, OPS_HEAD, RESULTS_HEAD, Entry, TapedOp

_DIGEST_BYTES = 8
_SAVE_IN_JSON = f'"{SAVE}"'.encode()


class TapedResult(NamedTuple):
    entry: Entry
    digests: bytes
    names: list[str]

    def parts(self) -> list[tuple[str, str]]:
        return [(name, self.digests[at * 8 : at * 8 + 8].hex()) for at, name in enumerate(self.names)]


class TapedSave(NamedTuple):
    lane: str
    rank: int
    step: int
    result: TapedResult


@dataclass
class Track:
    """The frames of one lane, in order."""

    name: str
    rank: int
    #: Whether it is the main thread of a rank or a program, and not a task or a helper.
    is_main: bool
    keys: bytearray = field(default_factory=bytearray)
    offsets: array[int] = field(default_factory=lambda: array("Q"))
    losses: array[float] = field(default_factory=lambda: array("d"))
    link: bytes = layout.START
    #: By step, the offsets of the frames with its ops.
    ops: dict[int, list[int]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.offsets)

    def step(self, frame: int) -> int:
        return int(KEY.unpack_from(self.keys, frame * KEY.size)[0])

    @property
    def steps(self) -> int:
        """How many have ended."""
        return sum(KEY.unpack_from(self.keys, len(self.keys) - KEY.size)[:2]) if self.keys else 0

    @property
    def has_results(self) -> bool:
        """Whether any of its frames holds one."""
        return any(count for _, _, count, _, _ in KEY.iter_unpack(self.keys))


def is_tape(path: str) -> bool:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(9) == layout.MAGIC[:9]
    return False


class Tape:
    """Whatever is wrong with the file raises SamebitsError."""

    def __init__(self, path: str, label: str | None = None) -> None:
        self.path, self.label = path, label or path
        self.run: dict[str, Any] = {}
        self.pins: Pins | None = None
        self.taping = Taping()
        self.tracks: dict[str, Track] = {}
        #: By name, how each process that had results ended: running (no end marker), finished, failed or limit.
        self.processes: dict[str, str] = {}
        #: By name, the values that a condition had, each with the lowest rank that had it.
        self.conditions: dict[str, dict[str, int]] = {}
        self.files: dict[tuple[str, str], dict[str, Any]] = {}
        self.blind_spots: dict[str, None] = {}
        #: The `saved` notes in order, and by the id of a save the last path that it went to.
        self.saved: list[dict[str, Any]] = []
        self.last_paths: dict[str, str] = {}
        self._frames_with_saves: list[tuple[Track, int]] = []
        self._by_id: dict[bytes, Track] = {}
        self._names: dict[str, list[str]] = {}
        self._length, self._frames, self._seal, self._note_bytes = HEADER.size, 0, layout.START, 0
        with self._reading():
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise SamebitsError(f"{self.label} is not a samebits recording, but a folder or a device")
            self._file: BinaryIO = open(path, "rb", buffering=0)  # noqa: SIM115
        try:
            self.catch_up()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    @property
    def is_complete(self) -> bool:
        return set(self.processes.values()) == {"finished"}

    @property
    def steps(self) -> int:
        return max((track.steps for track in self.tracks.values()), default=0)

    @property
    def head(self) -> str:
        """The end of the hash chain, over all lanes. Two runs with the same results have the same one."""
        tracks = (self.tracks[name] for name in sorted(self.tracks) if self.tracks[name])
        return hashlib.sha256(b"".join(layout.lane_id(track.name) + track.link for track in tracks)).hexdigest()

    def catch_up(self) -> None:
        """Read what has been committed since the last time."""
        with self._reading():
            length, frames, seal, size = self._header()
            with open(self._file.fileno(), "rb", buffering=1 << 20, closefd=False) as file:
                self._read_frames(file, length)
            if (self._frames, self._seal) != (frames, seal) or not self.run:
                raise ValueError("its checksum does not match")
            if size > length and self.is_complete:
                raise ValueError("bytes follow its end")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SamebitsError(f"cannot read {self.label}: {error.strerror or error}") from error
        except (ValueError, struct.error, zlib.error) as error:
            raise SamebitsError(f"{self.label} was altered or damaged: {error}") from error

    def _header(self) -> tuple[int, int, bytes, int]:
        descriptor = self._file.fileno()
        with contextlib.suppress(OSError):  # A file system without locks has no writer either.
            fcntl.lockf(descriptor, fcntl.LOCK_SH)
        found, size = os.pread(descriptor, HEADER.size, 0), os.fstat(descriptor).st_size
        with contextlib.suppress(OSError):
            fcntl.lockf(descriptor, fcntl.LOCK_UN)
        if not found or not layout.MAGIC.startswith(found[:9]):
            raise SamebitsError(f"{self.label} is not a samebits recording" + ": it is empty" * (not found))
        if len(found) < HEADER.size:
            raise SamebitsError(f"{self.label} is truncated: it ends within its header")
        magic, version, length, frames, seal, _ = HEADER.unpack(found)
        if magic != layout.MAGIC:
            raise ValueError("its first bytes are changed, as by a transfer in text mode")
        if version > layout.FORMAT_VERSION:
            raise SamebitsError(
                f"{self.label} has format version {version}, and this samebits reads up to {layout.FORMAT_VERSION}; "
                "upgrade samebits"
            )
        if found != layout.header(length, frames, seal):
            raise ValueError("the checksum of its header does not match")
        if max(size, length) > layout.MOST_BYTES or frames > layout.MOST_FRAMES:
            limits = f"{layout.MOST_BYTES >> 30} GiB and {layout.MOST_FRAMES:,} frames"
            raise SamebitsError(f"{self.label} is past the size limit of the format, which is {limits}")
        if size < length:
            raise SamebitsError(f"{self.label} is truncated: it has {size:,} of its {length:,} bytes")
        return length, frames, seal, size

    def _read_frames(self, file: BinaryIO, end: int) -> None:
        # A long run has millions of frames, so this loop keeps everything in locals.
        read, sha256, tracks = file.read, hashlib.sha256, self._by_id
        at, count, seal = self._length, self._frames, self._seal
        file.seek(at)
        while at < end:
            start = read(FRAME.size)
            size, kind = FRAME.unpack(start)
            if size > layout.MOST_FRAME_BYTES or at + FRAME.size + size > end or count > layout.MOST_FRAMES:
                raise ValueError(f"the frame at byte {at:,} is too long")
            payload = read(size)
            seal = sha256(seal + start + payload).digest()
            if kind == layout.RESULTS:
                lane, key, loss, link, _ = RESULTS_HEAD.unpack_from(payload)
                if (track := tracks.get(lane)) is None or sha256(track.link + key).digest() != link:
                    raise ValueError(f"the hash chain breaks at byte {at:,}")
                if _SAVE_IN_JSON in payload:
                    self._frames_with_saves.append((track, len(track)))
                track.link = link
                track.keys += key
                track.offsets.append(at)
                track.losses.append(loss)
            else:
                self._index(kind, payload, at)
            at, count = at + FRAME.size + size, count + 1
        self._length, self._frames, self._seal = at, count, seal

    def _index(self, kind: bytes, payload: bytes, at: int) -> None:
        if kind == layout.NOTE:
            self._note_bytes += len(payload)
            if self._note_bytes > layout.MOST_NOTE_BYTES:
                raise SamebitsError(f"{self.label} is past the size limit of the format: it has too many notes")
            try:
                return self._take_note(shapes.parsed(payload))
            except ValueError:
                raise ValueError(f"the note at byte {at:,} makes no sense") from None
        lane, step = OPS_HEAD.unpack_from(payload)
        if kind != layout.OPS or lane not in self._by_id:
            raise ValueError(f"the frame at byte {at:,} makes no sense")
        self._by_id[lane].ops.setdefault(step, []).append(at)

    def _take_note(self, raw: Any) -> None:
        kind = shapes.checked(raw, {"type": str})["type"]
        note = shapes.checked(raw, shapes.NOTES.get(kind, {}))  # A later release may add kinds.
        if kind == "run":
            self._take_run(note)
        elif kind == "process":
            self.processes[note["name"]] = note["state"]
        elif kind == "lane":
            track = self.tracks.setdefault(note["name"], Track(note["name"], note["rank"], note["main"]))
            self._by_id[layout.lane_id(raw["name"])] = track
        elif kind == "names":
            self._names[note["id"]] = note["names"]
        elif kind == "conditions":
            self._take_conditions(note["values"], note["rank"])
        elif kind == "file":
            self.files.setdefault((note["role"], note["path"]), note)
        elif kind == "saved":
            self.saved.append(note)
            self.last_paths |= dict.fromkeys(note["saves"], note["path"])
        elif kind == "blind":
            self.blind_spots[note["what"]] = None

    def _take_run(self, note: dict[str, Any]) -> None:
        if note["pins"] is not None:
            self.pins = Pins(**shapes.checked(note["pins"], shapes.PINS))
        pins = self.pins or Pins()
        in_range = 0 <= pins.seed <= GREATEST_SEED and 0 <= (pins.threads or 0) <= 1 << 16
        if self.run or note["every"] < 1 or not in_range or not note["command"]:
            raise ValueError
        if note["ops"] is not None:
            shapes.checked(note["ops"], (int, int))
        self.run, self.taping = note, Taping(note["every"], note["ops"])
        self._take_conditions(note["conditions"], 0)

    def _take_conditions(self, values: dict[str, str], rank: int) -> None:
        for name, value in values.items():
            known = self.conditions.setdefault(name, {})
            known[value] = min(rank, known.get(value, rank))

    def _payload(self, offset: int) -> bytes:
        size, _ = FRAME.unpack(os.pread(self._file.fileno(), FRAME.size, offset))
        return os.pread(self._file.fileno(), min(size, layout.MOST_FRAME_BYTES), offset + FRAME.size)

    def results(self, track: Track, frames: range) -> list[TapedResult]:
        found = []
        with self._reading():
            for frame in frames:
                payload = self._payload(track.offsets[frame])
                at = RESULTS_HEAD.size + RESULTS_HEAD.unpack_from(payload)[-1]
                for row in shapes.checked(shapes.parsed(payload[RESULTS_HEAD.size : at]), shapes.ENTRIES):
                    entry = Entry(*row)
                    digests, names = payload[at : at + entry.parts * _DIGEST_BYTES], self._names.get(entry.names)
                    if names in ([], [""]) and entry.parts < 2:  # No part and one without a name have the same id.
                        names = [""] * entry.parts
                    if names is None or not len(names) == entry.parts == len(digests) / _DIGEST_BYTES:
                        raise ValueError(f"a result of step {track.step(frame)} makes no sense")
                    found.append(TapedResult(entry, digests, names))
                    at += len(digests)
        return found

    def saves(self) -> list[TapedSave]:
        """Those of all lanes, in the order in which they were written down."""
        return [
            TapedSave(track.name, track.rank, track.step(frame), result)
            for track, frame in self._frames_with_saves
            for result in self.results(track, range(frame, frame + 1))
            if result.entry.kind == SAVE
        ]

    def ops(self, track: Track, step: int) -> list[TapedOp]:
        found = []
        with self._reading():
            for offset in track.ops.get(step, []):
                text = zlib.decompressobj().decompress(self._payload(offset)[OPS_HEAD.size :], layout.MOST_FRAME_BYTES)
                found += [TapedOp(*row) for row in shapes.checked(shapes.parsed(text), shapes.OPS)]
        return found
