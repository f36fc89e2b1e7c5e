"""Starts hashes on a stream of a device, and reads many of them back at once."""

from __future__ import annotations

import functools
import hashlib
import struct
import threading
from typing import Any

import torch

from samebits import devices
from samebits.recording.device import kernels
from samebits.recording.digest import Quiet, logical_bytes
from samebits.recording.hashing import hash_number

_SLOTS, _SLOT_BYTES = 1024, 8 * kernels.SLOT_WORDS
#: The sums take a sixteenth of the data. Their buffer doubles when it is full, up to this or the largest tensor's need.
_LEAST_WORDS, _MOST_WORDS = 1 << 15, 1 << 24
_TRIAL_SIZES = (1, 240, 241, 1024, 1025, 35_001)


class Batch:
    """The slots of tensors that are finished and read together."""

    def __init__(self, stream: _Stream) -> None:
        self._stream, self.count = stream, 0
        self.slots = torch.zeros(_SLOTS * _SLOT_BYTES, dtype=torch.uint8, device=stream.device)
        self._read: bytes | None = None

    def slot(self, number: int) -> bytes:
        """The first call waits for the stream."""
        if self._read is None:
            with Quiet():
                self._read = self._stream.read(self)
        return self._read[number * _SLOT_BYTES : (number + 1) * _SLOT_BYTES]


class _Stream:
    def __init__(self, device: torch.device, stream: Any) -> None:
        self.device, self._stream, self._lock = device, stream, threading.RLock()
        self._keys = torch.tensor(kernels.KEYS, dtype=torch.int64, device=device)
        self._sums, self._used = self._keys.new_zeros(_LEAST_WORDS), 0
        self._open: Batch | None = None

    def start(self, address: int, size: int) -> tuple[Batch, int]:
        blocks = -(-size // kernels.BLOCK_BYTES)
        words = blocks * kernels.SUM_WORDS
        with self._lock:
            if self._used + words > len(self._sums):
                self._finish()
                if (wanted := max(words, min(2 * len(self._sums), _MOST_WORDS))) > len(self._sums):
                    self._sums = self._keys.new_zeros(wanted)
            batch = self._open = self._open or Batch(self)
            places = self._sums.data_ptr() + 8 * self._used, batch.slots.data_ptr() + batch.count * _SLOT_BYTES
            programs = -(-blocks // kernels.BLOCKS_IN_PROGRAM)
            arguments = address, size, *places, self._keys.data_ptr(), kernels.BLOCKS_IN_PROGRAM
            devices.launch(kernels.sum_blocks, self.device, programs, *arguments)
            self._used, batch.count = self._used + words, batch.count + 1
            if batch.count == _SLOTS:
                self._finish()
            return batch, batch.count - 1

    def _finish(self) -> None:
        """It doesn't wait. The stream's order is what frees the sums for the next tensors."""
        if batch := self._open:
            addresses = batch.slots.data_ptr(), self._keys.data_ptr()
            devices.launch(kernels.finish, self.device, batch.count, *addresses, num_warps=1)
        self._open, self._used = None, 0

    def read(self, batch: Batch) -> bytes:
        with torch.cuda.stream(self._stream):
            with self._lock:
                if batch is self._open:
                    self._finish()
            return b"".join(map(bytes, logical_bytes(batch.slots[: batch.count * _SLOT_BYTES])))


_stream_of = functools.cache(_Stream)


def start(device: torch.device, address: int, size: int) -> tuple[Batch, int]:
    """On the device's current stream, which is where the op that wrote the data has just gone.

    Call it within `Quiet`.
    """
    return _stream_of(device, torch.cuda.current_stream(device)).start(address, size)


def hash_in(slot: bytes) -> int:
    """The hash of the tensor whose finished slot this is."""
    first, size = struct.unpack_from("<Q232xQ", slot)
    return int(first if size > kernels.MOST_COPIED_BYTES else hash_number(slot[:size]))


def fault_on(device: torch.device) -> str | None:
    """What is wrong with the kernels there, going by the host's hash."""
    data = hashlib.shake_128().digest(max(_TRIAL_SIZES))
    there = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)
    try:
        started = [start(device, there.data_ptr(), size) for size in _TRIAL_SIZES]
        found = [hash_in(batch.slot(number)) for batch, number in started]
    except Exception as error:  # Triton has many ways to say that it cannot compile or launch.
        return f"it could not run: {type(error).__name__}: {error}"
    return None if found == [hash_number(data[:size]) for size in _TRIAL_SIZES] else "its hashes are not the CPU's"
