"""Keeps two checks from changing one path at a time, since each would take the other's trial for the original.

A reservation is a symbolic link that is named after the path and leads to the journal. It holds for a folder's contents
too, and lasts until that journal is rolled back.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import os
import threading
from collections.abc import Iterable, Iterator

from samebits.files.history import LOG
from samebits.files.replacing import discard

#: In a journal. The first names the project, and is locked while the trial lasts. The second is there while it waits.
OWNER, _WAITING = "owner", "waiting"
_POLL_SECONDS, _PATIENCE_POLLS, _GRACE_POLLS = 0.01, 60_000, 300


def name_for(path: str) -> str:
    """A file name that stands for a whole path."""
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:32]


class Reservations:
    """Those of one journal."""

    def __init__(self, journal: str, home: str) -> None:
        self._journal = journal
        self._held: set[str] = set()
        #: Set it to end any waiting.
        self.is_over = threading.Event()
        # Hosts may share the first, and checks with different homes share the second.
        self._folders = []
        for parent in (home, f"/tmp/samebits-{os.getuid()}"):
            with contextlib.suppress(OSError):
                os.makedirs(parent, mode=0o700, exist_ok=True)
                if os.lstat(parent).st_uid == os.getuid():
                    os.makedirs(folder := os.path.join(parent, "reserved"), exist_ok=True)
                    self._folders.append(folder)

    def wait_for(self, path: str, *, take: bool) -> None:
        """Return once no other check has the path. Raises OSError if that will not be."""
        lineage = [path]
        while lineage[-1] != os.sep:
            lineage.append(os.path.dirname(lineage[-1]))
        if not self._held.isdisjoint(lineage):
            return
        for each in reversed(lineage):
            for link in self._links(each):
                self._wait(link, each, take=take and each == path)
        if take:
            self._held.add(path)

    def release(self, paths: Iterable[str]) -> None:
        """Give up this journal's reservations of these paths."""
        for path in paths:
            for link in self._links(path):
                if _target(link) == self._journal:
                    discard(link)

    def close(self) -> None:
        """Release what was taken through this object."""
        self.release(self._held)

    def _links(self, path: str) -> Iterator[str]:
        name = name_for(path)
        return (os.path.join(folder, name) for folder in self._folders)

    def _wait(self, link: str, path: str, *, take: bool) -> None:
        if (other := self._holder(link, take=take)) is None:
            return
        project, stuck = _project_of(other), 0
        with contextlib.suppress(OSError):
            os.write(2, os.fsencode(f"samebits: waiting for the check in {project}, which changes {path} too\n"))
        with open(marker := os.path.join(self._journal, _WAITING), "w"):
            try:
                for _ in range(_PATIENCE_POLLS):
                    if self.is_over.wait(_POLL_SECONDS) or (other := self._holder(link, take=take)) is None:
                        break
                    # Of two that wait for each other, one gives way.
                    is_deadlock = other < self._journal and os.path.exists(os.path.join(other, _WAITING))
                    stuck = stuck + 1 if is_deadlock or not _is_running(other) else 0
                    if stuck > _GRACE_POLLS:
                        break
            finally:
                discard(marker, FileNotFoundError)
        if other is None:
            return
        if _is_running(other):
            raise OSError(errno.EBUSY, f"the check in {project} changes it too; run one after the other")
        raise OSError(errno.EBUSY, f"an interrupted check has changed it; to restore it, run any check in {project}")

    def _holder(self, link: str, *, take: bool) -> str | None:
        """The other journal that has this reservation."""
        if take:
            try:
                os.symlink(self._journal, link)
                return None
            except FileExistsError:
                pass
            except OSError:  # A full disk.
                take = False
        other = _target(link)
        if other == self._journal:
            return None
        if other is not None and os.path.exists(os.path.join(other, LOG)):
            return other
        if take and other is not None:
            discard(link, FileNotFoundError)
        return self._holder(link, take=True) if take else None


def _target(link: str) -> str | None:
    try:
        return os.readlink(link)
    except OSError:
        return None


def _project_of(journal: str) -> str:
    with contextlib.suppress(OSError), open(os.path.join(journal, OWNER), "rb") as owner:
        return os.fsdecode(owner.read())
    return "another folder"


def _is_running(journal: str) -> bool:
    try:
        with open(os.path.join(journal, OWNER), "rb") as owner:
            fcntl.flock(owner, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
