"""Copies each path aside before a trial first changes it.

The journal is a folder: `log` has one JSON entry a line, written after its copy is complete and before the change goes
ahead, so it is enough to roll back from after a crash at any moment. Several processes may share one journal.
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import stat
from typing import NamedTuple

from samebits.files.caches import cache_of, is_within

ABSENT, FILE, FOLDER, LINK, CACHE = "absent", "file", "folder", "link", "cache"


class Entry(NamedTuple):
    path: str
    #: What stood at the path before the trial.
    kind: str
    #: The copy of a file, or the target of a link.
    saved: str = ""
    mode: int = 0
    modified: int = 0
    owner: int = -1
    group: int = -1
    inode: int = 0


def read_entries(folder: str, offset: int = 0) -> tuple[list[Entry], int]:
    try:
        with open(os.path.join(folder, "log"), "rb") as log:
            log.seek(offset)
            lines = [line for line in log if line.endswith(b"\n")]
    except FileNotFoundError:
        return [], offset
    return [Entry(*json.loads(line)) for line in lines], offset + sum(map(len, lines))


def _is_system_path(path: str) -> bool:
    if path.startswith("/dev/shm/"):
        return path.startswith("/dev/shm/torch_")  # A DataLoader makes and removes one for every batch.
    return path.startswith(("/dev/", "/proc/", "/sys/"))


class Journal:
    def __init__(self, folder: str, *, ours: str) -> None:
        """`ours` is samebits's own folder, which needs no protection."""
        self.folder = folder
        self._ours = ours
        self._kinds: dict[str, str] = {}
        self._offset = 0

    def protect(self, path: str, *, follow: bool = True, tree: bool = False) -> None:
        """Call this before changing the absolute `path`. If it raises OSError, the change must not go ahead.

        `follow` is for changes made through a symbolic link rather than to it, `tree` for a folder that moves whole.
        """
        if _is_system_path(path):
            return
        parent, name = os.path.split(path.rstrip(os.sep))
        whole = follow or name in ("", ".", "..")
        path = os.path.realpath(path) if whole else os.path.join(os.path.realpath(parent), name)
        if _is_system_path(path) or is_within(path, self._ours):
            return
        cache = cache_of(path)
        if cache in self._kinds or (path in self._kinds and not tree):
            return
        with open(os.path.join(self.folder, "log"), "ab", buffering=0) as log:
            fcntl.flock(log, fcntl.LOCK_EX)
            entries, self._offset = read_entries(self.folder, self._offset)
            self._kinds.update((entry.path, entry.kind) for entry in entries)
            for each in [cache] if cache else self._paths(path, tree):
                if each not in self._kinds and (entry := Entry(each, CACHE) if cache else self._save(each)):
                    line = json.dumps(entry).encode() + b"\n"
                    if log.write(line) != len(line):
                        log.truncate(self._offset)
                        raise OSError(28, "No space left for the journal", self.folder)
                    self._offset += len(line)
                    self._kinds[each] = entry.kind

    def _paths(self, path: str, tree: bool) -> list[str]:
        folder = path
        while folder != os.sep:
            if self._kinds.get(folder, FOLDER) != FOLDER:  # Whatever stands below it now is the trial's.
                return []
            folder = os.path.dirname(folder)
        paths = [path]
        if tree and not os.path.islink(path):
            for parent, folders, files in os.walk(path):
                folders[:] = [name for name in folders if self._kinds.get(os.path.join(parent, name), FOLDER) == FOLDER]
                paths += [os.path.join(parent, name) for name in folders + files]
        return paths

    def _save(self, path: str) -> Entry | None:
        try:
            status = os.lstat(path)
        except FileNotFoundError:
            return Entry(path, ABSENT) if os.path.isdir(os.path.dirname(path)) else None
        except OSError:  # The trial cannot reach it either.
            return None
        if stat.S_ISLNK(status.st_mode):
            return Entry(path, LINK, os.readlink(path))
        details = stat.S_IMODE(status.st_mode), status.st_mtime_ns, status.st_uid, status.st_gid, status.st_ino
        if stat.S_ISDIR(status.st_mode):
            return Entry(path, FOLDER, "", *details)
        if not stat.S_ISREG(status.st_mode):
            return None
        copy = f"{len(self._kinds)}.saved"
        shutil.copyfile(path, os.path.join(self.folder, copy))
        return Entry(path, FILE, copy, *details)
