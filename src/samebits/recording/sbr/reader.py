"""Opens a .sbr file, checks every byte of it, and indexes its frames. Results and ops are parsed on demand."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import os
import stat
import struct
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from samebits.errors import SamebitsError
from samebits.plan import GREATEST_SEED, Pins, RecordOptions
from samebits.recording.model import DIGEST_LENGTH, SAVE, Op, Result, site_at
from samebits.recording.sbr import layout, shapes
from samebits.recording.sbr.layout import FRAME, HEADER, KEY, OPS_HEAD, RESULTS_HEAD

#: Something that differs may be made a few steps before it is used.
_STEPS_BACK = 8
_MOST_RANKS = 1 << 20
#: The time of an event is its step, shifted by this, plus the number of ops that the step has had.
_STEP_SHIFT = 32
_SAVE_IN_JSON = f'"{SAVE}"'.encode()


@dataclass
class SbrLane:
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
    #: The descriptor of the file that has its frames.
    file: int = -1

    def __len__(self) -> int:
        return len(self.offsets)

    def step(self, frame: int) -> int:
        """The step that a frame belongs to."""
        return int(KEY.unpack_from(self.keys, frame * KEY.size)[0])

    def payload(self, offset: int) -> bytes:
        """That of the frame which begins there."""
        size, _ = FRAME.unpack(os.pread(self.file, FRAME.size, offset))
        return os.pread(self.file, min(size, layout.MOST_FRAME_BYTES), offset + FRAME.size)

    @property
    def steps(self) -> int:
        """How many have ended."""
        return sum(KEY.unpack_from(self.keys, len(self.keys) - KEY.size)[:2]) if self.keys else 0

    @property
    def has_results(self) -> bool:
        """Whether any of its frames holds one."""
        return any(count for _, _, count, _, _ in KEY.iter_unpack(self.keys))


def is_sbr(path: str) -> bool:
    """Whether the file begins as one."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(9) == layout.MAGIC[:9]
    return False


