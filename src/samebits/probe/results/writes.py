"""Notes who writes each file. The files themselves are kept by the supervisor, and compared after the run."""

from __future__ import annotations

import os
import threading
from types import FrameType
from typing import Any

from samebits.files.caches import is_cache
from samebits.recording.facts import Wrote
from samebits.recording.model import BACKGROUND
from samebits.runtime import sites
from samebits.runtime.imports import wrap_on_import
from samebits.runtime.patching import before, on_audit
from samebits.runtime.session import Session

#: The modules through which the user's code opens a file as if by itself.
_OPENERS = ("pathlib", "pathlib._local", "logging", "shutil", "codecs", "gzip", "bz2", "lzma", "zipfile", "tarfile")


class Writes:
    """Those of one process."""

    def __init__(self, session: Session) -> None:
        self._session = session
        #: What each background thread has written since the last step, and the threads that a step has outlasted.
        self._since_step: dict[threading.Thread, list[Wrote]] = {}
        self._monitors: set[int | None] = set()
        self._started: list[threading.Thread] = []
        on_audit({"open", "os.rename", "sqlite3.connect"}, self._audit)
        wrap_on_import("logging", "FileHandler.emit", before(self._log))
        wrap_on_import("tensorboard.summary.writer.event_file_writer", "EventFileWriter.add_event", before(self._event))
        session.in_new_thread.append(self._start_thread)
        session.after_step.append(self._end_step)

    def add(self, path: Any, frame: FrameType | None, *, is_log: bool = False, appends: bool = False) -> None:
        """The code of `frame` writes to this path, if it is one."""
        session, lane = self._session, self._session.lane
        if frame is None or not isinstance(path, str | bytes | os.PathLike) or "\0" in (path := os.fsdecode(path)):
            return
        try:
            path = os.path.realpath(path)
        except FileNotFoundError:  # The working folder is gone.
            return
        if is_cache(path) or path.startswith(f"{session.folder}{os.sep}"):
            return
        site, route = sites.trace_back()
        library = None if sites.owner(frame) == sites.USER else sites.library_called(frame)
        thread = threading.current_thread()
        is_aside = lane.role == BACKGROUND and not session.plan.observe.background
        is_monitor = is_aside and thread.ident in self._monitors
        site = None if route == sites.THROUGH_IMPORT else site
        wrote = Wrote(path, lane.name, site, library, is_log, is_monitor, appends, not session.main.step)
        if session.first_time(wrote):
            session.report(wrote)
            if is_aside and not is_monitor:
                self._since_step.setdefault(thread, []).append(wrote)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or arguments[2] & os.O_ACCMODE != os.O_RDONLY:
            appends = event == "open" and not arguments[2] & (os.O_TRUNC | os.O_EXCL)
            self.add(arguments[event == "os.rename"], sites.caller(*_OPENERS), appends=appends)

    def _log(self, handler: Any, *_: object, **__: object) -> None:
        lane = self._session.lane
        if lane is not self._session.main or lane.site is not None:
            self.add(handler.baseFilename, sites.caller(*_OPENERS), is_log=True)

    def _event(self, writer: Any, *_: object, **__: object) -> None:
        """TensorBoard's own thread only writes down, in order, what it is handed here."""
        self.add(getattr(writer, "_file_name", None), sites.caller(), is_log=True)

    def _start_thread(self) -> None:
        self._monitors.discard(threading.get_ident())
        self._started = [*filter(threading.Thread.is_alive, self._started), threading.current_thread()]

    def _end_step(self) -> None:
        """A thread that lives while the training goes on sees whatever state it happens upon."""
        if self._started:
            started, self._started = self._started, []
            for thread in filter(threading.Thread.is_alive, started):
                self._monitors.add(thread.ident)
                for wrote in self._since_step.get(thread, []):
                    self._session.report(wrote._replace(is_monitor=True))
            self._since_step.clear()
