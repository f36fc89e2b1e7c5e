"""The checksum of a file."""

import hashlib
import os


def sha256_of(path: str | os.PathLike[str]) -> str:
    """In hex."""
    state = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            state.update(block)
    return state.hexdigest()
