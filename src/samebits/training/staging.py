"""Writes a folder that the user has named, so that a kill leaves either all its old files or all its new ones.

A new folder is written under a hidden name, and renamed. One that exists may hold other files too. So the new ones are
gathered in a hidden folder inside it, and from the moment that has its name, whoever comes next moves them into place.
"""

from __future__ import annotations

import os
from pathlib import Path

from samebits.errors import CheckpointError
from samebits.training import directory

_WHOLE = ".samebits-whole"


def begin(folder: Path) -> Path:
    """The place to write."""
    settle(folder)
    hidden = folder / directory.HIDDEN if folder.exists() else folder.with_name(directory.HIDDEN + folder.name)
    directory.discard(hidden)
    hidden.mkdir(parents=True)
    return hidden


def commit(hidden: Path, folder: Path) -> None:
    """All has been written."""
    for path in (*hidden.rglob("*"), hidden):
        directory.sync(path)
    hidden.rename(folder / _WHOLE if hidden.parent == folder else folder)
    directory.sync(hidden.parent)
    settle(folder)


def settle(folder: Path) -> None:
    """Finish a `commit` that was interrupted."""
    if folder.name.startswith(directory.HIDDEN):
        raise CheckpointError(f"{folder} is what a kill has left of a checkpoint; resume from the one before it")
    if (whole := folder / _WHOLE).is_dir():
        for path in sorted(each for each in whole.rglob("*") if not each.is_dir()):
            (target := folder / path.relative_to(whole)).parent.mkdir(parents=True, exist_ok=True)
            os.replace(path, target)
        directory.discard(whole)
