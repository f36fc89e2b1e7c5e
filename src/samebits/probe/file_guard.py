"""Sees to it that this process's changes to files are guarded: by a supervisor, or failing that from inside Python."""

from __future__ import annotations

import _thread
import contextlib
import fcntl
import functools
import io
import os
import stat
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from samebits import variables
from samebits.files import supervisors
from samebits.files.history import DETAILS, TRUNCATE, UNSEEN, WRITING_FLAGS
from samebits.runtime import sites
from samebits.runtime.imports import when_imported, wrap_on_import
from samebits.runtime.patching import before, replace, wrap

if TYPE_CHECKING:
    from samebits.files.journal import Journal

_fileno = io.FileIO.fileno
#: What SQLite's authorizer calls pragma, read, select, transaction, function, savepoint and recursion.
_PRAGMA, _READING = 19, (19, 20, 21, 22, 31, 32, 33)
_WRITING_PRAGMAS = ("journal_mode", "user_version", "application_id", "auto_vacuum", "wal_checkpoint", "optimize")


def insist_on_guard(trial: str) -> None:
    """Call this first. A process that no supervisor has started is started again by one, and does not return."""
    if supervisors.is_over(trial):
        _refuse(
            f"the check that started this process is over, or its folder {trial} cannot be reached from here; "
            "on a cluster, set SAMEBITS_HOME to a shared folder"
        )
    try:
        if not supervisors.is_supervised(trial, os.getpid()):
            os.execv(sys.executable, supervisors.command("task_supervisor", sys.executable, *sys.orig_argv[1:]))
        if os.environ.get(variables.GUARD_IN_PYTHON):
            from samebits.files.journal import Journal

            _Guard(Journal(os.path.join(trial, "journal"), home=os.environ[variables.HOME])).install()
    except Exception as error:  # Any other part of the probe may step aside, but not this one.
        _refuse(f"cannot guard the files of this process: {error!r}")


def _refuse(why: str) -> NoReturn:
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"samebits: {why}\n"))
    os._exit(2)


