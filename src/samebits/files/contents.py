"""Tells the bytes that a trial wrote to a file from those that another program did.

A guard sees a write only before it happens, and the write may then fail, or be cut short by a kill. So nothing here
predicts what a file holds. A byte is *foreign* only if neither the file's past nor any of the trial's writes accounts
for it. Of a write the start is kept, which is enough to tell two checkpoints apart, and of an append all of it.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import os
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

_BLOCK = 1 << 20
#: Past these, a file counts as written unseen.
_MOST_WRITES, _MOST_PLACES, _MOST_APPENDED_BYTES = 200_000, 8192, 1 << 26
#: How many of the writes to one place may have failed since the last that did not.
_VERSIONS = 4


@dataclass(eq=False)
class Contents:
    """What one file may hold, under whatever name, if only the trial has written to it."""

    #: 0 for a file that is yet to be created.
    inode: int = 0
    #: Files with bytes that it has held. For one that the trial found, the first has those that it was found with.
    copies: list[str] = field(default_factory=list)
    #: Whether the trial may have written to it in a way that no guard sees. All its bytes then pass for the trial's.
    is_unseen: bool = False
    #: Whether the trial has changed it other than by appending.
    is_rewritten: bool = False
    is_truncated: bool = False
    has_new_details: bool = False
    #: Each with the size of the file just before.
    appended: list[tuple[int, bytes]] = field(default_factory=list)
    _writes: dict[tuple[int, int], deque[bytes]] = field(default_factory=dict)
    _last_write: tuple[int, int] = (0, -1)
    _count: int = 0
    _appended_bytes: int = 0

    @property
    def is_changed(self) -> bool:
        """Whether the trial may have changed its bytes."""
        return self.is_rewritten or bool(self.appended)

    @property
    def is_only_appended_to(self) -> bool:
        """Whether it has changed, and only at its end."""
        return bool(self.appended) and not self.is_rewritten

    @property
    def sample_size(self) -> int:
        """How much of the next write to keep."""
        return 4096 if self._count < 256 else 64

    def has_room_for(self, appended_bytes: int) -> bool:
        """Whether one more write can be recorded."""
        is_small = self._appended_bytes + appended_bytes <= _MOST_APPENDED_BYTES
        return is_small and self._count < _MOST_WRITES and len(self._writes) < _MOST_PLACES

    def mark_unseen(self) -> None:
        """From now on, any of its bytes pass for the trial's."""
        self.is_unseen = self.is_rewritten = True

    def truncate(self) -> None:
        """Note that the trial has changed its size."""
        self.is_rewritten, self.is_truncated, self._last_write = True, True, (0, -1)

    def write(self, start: int, size: int, sample: bytes, thread: int) -> None:
        """`thread` is 0 if the write names its position, and does not take it from the descriptor."""
        other, end = self._last_write
        if thread and other not in (0, thread) and start < end:  # They may share an offset, which moves on meanwhile.
            self.mark_unseen()
        self._writes.setdefault((start, start + size), deque(maxlen=_VERSIONS)).append(sample)
        self.is_rewritten, self._last_write, self._count = True, (thread, start + size), self._count + 1

    def append(self, start: int, data: bytes) -> None:
        """Note bytes that were added when the file had the size `start`."""
        self.appended.append((start, data))
        self._appended_bytes += len(data)

    def explains(self, file: int, start: int = 0, end: int | None = None) -> bool:
        """Whether the open `file` has no foreign bytes, or none in that range."""
        status = os.fstat(file)
        if self.is_unseen:
            return self.inode in (0, status.st_ino)
        with contextlib.ExitStack() as stack:
            copies = [stack.enter_context(open(each, "rb")).fileno() for each in self.copies if os.path.exists(each)]
            if not self.is_changed:
                return any(have_same_bytes(file, copy) for copy in copies) or not (self.copies or status.st_size)
            if self.is_only_appended_to and self.copies and not copies:
                return False
            end = status.st_size if end is None else min(end, status.st_size)
            writes = [
                (*place, list(each)) for place, each in self._writes.items() if place[0] < end and start < place[1]
            ]
            if self.is_rewritten:  # What is left of an append is no longer found as a whole.
                writes += [(first, first + len(data), [data]) for first, data in self.appended]
            writes += [(first, last, [b""]) for first, last in self.find_appended(file)]
            if self.is_only_appended_to and copies and status.st_size < os.fstat(copies[0]).st_size:
                return False
            return all(_is_explained(file, *piece, copies) for piece in _pieces(writes, start, end))

    def find_appended(self, file: int) -> list[tuple[int, int]]:
        """Where the appended bytes lie: in order, a place for each append that is found, whoever got in before it."""
        size, ours = os.fstat(file).st_size, b"".join(data for _, data in self.appended)
        first = min((start for start, _ in self.appended), default=size)
        if ours and size - first == len(ours):  # If the bytes add up too, in any order, nobody else has written any.
            landed = os.pread(file, len(ours), first)
            if landed == ours or Counter(landed) == Counter(ours):
                sizes = (len(data) for _, data in self.appended)
                return list(itertools.pairwise(itertools.accumulate(sizes, initial=first)))
        return _place_longest_first(file, self.appended)

    def remove_appended(self, file: int) -> None:
        """Close up the open `file` over the bytes that the trial appended."""
        places = self.find_appended(file)
        if not places:
            return
        to = places[0][0]
        for (_, start), (end, _) in itertools.pairwise([*places, (1 << 62, 0)]):
            while start < end and (block := os.pread(file, min(_BLOCK, end - start), start)):
                written = os.pwrite(file, block, to)
                start, to = start + written, to + written
        os.ftruncate(file, to)


