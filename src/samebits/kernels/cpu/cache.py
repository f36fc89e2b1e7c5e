"""Compiled kernels on disk. A file is named after all that went into it, so none is ever out of date."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from pathlib import Path

import xxhash

from samebits.files.replacing import replacing

VARIABLE = "SAMEBITS_CACHE"
PREFIX = "k"
_CHECKSUM_BYTES = 16
#: Pruning leaves at most this much, and nothing that has lain unused for longer.
MOST_BYTES, MOST_SECONDS = 256 << 20, 30 * 24 * 3600


def folder() -> Path:
    """It may not exist yet."""
    if chosen := os.environ.get(VARIABLE):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "samebits", "kernels")


def read(name: str) -> bytes | None:
    """A damaged file counts as missing."""
    try:
        data = (folder() / name).read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):  # It may be another user's.
        os.utime(folder() / name)
    checksum, code = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    return code if checksum == xxhash.xxh3_128_digest(name.encode() + code) else None


def write(name: str, code: bytes) -> None:
    """Atomic, so that ranks may compile the same kernel at once."""
    folder().mkdir(parents=True, exist_ok=True)
    _prune(folder())
    with replacing(folder() / name) as file:
        file.write(xxhash.xxh3_128_digest(name.encode() + code) + code)


@functools.cache
def _prune(path: Path) -> None:
    """Once in a process that compiles. Only files that have the name of a kernel go, those used last being kept."""
    found = []
    for file in path.glob(PREFIX + "[0-9a-f]" * 32):
        with contextlib.suppress(OSError):  # Other processes prune too.
            found.append((file.lstat(), file))
    total = 0
    for status, file in sorted(found, key=lambda each: -each[0].st_mtime):
        total += status.st_size
        if total > MOST_BYTES or time.time() - status.st_mtime > MOST_SECONDS:
            with contextlib.suppress(OSError):
                file.unlink()