class _Guard:
    """Follows the writes of file objects. Once the program has a bare descriptor, native code may write through it."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._busy = _thread._local()

    def install(self) -> None:
        sys.addaudithook(self._audit)
        wrap(io.FileIO, "write", before(lambda file, data: self._tell(self._write, _fileno(file), data)))
        wrap(io.FileIO, "truncate", before(lambda file, *_: self._tell(self._change, _fileno(file), TRUNCATE)))
        wrap(io.FileIO, "fileno", before(lambda file: self._tell(self._give_descriptor, _fileno(file))))
        wrap(os, "write", before(lambda descriptor, data: self._tell(self._write, descriptor, data)))
        for name in ("dup", "dup2"):  # As `ndarray.tofile` does.
            wrap(os, name, before(lambda *args, **kwargs: self._tell(self._hand_over, *args[:1])))
        when_imported("subprocess", self._guard_subprocess)
        when_imported("torch", self._guard_torch)
        wrap_on_import("safetensors", "serialize_file", self._save_natively)
        when_imported("sqlite3", self._guard_sqlite)

    def _tell(self, action: Callable[..., object], *arguments: Any) -> None:
        if not getattr(self._busy, "now", False):  # The journal has files of its own to write.
            self._busy.now = True
            try:
                action(*arguments)
            finally:
                self._busy.now = False

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event.startswith("os.") or (event == "open" and arguments[2] & WRITING_FLAGS):
            self._tell(self._event, event, arguments)

    def _event(self, event: str, arguments: tuple[Any, ...]) -> None:
        journal = self._journal

        def path(name_at: int, folder_at: int | None = None) -> str:
            return _absolute(arguments[name_at], None if folder_at is None else arguments[folder_at])

        if event == "open" and not isinstance(arguments[0], int):
            self._busy.opening = _instruction()
            journal.open(path(0), arguments[2], unseen=arguments[1] is None and not arguments[2] & os.O_APPEND)
        elif event == "os.truncate":
            journal.change(TRUNCATE, path(0))
        elif event in ("os.chmod", "os.utime"):
            journal.change(DETAILS, path(0, -1))
        elif event == "os.mkdir":
            journal.make_folder(path(0, 2))
        elif event in ("os.remove", "os.rmdir"):
            journal.remove(path(0, 1))
        elif event in ("os.rename", "os.link"):
            journal.move(path(0, 2), path(1, 3), keeps_source=event == "os.link")
        elif event == "os.symlink":
            journal.make_link(path(1, 2), os.fsdecode(arguments[0]))

    def _write(self, descriptor: int, data: Any) -> None:
        try:
            status, size = os.fstat(descriptor), memoryview(data).nbytes
            appends = _flags(descriptor) & os.O_APPEND
            start = None if appends else os.lseek(descriptor, 0, os.SEEK_CUR)
        except (OSError, TypeError):  # A pipe, or a mistake that the call itself will report.
            return
        if stat.S_ISREG(status.st_mode) and status.st_nlink:
            path, thread = _absolute(descriptor).removesuffix(" (deleted)"), _thread.get_native_id()
            self._journal.write(path, status.st_ino, start, size, lambda most: _start_of(data, most), thread)

    def _change(self, descriptor: int, action: str) -> None:
        if _flags(descriptor) & (os.O_WRONLY | os.O_RDWR):
            self._journal.change(action, _absolute(descriptor))

    def _give_descriptor(self, descriptor: int) -> None:
        # In Python 3.10, `open` itself asks for it. And that of a log is mostly wanted to lock it.
        is_opening = sys.version_info < (3, 11) and vars(self._busy).pop("opening", None) == _instruction()
        if not (is_opening or _flags(descriptor) & os.O_APPEND):
            self._change(descriptor, UNSEEN)

    def _hand_over(self, *descriptors: Any) -> None:
        """Native code or another program gets these, so not even an append will be seen."""
        for each in descriptors:
            with contextlib.suppress(AttributeError, TypeError, ValueError):
                self._change(each if isinstance(each, int) else each.fileno(), UNSEEN)

    def _save_natively(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        path = _absolute(args[1] if len(args) > 1 else kwargs.get("filename"))
        self._tell(self._journal.replace_unseen, path)
        result = original(*args, **kwargs)
        self._tell(self._journal.change, UNSEEN, path)  # Now it is known which file that is.
        return result

    def _guard_subprocess(self, module: Any) -> None:
        def start(*_: Any, stdout: Any = None, stderr: Any = None, **__: Any) -> None:
            self._tell(self._hand_over, stdout, stderr)

        wrap(module.Popen, "__init__", before(start))

    def _guard_torch(self, _: object) -> None:
        from samebits import torch_internals

        wrap(*torch_internals.native_file_writer(), self._save_natively)

    def _guard_sqlite(self, module: Any) -> None:
        connect = module.connect

        @functools.wraps(connect)
        def guarded(database: Any, *args: Any, **kwargs: Any) -> Any:
            name = os.fsdecode(database)
            if name.startswith("file:"):
                from urllib.parse import unquote, urlsplit

                name = "" if "mode=memory" in name or "mode=ro" in name else unquote(urlsplit(name).path)
            if name in ("", ":memory:"):
                return connect(database, *args, **kwargs)
            path = os.path.realpath(name)
            self._tell(self._journal.open, path, os.O_RDWR | os.O_CREAT)
            for suffix in ("-wal", "-shm"):  # Even a reader makes these, and writes to the second.
                if not os.path.exists(path + suffix):
                    self._tell(
                        functools.partial(self._journal.open, path + suffix, os.O_CREAT, unseen=suffix == "-shm")
                    )
            connection = connect(database, *args, **kwargs)
            connection.set_authorizer(functools.partial(self._authorize, path, []))
            return connection

        replace(module, "connect", guarded)
        replace(module.dbapi2, "connect", guarded)

    def _authorize(self, path: str, told: list[bool], action: int, first: str | None, *_: object) -> int:
        """SQLite asks before it compiles a statement. If this raises, it refuses the statement."""
        if not told and (action not in _READING or (action == _PRAGMA and str(first).lower() in _WRITING_PRAGMAS)):
            for suffix in ("", "-journal", "-wal", "-shm"):
                self._tell(functools.partial(self._journal.open, path + suffix, os.O_CREAT, unseen=True))
            told.append(True)
        return 0


def _instruction() -> object:
    """Where the program is, to the very call."""
    frame = sites.caller()
    return frame and (frame.f_code, frame.f_lasti)


def _flags(descriptor: int) -> int:
    with contextlib.suppress(OSError):  # As the call itself will say.
        return fcntl.fcntl(descriptor, fcntl.F_GETFL)
    return 0


def _start_of(data: Any, size: int) -> bytes:
    return memoryview(data).cast("B")[:size].tobytes()


def _absolute(name: Any, folder: int | None = None) -> str:
    """Of a path or a descriptor. What is neither gives a path that the journal ignores."""
    with contextlib.suppress(OSError, TypeError):
        if isinstance(name, int):
            return _path_of(name)
        if "\0" not in (name := os.fsdecode(name)):
            base = os.sep if os.path.isabs(name) else os.getcwd() if folder is None or folder < 0 else _path_of(folder)
            return os.path.join(base, name)
    return os.devnull


def _path_of(descriptor: int) -> str:
    if request := getattr(fcntl, "F_GETPATH", None):
        return os.fsdecode(fcntl.fcntl(descriptor, request, bytes(1024)).partition(b"\0")[0])
    return os.readlink(f"/proc/self/fd/{descriptor}")
