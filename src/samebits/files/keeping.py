"""The folders that take what a rollback removes or overwrites, and the versions that lost a conflict."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil

from samebits.files.caches import is_within
from samebits.files.replacing import discard

CONFLICTS = "conflicts"
#: With less room than this, not even the next check could start.
_LEAST_FREE_BYTES = 1 << 20


class Keep:
    """`folder` takes what one trial left, and `conflicts` beside it takes the rest."""

    def __init__(self, folder: str, project: str) -> None:
        self.folder, self.project = folder, project
        self._conflicts = os.path.join(os.path.dirname(folder), CONFLICTS, os.path.basename(folder))
        self._own: list[str] = []
        #: Whether a file that only the trial had written was given up, for lack of room.
        self.has_dropped = False

    def place(self, path: str, folder: str | None = None) -> str:
        """Where the copy of a path goes."""
        inner = os.path.relpath(path, self.project) if is_within(path, self.project) else f"_elsewhere{path}"
        return os.path.join(folder or self.folder, inner)

    def own(self, path: str, *, move: bool = False, inside: str = "") -> str | None:
        """Keep a file or a link that only the trial wrote. Returns the copy, or None if there is no room."""
        place = self.place(path, os.path.join(self.folder, inside))
        try:
            os.makedirs(os.path.dirname(place), exist_ok=True)
            if os.path.lexists(place):  # From a rollback that was interrupted.
                return place
            if move and os.lstat(path).st_nlink == 1:
                with contextlib.suppress(OSError):
                    os.rename(path, place)
            if not os.path.lexists(place):
                shutil.copy2(path, place, follow_symlinks=False)
        except OSError as error:
            discard(place)
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            self.has_dropped = True
            return None
        self._own.append(place)
        return place

    def version(self, path: str, copy: str) -> str:
        """Keep `copy`, which holds what once stood at the path and cannot go back. Raises OSError."""
        place = self.place(path, self._conflicts)
        try:
            os.makedirs(os.path.dirname(place), exist_ok=True)
        except (FileExistsError, NotADirectoryError):  # One of its folders has been a file too.
            place = os.path.join(self._conflicts, os.path.basename(path))
        while os.path.lexists(place):
            place += "~"
        try:
            os.link(copy, place)
        except OSError:
            shutil.copyfile(copy, place)
        return place

    def make_room(self) -> None:
        """Give up what only the trial wrote."""
        while self._own:
            self.has_dropped = True
            discard(self._own.pop())

    def make_room_if_full(self) -> None:
        """Give up what only the trial wrote, if the next check could not start otherwise."""
        if self._own and shutil.disk_usage(self.folder).free < _LEAST_FREE_BYTES:
            self.make_room()
