"""What a trial found at each path and what it has done there, as read from the log of its journal.

The log has one JSON array a line, an `Entry` or a `Change`. Each is written before the change goes ahead, so the log is
enough to roll back from after a crash at any moment.
"""

from __future__ import annotations

import errno
import json
import os
import stat
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

from samebits.files.contents import Contents

LOG = "log"
#: What may stand at a path. CACHE is for one that the trial may fill as it likes.
ABSENT, FILE, FOLDER, LINK, SPECIAL, CACHE = "absent", "file", "folder", "link", "special", "cache"
#: What a trial may do to a path.
CREATE, MAKE_FOLDER, MAKE_LINK, REMOVE, ARRIVE = "create", "make folder", "make link", "remove", "arrive"
WRITE, APPEND, TRUNCATE, FILL, UNSEEN, DETAILS = "write", "append", "truncate", "fill", "unseen", "details"
#: The journal has given the file a second name, so that it outlives its removal.
HOLD = "hold"
#: The rollback has taken the appended bytes out, which it must not do twice.
CLOSED_UP = "closed up"
#: From now on any file that the trial opens may be written unseen.
ALL_UNSEEN = "all unseen"

#: Opening a file with any of these may change it.
WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_MOST_FILES_AT_A_PATH = 8


class Entry(NamedTuple):
    """What stood at a path before the trial changed it. A later one follows a change by another program."""

    path: str
    kind: str
    #: The name of a file's copy in the journal, the target of a link, or the cache.
    saved: str = ""
    mode: int = 0
    modified: int = 0
    owner: int = -1
    group: int = -1
    inode: int = 0
    device: int = 0


class Change(NamedTuple):
    """Something that the trial is about to do to a path."""

    action: str
    path: str
    inode: int = 0
    #: The bytes that are written (as Latin-1), the target of a link, or the path that something comes from.
    text: str = ""
    start: int = 0
    size: int = 0
    thread: int = 0


def kind_of(status: os.stat_result | None) -> str:
    """What a path is, given its `status_of`."""
    if status is None:
        return ABSENT
    return {stat.S_IFREG: FILE, stat.S_IFDIR: FOLDER, stat.S_IFLNK: LINK}.get(stat.S_IFMT(status.st_mode), SPECIAL)


def status_of(path: str) -> os.stat_result | None:
    """None also if a link has taken the place of one of its folders, since the path then leads somewhere else."""
    try:
        return os.lstat(path) if os.path.realpath(parent := os.path.dirname(path)) == parent else None
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
            return None
        raise


@dataclass
class PathHistory:
    """One path."""

    found: Entry
    #: That of the file that was found, and its second name if it has been given one.
    original: Contents | None = None
    held: str | None = None
    #: What the trial may have put here. An attempt may have failed, so none of them rules out another.
    files: list[Contents] = field(default_factory=list)
    links: set[str] = field(default_factory=set)
    has_folder: bool = False
    is_removed: bool = False
    has_new_details: bool = False
    #: Whether another program changed the path between two of the trial's changes.
    is_shared: bool = False
    #: Earlier finds that the trial had changed by the time that another program did too.
    conflicts: list[Entry] = field(default_factory=list)

    @property
    def is_replaced(self) -> bool:
        """Whether the trial has tried to remove what it found, or to put something else here."""
        return self.is_removed or self.has_folder or bool(self.links or self.files)

    @property
    def is_changed(self) -> bool:
        """Whether the trial has replaced it or written to it."""
        return self.is_replaced or (self.original is not None and self.original.is_changed)

    @property
    def candidates(self) -> list[Contents]:
        """The files that may stand here, the latest first."""
        return [*reversed(self.files), *filter(None, [self.original])]

    def file(self, inode: int) -> Contents | None:
        """The one that stands here now. Not every file system keeps a file's number."""
        return next((each for each in self.candidates if each.inode in (0, inode)), next(iter(self.candidates), None))

    def is_original(self, status: os.stat_result) -> bool:
        """Whether this is the very file that was found. A new one may have been given its number."""
        return (
            kind_of(status) == FILE and status.st_ino == self.found.inode and self.file(status.st_ino) is self.original
        )

    def is_explained(self, start: int = 0, end: int | None = None) -> bool:
        """Whether what stands here is as it was found, or the work of the trial alone."""
        found = self.found
        kind = kind_of(status_of(found.path))
        if kind == FILE:
            with open(found.path, "rb", buffering=0) as file:
                return any(each.explains(file.fileno(), start, end) for each in self.candidates)
        if kind == LINK:
            target = os.readlink(found.path)
            return target in self.links or (found.kind, found.saved) == (LINK, target)
        return kind == found.kind or (self.is_removed if kind == ABSENT else kind == FOLDER and self.has_folder)


