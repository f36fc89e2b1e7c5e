"""Notes which file holds which save, so that one which is overwritten can be told from one more.

A save is followed through Python's own renaming, copying, truncating and removing, since careful programs write to a
temporary name first. One that goes to memory, as Lightning's do, belongs to the next file written that has its size.
"""

from __future__ import annotations

import _thread
import contextlib
import io
import os
from collections import deque
from collections.abc import Callable
from typing import Any

from samebits.files.caches import is_within
from samebits.probe.sbr.inputs import shown
from samebits.recording.hashing import hash_text
from samebits.recording.sbr.layout import UNFOLLOWED
from samebits.runtime.faults import current_part
from samebits.runtime.patching import on_audit
from samebits.runtime.session import Session

_MOST_NOTES, _MOST_CANDIDATES = 100_000, 8
_NO_FOLDER = (None, -1)


class SavedFiles:
    """What this process has saved, and where that is now."""

    def __init__(self, session: Session, root: str, note: Callable[..., None]) -> None:
        self._session, self._root, self._write_note = session, root, note
        self._notes, self._part, self._is_following = 0, current_part(), False
        #: By real path, the ids of the saves in a file. The second is as it was before the last renaming.
        self._held: dict[str, list[str]] = {}
        self._renamed: dict[str, list[str]] = {}
        #: The id and size of the last save to memory, and the files opened since, each with the step.
        self._in_memory: tuple[str, int] | None = None
        self._candidates: deque[tuple[str, int]] = deque(maxlen=_MOST_CANDIDATES)
        self._thread = _thread._local()
        self._handlers: dict[str, Any] = {
            "open": self._open,
            "os.rename": self._rename,
            "os.link": self._link,
            "os.remove": self._remove,
            "os.truncate": self._truncate,
            "shutil.rmtree": self._remove,
            "shutil.copyfile": self._copy,
        }
        session.after_step.append(self._find_buffer)
        session.at_end.append(self._find_buffer)

    def add(self, save: str | None, destination: Any) -> None:
        """A save has been written to a path or an open file. It has no id if it holds no tensor."""
        if not self._is_following:
            self._is_following = True
            with self._part:
                on_audit(self._handlers, self._audit)
        self._find_buffer()
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):  # It may be any object that writes.
            if isinstance(destination, io.BytesIO):
                self._candidates.clear()
                self._in_memory = (save, destination.tell()) if save else None
                return
            is_path = isinstance(destination, str | bytes | os.PathLike)
            name = destination if is_path else destination.name
            path = _real(f"/dev/fd/{name}" if isinstance(name, int) else name)
            if save and not is_path and path in self._held:  # Had it been opened anew, it would hold nothing.
                self._held[path].append(save)
                self._note(path, [save], self._session.lane.step, adds=True)
            elif save or is_path:
                self._put(path, [save] if save else [])

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if getattr(self._thread, "is_busy", False):
            return
        self._thread.is_busy = True
        try:
            with contextlib.suppress(Exception):  # It would fail the program's own call. A descriptor is no path.
                self._find_buffer()
                self._handlers[event](*arguments)
        finally:
            self._thread.is_busy = False

    def _open(self, name: Any, mode: Any, flags: int) -> None:
        if not flags & (os.O_TRUNC | os.O_EXCL):
            return
        path = _real(name)
        if vars(self._thread).pop("copying_to", None) == path:
            return
        if flags & os.O_TRUNC:
            self._put(path, [])
        if self._in_memory:
            self._candidates.append((path, self._session.lane.step))

    def _truncate(self, name: Any, length: int) -> None:
        if not length:
            self._put(_real(name), [])

    def _rename(self, old_name: Any, new_name: Any, *folders: int | None) -> None:
        old, new = _entry(old_name), _entry(new_name)
        if old == new or not os.path.lexists(old) or any(folder not in _NO_FOLDER for folder in folders):
            return
        self._renamed = self._under(old)
        if not self._renamed:
            self._put(new, [])
        for path, saves in self._renamed.items():
            self._put(new + path.removeprefix(old), saves)
            self._put(path, [])

    def _link(self, old_name: Any, new_name: Any, *folders: int | None) -> None:
        if all(folder in _NO_FOLDER for folder in folders) and not os.path.lexists(new_name):
            self._put(_entry(new_name), self._held.get(_real(old_name), []))

    def _copy(self, old_name: Any, new_name: Any) -> None:
        old, new = _real(old_name), _real(new_name)
        # Between file systems the renaming has failed, and `shutil.move` copies instead.
        self._put(new, self._held.get(old) or self._renamed.pop(old, []))
        self._thread.copying_to = new

    def _remove(self, name: Any, folder: int | None = None) -> None:
        if folder in _NO_FOLDER:
            for path in self._under(_entry(name)):
                self._put(path, [])

    def _under(self, top: str) -> dict[str, list[str]]:
        if os.path.isdir(top):
            return {path: saves for path, saves in list(self._held.items()) if is_within(path, top)}
        return {top: self._held[top]} if top in self._held else {}

    def _find_buffer(self) -> None:
        if (in_memory := self._in_memory) is None:
            return
        for path, step in list(self._candidates):
            with contextlib.suppress(OSError):
                if os.path.getsize(path) == in_memory[1]:
                    self._in_memory = None
                    return self._put(path, [in_memory[0]], step)

    def _put(self, path: str, saves: list[str], step: int | None = None) -> None:
        if saves:
            self._held[path] = list(saves)
        elif self._held.pop(path, None) is None:
            return
        self._note(path, saves, self._session.lane.step if step is None else step, adds=False)

    def _note(self, path: str, saves: list[str], step: int, *, adds: bool) -> None:
        self._notes += 1
        if self._notes > _MOST_NOTES:
            return self._session.cannot_observe(UNFOLLOWED)
        name = shown(path, self._root)
        # Ranks that write to one file or folder do so in any order, so each has its own idea of it.
        file = hash_text(f"{self._session.rank} {name}")
        self._write_note("saved", file=file, path=name, step=step, saves=saves, adds=adds)


def _real(name: Any) -> str:
    return os.path.realpath(os.fsdecode(name))


def _entry(name: Any) -> str:
    """Renaming or removing a link leaves what it points to alone."""
    folder, base = os.path.split(os.path.abspath(os.fsdecode(name)))
    return os.path.join(os.path.realpath(folder), base)
