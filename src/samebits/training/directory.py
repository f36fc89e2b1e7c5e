"""The folder of checkpoints: which are there, whether one is whole, and adding one without risk to the others.

A checkpoint is written under a hidden name, listed with its SHA-256 sums, synced, and then renamed. Only after that are
old ones removed, each by way of a hidden name too. So whatever has a checkpoint's name is complete.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
from pathlib import Path

from samebits.files.sums import sha256_of

SUMS, VALUES, METADATA = "SHA256SUMS", "values.json", ".metadata"
NAME = re.compile(r"checkpoint-(\d{8,})")
HIDDEN = ".samebits-partial-"
_SUM_LINE = re.compile(r"([0-9a-f]{64}) [ *]([^/]+)")


class Damaged(Exception):
    """Says what is wrong with one checkpoint."""


def newest_first(folder: Path, pattern: re.Pattern[str] = NAME) -> list[Path]:
    """The numbered checkpoints in a folder, whole or not."""
    try:
        numbered = [(int(found[1]), name) for name in os.listdir(folder) if (found := pattern.fullmatch(name))]
    except FileNotFoundError:
        return []
    return [folder / name for _, name in sorted(numbered, reverse=True)]


def begin(folder: Path) -> Path:
    """A place to write. What interrupted saves have left is removed first, since it may fill the disk."""
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob(f"{HIDDEN}*"):
        discard(stale)
    staging = Path(tempfile.mkdtemp(prefix=HIDDEN, dir=folder))
    staging.chmod(folder.stat().st_mode & 0o7777)
    return staging


def discard(path: Path) -> None:
    """Remove a folder, as far as that can be done."""
    shutil.rmtree(path, ignore_errors=True)


def remove(path: Path) -> None:
    """By way of a hidden name, so that no part of a checkpoint is left under its own."""
    discard(hidden := path.with_name(HIDDEN + path.name))
    discard(path.rename(hidden))


def commit(staging: Path, sums: dict[str, str]) -> Path:
    """Add the sums, and give the folder the next number."""
    write(staging / SUMS, "".join(f"{digest}  {name}\n" for name, digest in sorted(sums.items())))
    sync(staging)
    newest = newest_first(staging.parent)[:1]
    number = int(newest[0].name.partition("-")[2]) + 1 if newest else 1
    final = staging.rename(staging.with_name(f"checkpoint-{number:08d}"))
    sync(final.parent)
    return final


def prune(folder: Path, keep: int, damaged: set[Path]) -> None:
    """One that is known to be damaged does not count among those that are kept. Another program's is left alone."""
    for path in newest_first(folder):
        if not ((path / SUMS).exists() or (path / VALUES).exists()):
            continue
        if keep:
            keep -= path not in damaged
        else:
            with contextlib.suppress(OSError):  # The save has succeeded, and the next will try again.
                remove(path)


def write(path: Path, text: str) -> None:
    """Returns once the text is on the disk."""
    with open(path, "w", encoding="ascii") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def sync(path: Path) -> None:
    """Returns once a file, or a folder's list of files, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some file systems cannot sync a folder.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def listed_sums(checkpoint: Path) -> dict[str, str]:
    """By the name of the file. Raises Damaged."""
    try:
        lines = (checkpoint / SUMS).read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise Damaged(f"cannot read {SUMS}: {error.strerror}") from error
    found = [_SUM_LINE.fullmatch(line) for line in lines if line.strip()]
    if not all(found):
        raise Damaged(f"{SUMS} is garbled")
    return {each[2]: each[1] for each in found if each}


def verify(checkpoint: Path, sums: list[tuple[str, str]]) -> None:
    """Raises Damaged unless each of these files has its sum."""
    for name, digest in sums:
        try:
            is_whole = sha256_of(checkpoint / name) == digest
        except (OSError, ValueError) as error:
            raise Damaged(f"cannot read {name}: {getattr(error, 'strerror', error)}") from error
        if not is_whole:
            raise Damaged(f"{name} does not match its checksum")
