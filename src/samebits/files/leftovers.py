"""Lays out what one trial left, for another to find. That is a change of the second trial like any other."""

from __future__ import annotations

import os
import shutil

from samebits.files.history import ABSENT, FILE, FOLDER, LINK, kind_of, status_of
from samebits.files.journal import Journal


def lay_out(leftovers: dict[str, str | None], journal: Journal) -> None:
    """Each path gets its kept copy, or is removed if it has none. Other programs' files and lines stay beside them."""
    for path, copy in leftovers.items():
        if copy is None:
            _remove(path, journal)
        else:
            _make_folder(os.path.dirname(path), journal)
            _place(copy, path, journal)


def _place(copy: str, path: str, journal: Journal) -> None:
    kind, present = kind_of(os.lstat(copy)), kind_of(status_of(path))
    appended = journal.appended_part(copy)
    if present in (FILE, ABSENT) and os.path.exists(appended):
        return _append(appended, copy, path, journal)
    if not kind == present == FOLDER:
        _remove(path, journal)
    if kind == FOLDER:
        _make_folder(path, journal)
        for name in os.listdir(copy):
            _place(os.path.join(copy, name), os.path.join(path, name), journal)
    elif kind == LINK:
        journal.make_link(path, os.readlink(copy))
        os.symlink(os.readlink(copy), path)
    else:
        journal.fill(path, copy)
        shutil.copy2(copy, path)
    return None


def _append(appended: str, copy: str, path: str, journal: Journal) -> None:
    journal.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    with open(appended, "rb") as source, open(path, "ab") as target:
        data = source.read()
        journal.write(path, os.fstat(target.fileno()).st_ino, None, len(data), lambda _: data)
        target.write(data)
    if os.path.getsize(path) == os.path.getsize(copy):  # As with any other file, its time tells if the trial writes it.
        os.utime(path, ns=(os.stat(copy).st_atime_ns, os.stat(copy).st_mtime_ns))


def _make_folder(path: str, journal: Journal) -> None:
    if not os.path.isdir(path):
        _make_folder(os.path.dirname(path), journal)
        journal.make_folder(path)
        os.makedirs(path, exist_ok=True)


def _remove(path: str, journal: Journal) -> None:
    kind = kind_of(status_of(path))
    if kind == FOLDER:
        for name in os.listdir(path):
            _remove(os.path.join(path, name), journal)
    if kind != ABSENT:
        journal.remove(path)
        (os.rmdir if kind == FOLDER else os.unlink)(path)
