"""Compiled kernels on disk. A file is named after all that went into it, so none is ever out of date."""

from __future__ import annotations

import os
from pathlib import Path

import xxhash

from samebits.files.replacing import replacing

VARIABLE = "SAMEBITS_CACHE"
_CHECKSUM_BYTES = 16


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
    checksum, code = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    return code if checksum == xxhash.xxh3_128_digest(name.encode() + code) else None


def write(name: str, code: bytes) -> None:
    """Atomic, so that ranks may compile the same kernel at once."""
    folder().mkdir(parents=True, exist_ok=True)
    with replacing(folder() / name) as file:
        file.write(xxhash.xxh3_128_digest(name.encode() + code) + code)
