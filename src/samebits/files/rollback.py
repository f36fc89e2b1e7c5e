"""Undoing what a journal lists, and laying one trial's leftovers out for another."""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil
import stat
from dataclasses import dataclass, field

from samebits.files.caches import is_within
from samebits.files.journal import ABSENT, CACHE, FILE, FOLDER, LINK, Entry, Journal, read_entries


@dataclass
class Rollback:
    #: Each changed path and the copy of what the trial left there (None: it deleted the path).
    changes: dict[str, str | None] = field(default_factory=dict)
    #: Files that the trial wrote anew with the bytes that they had.
    rewritten: list[str] = field(default_factory=list)
    caches: list[str] = field(default_factory=list)
    #: What could not be restored. The journal stays on disk if there is any.
    errors: list[str] = field(default_factory=list)


def roll_back(journal: str, keep_in: str | None, project: str) -> Rollback:
    """Restore every path in the journal, then remove it. What the trial left goes to `keep_in`, if given.

    Safe to repeat after an interruption.
    """
    entries, _ = read_entries(journal)
    outcome = Rollback(caches=[entry.path for entry in entries if entry.kind == CACHE])
    entries = [entry for entry in entries if entry.kind != CACHE]
    shallow_first = sorted(entries, key=lambda entry: entry.path.count(os.sep))

    def attempt(action: object, entry: Entry, *arguments: str) -> None:
        try:
            action(entry, *arguments)  # type: ignore[operator]
        except OSError as error:
            copy = f" (the original is {os.path.join(journal, entry.saved)})" if entry.kind == FILE else ""
            outcome.errors.append(f"{entry.path}: {error.strerror or error}{copy}")

    for entry in shallow_first:
        # Folders come first, so that no path below one leads through a link that the trial put in its place.
        if keep_in is not None:
            with contextlib.suppress(OSError):  # Failing to keep a trial's file must not stop the restoring.
                _keep(entry, journal, _place(entry.path, keep_in, project), outcome)
        attempt(_clear, entry)
    # Latest first: of two hard links to one file, the earlier entry has the untouched bytes.
    for entry in reversed(entries):
        attempt(_restore, entry, journal)
    for entry in reversed(shallow_first):
        attempt(_restore_details, entry)
    if not outcome.errors:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(journal, "log"))
        shutil.rmtree(journal, ignore_errors=True)
    return outcome


def lay_out(leftovers: dict[str, str | None], journal: Journal) -> None:
    for path, copy in leftovers.items():
        journal.protect(path, follow=False, tree=True)
        remove(path)
        if copy is not None:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            _copy(copy, path)


def remove(path: str) -> None:
    if _kind(path) == FOLDER:
        os.chmod(path, stat.S_IRWXU)
        for name in os.listdir(path):
            remove(os.path.join(path, name))
        os.rmdir(path)
    elif os.path.lexists(path):
        os.unlink(path)


def _kind(path: str) -> str:
    if os.path.islink(path):
        return LINK
    return FOLDER if os.path.isdir(path) else FILE if os.path.lexists(path) else ABSENT


def _place(path: str, keep_in: str, project: str) -> str:
    inside = is_within(path, project)
    return os.path.join(keep_in, os.path.relpath(path, project) if inside else f"_elsewhere{path}")


def _is_intact(entry: Entry, journal: str) -> bool:
    if _kind(entry.path) != entry.kind:
        return False
    if entry.kind == FILE:
        filecmp.clear_cache()
        return filecmp.cmp(entry.path, os.path.join(journal, entry.saved), shallow=False)
    return entry.kind != LINK or os.readlink(entry.path) == entry.saved


def _keep(entry: Entry, journal: str, place: str, outcome: Rollback) -> None:
    if _is_intact(entry, journal):
        if entry.kind == FILE and os.stat(entry.path).st_mtime_ns != entry.modified:
            outcome.rewritten.append(entry.path)
        return
    if not os.path.lexists(entry.path):
        outcome.changes[entry.path] = None
        return
    os.makedirs(os.path.dirname(place), exist_ok=True)
    if entry.kind == ABSENT:
        shutil.move(entry.path, place)
    else:
        _copy(entry.path, place)
    outcome.changes[entry.path] = place


def _copy(source: str, target: str) -> None:
    if _kind(source) == FOLDER:
        os.mkdir(target)
        for name in os.listdir(source):
            _copy(os.path.join(source, name), os.path.join(target, name))
    elif os.path.islink(source) or os.path.isfile(source):
        shutil.copy2(source, target, follow_symlinks=False)


def _clear(entry: Entry) -> None:
    """Remove whatever is of the wrong kind, and leave a writable folder where there was one."""
    if _kind(entry.path) != entry.kind or (entry.kind == FILE and not os.path.isfile(entry.path)):
        remove(entry.path)
    if entry.kind == FOLDER:
        if not os.path.isdir(entry.path):
            os.makedirs(entry.path)
        elif entry.mode != stat.S_IMODE(os.stat(entry.path).st_mode):
            os.chmod(entry.path, entry.mode | stat.S_IRWXU)


def _restore(entry: Entry, journal: str) -> None:
    if entry.kind == LINK and not _is_intact(entry, journal):
        remove(entry.path)
        os.symlink(entry.saved, entry.path)
    elif entry.kind == FILE:
        if os.path.exists(entry.path) and not os.access(entry.path, os.R_OK):
            os.chmod(entry.path, stat.S_IRWXU)
        if _is_intact(entry, journal):
            return
        if os.path.exists(entry.path) and not os.access(entry.path, os.W_OK):
            os.chmod(entry.path, stat.S_IRWXU)
        if os.path.exists(entry.path) and os.stat(entry.path).st_ino != entry.inode:
            os.unlink(entry.path)  # Another file took its name, and may have names of its own.
        # In place, which keeps its hard links.
        shutil.copyfile(os.path.join(journal, entry.saved), entry.path)


def _restore_details(entry: Entry) -> None:
    if entry.kind not in (FILE, FOLDER):
        return
    status = os.stat(entry.path)
    with contextlib.suppress(PermissionError):  # Only a file's owner may set these.
        if (status.st_uid, status.st_gid) != (entry.owner, entry.group):
            os.chown(entry.path, entry.owner, entry.group)
    with contextlib.suppress(PermissionError):
        if stat.S_IMODE(status.st_mode) != entry.mode:
            os.chmod(entry.path, entry.mode)
        if entry.kind == FILE and status.st_mtime_ns != entry.modified:
            os.utime(entry.path, ns=(status.st_atime_ns, entry.modified))