class SbrRecording:
    """A `Recording` whose steps can be compared by key. Whatever is wrong with the file raises SamebitsError."""

    def __init__(self, path: str, label: str | None = None) -> None:
        self.path, self.label = path, label or path
        self.run: dict[str, Any] = {}
        self.pins: Pins | None = None
        self.options = RecordOptions()
        self.lanes: dict[str, SbrLane] = {}
        #: By name, how each process that had results ended: running (no end marker), finished, failed or limit.
        self.processes: dict[str, str] = {}
        #: By name, the values that a condition had, each with the lowest rank that had it.
        self.conditions: dict[str, dict[str, int]] = {}
        self.files: dict[tuple[str, str], dict[str, Any]] = {}
        #: By name, the notes on an environment variable that was read.
        self.variables: dict[str, list[dict[str, Any]]] = {}
        self.blind_spots: dict[str, None] = {}
        #: The `saved` notes in order, and by the id of a save the last path that it went to.
        self.saved: list[dict[str, Any]] = []
        self.last_paths: dict[str, str] = {}
        #: By path, the last `written` note.
        self.written: dict[str, dict[str, Any]] = {}
        #: The recordings of further hosts that it has taken in.
        self.hosts: list[SbrRecording] = []
        self._frames_with_saves: list[tuple[SbrLane, int]] = []
        self._by_id: dict[bytes, SbrLane] = {}
        self._names: dict[str, list[str]] = {}
        self.ops = functools.lru_cache(_STEPS_BACK + 1)(self._read_ops)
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
        for host in self.hosts:
            host.close()

    def take_in(self, host: SbrRecording) -> None:
        """Add what another host has recorded of the same run. Neither can `catch_up` afterwards."""
        self.hosts.append(host)
        if (host.pins, host.options) != (self.pins, self.options):
            raise SamebitsError(f"{self.label} is not one run: {self.path} and {host.path} have other options")
        for name, lane in host.lanes.items():
            if (namesake := self.lanes.get(name)) is not None and lane.is_main and lane.steps and namesake.steps:
                raise SamebitsError(f"{self.label} is not one run: {host.path} and another both have rank {lane.rank}")
            if namesake is not None:  # Such as a program that prepares the data on each host.
                lane.name += f" on host {len(self.hosts)}"
            self.lanes[lane.name] = lane
        self.processes |= {f"{name} on host {len(self.hosts)}": state for name, state in host.processes.items()}
        if not host.processes:
            self.processes[host.path] = "running"
        for name, values in host.conditions.items():
            for value, rank in values.items():
                self._take_conditions({name: value}, rank)
        for name, notes in host.variables.items():
            self.variables.setdefault(name, []).extend(notes)
        for note in host.written.values():
            self._take_written(note)
        for (role, path), note in host.files.items():
            known = self.files.setdefault((role, path), note)
            if not same_bytes(known, note):
                own = f"{path} on the host of rank {host.last_rank}"
                self.files[role, own] = note | {"path": own}
        self.blind_spots |= host.blind_spots
        self.saved += host.saved
        self.last_paths |= host.last_paths
        self._frames_with_saves += host._frames_with_saves
        self._names |= host._names

    @property
    def is_complete(self) -> bool:
        return set(self.processes.values()) == {"finished"}

    @property
    def last_rank(self) -> int:
        return max((lane.rank for lane in self.lanes.values()), default=0)

    def absent_ranks(self) -> set[int]:
        """Those of the job that it has nothing of, as if they were on another host."""
        sizes = (int(size) for size in self.conditions.get("ranks/world size", ()) if size.isdecimal())
        return set(range(min(max(sizes, default=0), _MOST_RANKS))) - {lane.rank for lane in self.lanes.values()}

    def main_lanes(self) -> dict[str, int]:
        return {name: lane.rank for name, lane in self.lanes.items() if lane.is_main}

    def stepping_lanes(self) -> list[SbrLane]:
        """The main threads that have ended a step."""
        return [lane for lane in self.lanes.values() if lane.is_main and lane.steps]

    def steps(self, lane: str | None = None) -> int:
        return max((each.steps for each in self.lanes.values() if lane in (None, each.name)), default=0)

    def steps_with_results(self, lane: str) -> set[int]:
        return {key[0] for key in KEY.iter_unpack(self.lanes[lane].keys)} if lane in self.lanes else set()

    def step_of(self, event: Result | Op) -> int:
        return event.step

    def has_reached(self, steps: int) -> bool:
        """Whether every rank has ended that many steps."""
        return min((lane.steps for lane in self.stepping_lanes()), default=0) >= steps

    @property
    def head(self) -> str:
        """The end of the hash chain, over all lanes. Two runs with the same results have the same one."""
        lanes = (self.lanes[name] for name in sorted(self.lanes) if self.lanes[name])
        return hashlib.sha256(b"".join(layout.lane_id(lane.name) + lane.link for lane in lanes)).hexdigest()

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
            raise SamebitsError(f"{self.label} is not a samebits recording{'' if found else ': it is empty'}")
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
        read, sha256, lanes = file.read, hashlib.sha256, self._by_id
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
                lane_id, key, loss, link, _ = RESULTS_HEAD.unpack_from(payload)
                if (lane := lanes.get(lane_id)) is None or sha256(lane.link + key).digest() != link:
                    raise ValueError(f"the hash chain breaks at byte {at:,}")
                if _SAVE_IN_JSON in payload:
                    self._frames_with_saves.append((lane, len(lane)))
                lane.link = link
                lane.keys += key
                lane.offsets.append(at)
                lane.losses.append(loss)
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
            lane = SbrLane(note["name"], note["rank"], note["main"], file=self._file.fileno())
            self._by_id[layout.lane_id(raw["name"])] = self.lanes.setdefault(lane.name, lane)
        elif kind == "names":
            self._names[note["id"]] = note["names"]
        elif kind == "conditions":
            self._take_conditions(note["values"], note["rank"])
        elif kind == "file":
            self.files.setdefault((note["role"], note["path"]), note)
        elif kind == "variable":
            self.variables.setdefault(note["name"], []).append(note)
        elif kind == "saved":
            self.saved.append(note)
            self.last_paths |= dict.fromkeys(note["saves"], note["path"])
        elif kind == "written":
            self._take_written(note)
        elif kind == "blind":
            self.blind_spots[note["what"]] = None

    def _take_written(self, note: dict[str, Any]) -> None:
        is_shared = note["path"] in self.written  # Processes write to one file in any order.
        self.written[note["path"]] = note | {"exact": note["exact"] and not is_shared}

    def _take_run(self, note: dict[str, Any]) -> None:
        if note["pins"] is not None:
            self.pins = Pins(**shapes.checked({"allow": [], **note["pins"]}, shapes.PINS))
        pins = self.pins or Pins()
        in_range = 0 <= pins.seed <= GREATEST_SEED and 0 <= (pins.threads or 0) <= 1 << 16
        if self.run or note["every"] < 1 or not in_range or not note["command"]:
            raise ValueError
        if note["ops"] is not None:
            shapes.checked(note["ops"], (int, int))
        self.run, self.options = note, RecordOptions(note["every"], note["ops"])
        self._take_conditions(note["conditions"], 0)

    def _take_conditions(self, values: dict[str, str], rank: int) -> None:
        for name, value in values.items():
            known = self.conditions.setdefault(name, {})
            known[value] = min(rank, known.get(value, rank))

    def results(self, lane: SbrLane, frames: range) -> list[Result]:
        """Those in these frames. Their lines describe them, but don't identify them, since lines move."""
        found = []
        with self._reading():
            for frame in frames:
                payload, step = lane.payload(lane.offsets[frame]), lane.step(frame)
                end = RESULTS_HEAD.size + RESULTS_HEAD.unpack_from(payload)[-1]
                rows = shapes.checked(shapes.parsed(payload[RESULTS_HEAD.size : end]), shapes.ENTRIES)
                for kind, label, names_id, count, file, line, value, ops, storages in rows:
                    start, end = end, end + count * DIGEST_LENGTH // 2
                    digests, names = payload[start:end].hex(), self._names.get(names_id)
                    if names in ([], [""]) and count < 2:  # No part and one without a name have the same id.
                        names = [""] * count
                    if names is None or not len(names) == count == len(digests) / DIGEST_LENGTH:
                        raise ValueError(f"a result of step {step} makes no sense")
                    head = lane.name, step, kind, label, 0, lane.name, (step << _STEP_SHIFT) + ops, lane.rank
                    found.append(Result(*head, site_at(file, line), names, digests, storages, value))
        return found

    def saves(self) -> list[Result]:
        """Those of all lanes, in the order in which they were written down."""
        frames = (self.results(lane, range(frame, frame + 1)) for lane, frame in self._frames_with_saves)
        return [result for results in frames for result in results if result.kind == SAVE]

    def ops_before(self, event: Result | Op) -> Iterator[Op]:
        """Only those of its own lane, and of the last few steps."""
        for step in range(event.step, event.step - _STEPS_BACK - 1, -1):
            yield from (op for op in reversed(self.ops(event.lane, step)) if op.time <= event.time)

    def ops_around(self, op: Op, count: int) -> list[Op]:
        return self.ops(op.lane, op.step)[max(0, op.nth - count) : op.nth + count + 1]

    def _read_ops(self, name: str, step: int) -> list[Op]:
        """Each has the CRC-32 of its line's text for a label, and its place in the step for a count."""
        lane, found = self.lanes[name], list[Op]()
        with self._reading():
            for offset in lane.ops.get(step, []):
                text = zlib.decompressobj().decompress(lane.payload(offset)[OPS_HEAD.size :], layout.MOST_FRAME_BYTES)
                for op, file, line, crc, *rest in shapes.checked(shapes.parsed(text), shapes.OPS):
                    time = (step << _STEP_SHIFT) + len(found) + 1
                    found.append(Op(name, step, op, str(crc), len(found), name, time, lane.rank, file, line, *rest))
        return found


def file_identity(note: dict[str, Any]) -> tuple[int, str]:
    """What every `file` note has, even of a file that was too large to read whole."""
    return note["size"], note["sample"] or note["sha256"]


def same_bytes(a: dict[str, Any], b: dict[str, Any]) -> bool:
    """As far as two `file` notes can tell."""
    return a["sha256"] == b["sha256"] if a["sha256"] and b["sha256"] else file_identity(a) == file_identity(b)
