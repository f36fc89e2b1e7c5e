"""Undoes what a journal lists, and leaves what other programs did meanwhile."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import stat
from collections.abc import Callable
from dataclasses import dataclass, field

from samebits.files import others, restoring
from samebits.files.caches import shown
from samebits.files.contents import Contents
from samebits.files.history import (
    ABSENT,
    CLOSED_UP,
    FILE,
    FOLDER,
    LINK,
    LOG,
    SPECIAL,
    UNSEEN,
    Change,
    Entry,
    PathHistory,
    kind_of,
    status_of,
)
from samebits.files.journal import Journal
from samebits.files.keeping import Keep
from samebits.files.replacing import discard

#: An SQLite database and these files beside it make sense only together.
_DATABASE_PART = re.compile(r"-(wal|shm|journal)$")


@dataclass
class Rollback:
    #: Each changed path and the copy of what the trial left there (None: it deleted the path).
    changes: dict[str, str | None] = field(default_factory=dict)
    #: Files that the trial wrote anew with the bytes that they had.
    rewritten: list[str] = field(default_factory=list)
    caches: list[str] = field(default_factory=list)
    #: A sentence for each path that is not as the trial found it, because of another program.
    notes: list[str] = field(default_factory=list)
    #: Files that were restored although the trial's changes in them could not be told from anybody else's.
    doubtful: list[str] = field(default_factory=list)
    #: What could not be restored. The journal stays on disk if there is any.
    errors: list[str] = field(default_factory=list)


def roll_back(journal: Journal, keep: Keep, *, ended: float | None = None) -> Rollback:
    """Undo the trial's changes, then remove the journal. Safe to repeat after an interruption.

    `ended` is given for a trial that ended long ago. A file that is newer than that is not the trial's.
    """
    log = os.path.join(journal.folder, LOG)
    if not os.path.exists(log):
        return Rollback()
    with journal.locked():
        outcome = _Undoing(journal, keep, ended).run()
        if not outcome.errors:
            os.unlink(log)
    if not outcome.errors:
        journal.reservations.release(journal.history.paths)
        journal.reservations.close()
        shutil.rmtree(journal.folder, ignore_errors=True)
    keep.make_room_if_full()
    if keep.has_dropped:
        outcome.changes = {path: copy for path, copy in outcome.changes.items() if not copy or os.path.lexists(copy)}
        outcome.notes.append(f"there was no room in {keep.folder} for the files that the run itself wrote")
    return outcome


class _Undoing:
    def __init__(self, journal: Journal, keep: Keep, ended: float | None) -> None:
        self._journal, self._keep, self._ended = journal, keep, ended
        self._paths = journal.history.paths
        self._outcome = Rollback(caches=sorted(set(journal.history.cached.values())))
        #: The paths that stay as they are, and those at which something of the trial's was taken away.
        self._left: set[str] = set()
        self._cleared: set[str] = set()
        self._shared_folders: list[str] = []

    def run(self) -> Rollback:
        shallow_first = sorted(self._paths.values(), key=lambda history: history.found.path.count(os.sep))
        self._each(shallow_first, self._open_up)
        self._leave_shared_databases()
        self._each(shallow_first[::-1], self._clear)
        self._each(shallow_first, self._put_back)
        self._each(shallow_first[::-1], self._finish)
        outcome = self._outcome
        outcome.changes = {path: copy for path, copy in outcome.changes.items() if self._is_topmost(path)}
        for folder in self._shared_folders:
            if os.path.dirname(folder) not in self._shared_folders:
                self._note(folder, "was made by the run, and stays because it holds files that are not the run's")
        return outcome

    def _each(self, histories: list[PathHistory], action: Callable[[PathHistory], None]) -> None:
        for history in histories:
            try:
                action(history)
            except OSError as error:
                found = history.found
                copy = f" (the original is {self._copy_of(found)})" if found.kind == FILE else ""
                self._outcome.errors.append(f"{found.path}: {error.strerror or error}{copy}")

    def _open_up(self, history: PathHistory) -> None:
        """The trial may have taken away the permissions that undoing needs."""
        path = history.found.path
        status = status_of(path)
        if status is None or kind_of(status) not in (FILE, FOLDER):
            return
        is_folder = kind_of(status) == FOLDER
        if is_folder:
            is_affected = history.has_new_details or history.has_folder
        else:
            is_affected = any(file.is_changed or file.has_new_details for file in history.candidates)
        if is_affected and not os.access(path, os.R_OK | os.W_OK | (os.X_OK if is_folder else 0)):
            with contextlib.suppress(PermissionError):
                os.chmod(path, status.st_mode | (stat.S_IRWXU if is_folder else stat.S_IRUSR | stat.S_IWUSR))
                history.has_new_details = True

    def _leave_shared_databases(self) -> None:
        databases: dict[str, list[PathHistory]] = {}
        for path, history in self._paths.items():
            if _DATABASE_PART.search(path):
                databases.setdefault(_DATABASE_PART.sub("", path), []).append(history)
        for path, parts in databases.items():
            whole = [*parts, *filter(None, [self._paths.get(path)])]
            with contextlib.suppress(OSError):
                is_shared = any(part.is_shared for part in parts) or any(each.conflicts for each in whole)
                if is_shared or not all(map(self._is_trials, whole)) or _is_locked(path):
                    self._left |= {each.found.path for each in whole}

    def _is_trials(self, history: PathHistory) -> bool:
        status = status_of(history.found.path)
        if self._ended is not None and status and kind_of(status) == FILE and status.st_mtime > self._ended:
            return False
        return history.is_explained()

    def _clear(self, history: PathHistory) -> None:
        """Take away what the trial has put in place of the original."""
        found, path = history.found, history.found.path
        status = status_of(path)
        kind = kind_of(status)
        if path in self._left or not history.is_replaced or kind == SPECIAL:
            return
        if status is None:
            if found.kind != ABSENT and history.is_removed:
                self._outcome.changes[path] = None
        elif kind == FOLDER:
            if found.kind != FOLDER and history.has_folder:
                self._clear_folder(path)
        elif kind == LINK:
            if os.readlink(path) in history.links and (found.kind, found.saved) != (LINK, os.readlink(path)):
                self._take_away(history)
        elif not history.is_original(status):
            file = history.file(status.st_ino)
            if self._is_trials(history) and not others.is_being_written(path):
                self._take_away(history, file)
            elif file is not None and file.is_only_appended_to:
                is_closed_up = self._close_up(path, file)
                if is_closed_up and found.kind == ABSENT:
                    history.files.clear()  # Nothing of the trial's is left here.

    def _clear_folder(self, path: str) -> None:
        for name in os.listdir(path):
            inner = os.path.join(path, name)
            if kind_of(status_of(inner)) == SPECIAL:  # A socket or a pipe, which no guard sees being made.
                os.unlink(inner)
            elif name == "__pycache__" and inner not in self._paths:
                shutil.rmtree(inner, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.makedirs(place := self._keep.place(path), exist_ok=True)
            self._outcome.changes[path] = place
        try:
            os.rmdir(path)
            self._cleared.add(path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            if not any(cache.startswith(path + os.sep) for cache in self._outcome.caches):
                self._shared_folders.append(path)

    def _take_away(self, history: PathHistory, file: Contents | None = None) -> None:
        path = history.found.path
        if file is not None and history.found.kind == FILE and restoring.is_equal(path, self._copy_of(history.found)):
            self._outcome.rewritten.append(path)
        else:
            self._keep_own(path, file, move=True)
        discard(path, FileNotFoundError)
        self._cleared.add(path)

    def _keep_own(self, path: str, file: Contents | None, *, move: bool = False) -> None:
        if path in self._cleared:  # The trial had removed it, but it may have a name beside this one and the journal's.
            if os.stat(path).st_nlink > 2:
                self._keep.own(path, inside="_removed")
            return
        if (copy := self._keep.own(path, move=move)) is None:
            return
        self._outcome.changes[path] = copy
        if file is not None and file.is_only_appended_to and (file is self._paths[path].original or not file.copies):
            appended = self._journal.appended_part(copy)
            with contextlib.suppress(OSError), open(copy, "rb") as whole, open(appended, "wb") as part:
                for start, end in file.find_appended(whole.fileno()):
                    part.write(os.pread(whole.fileno(), end - start, start))

    def _put_back(self, history: PathHistory) -> None:
        found, path = history.found, history.found.path
        status, is_original = status_of(path), False
        if path in self._left:
            pass
        elif status is not None:
            is_original = history.is_original(status)
        elif found.kind != ABSENT and (history.is_removed or path in self._cleared):
            self._cleared.add(path)
            is_original = self._bring_back(history)
        if is_original and history.original and (history.original.is_changed or history.original.has_new_details):
            self._restore(history, history.original)
        for entry in history.conflicts:
            self._keep_version(entry, history)

    def _bring_back(self, history: PathHistory) -> bool:
        """Returns whether it is the very file again, which the trial may have changed before it removed it."""
        found, parent = history.found, os.path.dirname(history.found.path)
        if os.path.realpath(parent) != parent:
            return False
        try:
            os.makedirs(parent, exist_ok=True)
        except (FileExistsError, NotADirectoryError):  # Another program has put a file there.
            return False
        if found.kind == FOLDER:
            os.mkdir(found.path)
        elif found.kind == LINK:
            os.symlink(found.saved, found.path)
        elif history.held is not None and os.path.exists(history.held):
            os.link(history.held, found.path)
            return True
        else:
            restoring.replace(found, self._copy_of(found), self._keep.make_room)
        return False

    def _restore(self, history: PathHistory, file: Contents) -> None:
        """In place, which keeps the file's other names, its attributes and the descriptors that others have of it."""
        found, path = history.found, history.found.path
        if restoring.is_equal(path, self._copy_of(found)):
            if file.is_changed and os.stat(path).st_mtime_ns != found.modified and path not in self._cleared:
                self._outcome.rewritten.append(path)
            return restoring.set_details(path, found, mode=file.has_new_details or history.has_new_details)
        if file.is_only_appended_to:
            if self._close_up(path, file) and restoring.is_equal(path, self._copy_of(found)):
                restoring.set_details(path, found, mode=False)
        elif file.is_changed and (os.path.getsize(path) or not others.is_being_written(path)):
            if not self._is_trials(history) or _is_locked(path):
                return None
            self._keep_own(path, file)
            if file.is_unseen and not file.is_truncated and path not in self._cleared:
                self._outcome.doubtful.append(path)
            with contextlib.suppress(OSError):  # If we are killed now, the mixture has to pass for the trial's.
                self._journal.record(Change(UNSEEN, path, found.inode))
            try:
                restoring.overwrite(path, self._copy_of(found))
            except OSError:
                restoring.replace(found, self._copy_of(found), self._keep.make_room)
            restoring.set_details(path, found, mode=False)
        if file.has_new_details or history.has_new_details:
            with contextlib.suppress(PermissionError):
                os.chmod(path, found.mode)
        return None

    def _close_up(self, path: str, file: Contents) -> bool:
        """Take the trial's lines out from among those of others. Returns whether it could."""
        self._keep_own(path, file)
        with open(path, "r+b", buffering=0) as opened:
            descriptor = opened.fileno()
            if others.is_locked(descriptor) or not others.wait_for_quiet(descriptor):
                return False
            is_whole = file.explains(descriptor) or len(file.find_appended(descriptor)) == len(file.appended)
            file.remove_appended(descriptor)
            with contextlib.suppress(OSError):
                self._journal.record(Change(CLOSED_UP, path, file.inode))
            file.appended.clear()
        if not is_whole:
            self._paths[path].conflicts.append(self._paths[path].found)
        return True

    def _finish(self, history: PathHistory) -> None:
        """Say what became of each path that is not as it was found, and keep the original."""
        found, path = history.found, history.found.path
        kind = kind_of(status_of(path))
        if found.kind == kind == FOLDER:
            if history.has_new_details or history.is_removed:
                restoring.set_details(path, found)
        elif path in self._left:
            if not history.conflicts:
                self._keep_version(found, history)
        elif found.kind in (ABSENT, FOLDER):
            if kind in (FILE, LINK) and history.is_changed:
                self._note(path, "was written by the run and by another program, and is left as it is")
        elif found.kind == LINK:
            if history.is_changed and (kind != LINK or os.readlink(path) != found.saved):
                self._keep_version(found, history)
        elif found not in history.conflicts and (kind != FILE or not restoring.is_equal(path, self._copy_of(found))):
            self._keep_version(found, history)

    def _keep_version(self, entry: Entry, history: PathHistory) -> None:
        if entry.path in self._left:
            what = "is a database that another program used during the run, so it stays, with any change by the run"
        elif entry is history.found and not history.is_changed and entry not in history.conflicts:
            what = "was changed by another program during the run, and that change stays"
        else:
            what = "was changed by the run and by another program, whose version stays and may hold the run's change"
        if entry.kind == FILE and os.path.exists(self._copy_of(entry)):
            what += f"; the earlier version is {self._keep.version(entry.path, self._copy_of(entry))}"
        elif entry.kind == LINK:
            what += f"; it was a link to {entry.saved}"
        if not (entry.path in self._left and _DATABASE_PART.search(entry.path)):
            self._note(entry.path, what)

    def _note(self, path: str, what: str) -> None:
        self._outcome.notes.append(f"{shown(path, self._keep.project)} {what}")

    def _copy_of(self, entry: Entry) -> str:
        return os.path.join(self._journal.folder, entry.saved)

    def _is_topmost(self, path: str) -> bool:
        while path != (path := os.path.dirname(path)):
            if path in self._outcome.changes:
                return False
        return True


def _is_locked(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as file:
        return others.is_locked(file.fileno())
    return False