class History:
    """Every path that a trial has touched."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.paths: dict[str, PathHistory] = {}
        #: The paths that the trial has added to a cache, each with that cache.
        self.cached: dict[str, str] = {}
        self.is_all_unseen = False
        #: How much of the log has been read.
        self.length = 0
        self._by_inode: dict[tuple[int, int], PathHistory] = {}

    def catch_up(self, log: BinaryIO) -> None:
        """Read the whole lines that are new."""
        log.seek(self.length)
        for line in log:
            if not line.endswith(b"\n") or line.startswith(b"\0"):  # A power cut can leave either.
                break
            self.length += len(line)
            fields: list[Any] = json.loads(line)
            self.add(Entry(*fields) if os.path.isabs(fields[0]) else Change(*fields))

    def other_name(self, status: os.stat_result) -> PathHistory | None:
        """The path under which this file was found before."""
        return self._by_inode.get((status.st_dev, status.st_ino))

    def add(self, record: Entry | Change) -> None:
        """Take in one line of the log."""
        if isinstance(record, Entry):
            self._add_entry(record)
        elif record.action == ALL_UNSEEN:
            self.is_all_unseen = True
            for history in self.paths.values():
                for file in history.candidates:
                    file.mark_unseen()
        else:
            self._add_change(record, self.paths[record.path])

    def _add_entry(self, entry: Entry) -> None:
        if entry.kind == CACHE:
            self.cached[entry.path] = entry.saved
            return
        history = PathHistory(entry)
        if earlier := self.paths.get(entry.path):
            history.conflicts, history.is_shared = earlier.conflicts, True
            is_separable = all(each.is_only_appended_to or not each.is_changed for each in earlier.candidates)
            if earlier.is_changed and (earlier.is_removed or earlier.links or not is_separable):
                history.conflicts.append(earlier.found)
        if entry.kind == FILE:
            other = self._by_inode.get((entry.device, entry.inode))
            if other is not None and other.found.saved == entry.saved:
                history.original = other.original
            else:
                history.original = Contents(entry.inode, [os.path.join(self.folder, entry.saved)])
                self._by_inode[entry.device, entry.inode] = history
        self.paths[entry.path] = history

    def _add_change(self, change: Change, history: PathHistory) -> None:
        action = change.action
        if action == CREATE:
            history.files.append(Contents())
        elif action == ARRIVE:
            history.files.append(self.paths[change.text].file(change.inode) or Contents())
            history.files[-1].inode = change.inode
        elif action == MAKE_FOLDER:
            history.has_folder = True
        elif action == MAKE_LINK:
            history.links.add(change.text)
        elif action == REMOVE:
            history.is_removed = True
        elif action == HOLD:
            history.held = os.path.join(self.folder, change.text)
        elif action == DETAILS and not change.inode:
            history.has_new_details = True
        elif file := history.file(change.inode):
            _change_file(change, file)
        del history.files[:-_MOST_FILES_AT_A_PATH]


def _change_file(change: Change, file: Contents) -> None:
    file.inode = file.inode or change.inode
    if change.action == WRITE:
        file.write(change.start, change.size, change.text.encode("latin-1"), change.thread)
    elif change.action == APPEND:
        file.append(change.start, change.text.encode("latin-1"))
    elif change.action == TRUNCATE:
        file.truncate()
    elif change.action == UNSEEN:
        file.mark_unseen()
    elif change.action == FILL:
        file.copies.append(change.text)
        file.is_rewritten |= bool(change.size)
    elif change.action == CLOSED_UP:
        file.appended.clear()
    elif change.action == DETAILS:
        file.has_new_details = True