def have_same_bytes(file: int, other: int) -> bool:
    """Whether two open files have."""
    size = os.fstat(file).st_size
    if size != os.fstat(other).st_size:
        return False
    return all(os.pread(file, _BLOCK, at) == os.pread(other, _BLOCK, at) for at in range(0, size, _BLOCK))


def _place_longest_first(file: int, appended: list[tuple[int, bytes]]) -> list[tuple[int, int]]:
    """No two places overlap. In the order of time, "1" could be found inside a "21" that overtook it."""
    places: list[tuple[int, int]] = []

    def take(start: int, size: int) -> bool:
        index = bisect.bisect_left(places, (start + size, 0))
        if is_free := not index or places[index - 1][1] <= start:
            places.insert(index, (start, start + size))
        return is_free

    for start, data in sorted(appended, key=lambda each: -len(each[1])):
        window = os.pread(file, len(data), start)
        if window and data.startswith(window) and take(start, len(window)):  # Perhaps cut short, at the file's end.
            continue
        window, at = os.pread(file, len(data) + _BLOCK, start), 0
        while data and (at := window.find(data, at)) >= 0 and not take(start + at, len(data)):
            at += 1
        if at < 0 and places and (last := places[-1][1]) > start:
            tail = os.pread(file, len(data), last)
            if tail and data.startswith(tail):  # Overtaken, and then cut short.
                take(last, len(tail))
    return places


def _pieces(writes: list[tuple[int, int, list[bytes]]], start: int, end: int) -> Iterator[tuple[int, int, list[bytes]]]:
    """The stretches in which every write is known, each with what the writes put there."""
    cuts = {start, end}
    for first, last, samples in writes:
        cuts |= {first, last, *(first + len(sample) for sample in samples)}
    waiting = sorted(writes, reverse=True)
    covering: list[tuple[int, int, list[bytes]]] = []
    for low, high in itertools.pairwise(sorted(cut for cut in cuts if start <= cut <= end)):
        while waiting and waiting[-1][0] <= low:
            covering.append(waiting.pop())
        covering = [write for write in covering if write[1] > low]
        written = [sample[low - first : high - first] for first, _, samples in covering for sample in samples]
        if all(written):
            yield low, high, written


def _is_explained(file: int, start: int, end: int, written: list[bytes], copies: list[int]) -> bool:
    for at in range(start, end, _BLOCK):
        block = os.pread(file, min(_BLOCK, end - at), at).rstrip(b"\0")  # Zeros may be a hole that truncating left.
        if not block or any(each[at - start :].startswith(block) for each in written):
            continue
        if not any(os.pread(copy, len(block), at) == block for copy in copies):
            return False
    return True
