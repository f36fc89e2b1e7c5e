"""Pauses a trial's system calls that change files until the journal has a copy. Linux 5.5 and later.

A seccomp filter sends those calls, and no others, to a listener in the launching process. That covers native code and
shell commands as well as Python, and never mistakes another program's writes for the trial's.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import platform
import select
import struct
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from samebits.files.journal import Journal

T = TypeVar("T")


class _Call(NamedTuple):
    x86_64: int
    aarch64: int | None
    #: For each path that the call changes, the argument with its folder's descriptor and the one with its name.
    paths: tuple[tuple[int | None, int | None], ...]
    follow: bool = False
    tree: bool = False
    #: The argument with `open` flags, which lets plain reads pass without a pause.
    flags: int | None = None


_CALLS = {
    "open": _Call(2, None, ((None, 0),), follow=True, flags=1),
    "openat": _Call(257, 56, ((0, 1),), follow=True, flags=2),
    "openat2": _Call(437, 437, ((0, 1),), follow=True),
    "creat": _Call(85, None, ((None, 0),), follow=True),
    "truncate": _Call(76, 45, ((None, 0),), follow=True),
    "rename": _Call(82, None, ((None, 0), (None, 1)), tree=True),
    "renameat": _Call(264, 38, ((0, 1), (2, 3)), tree=True),
    "renameat2": _Call(316, 276, ((0, 1), (2, 3)), tree=True),
    "mkdir": _Call(83, None, ((None, 0),)),
    "mkdirat": _Call(258, 34, ((0, 1),)),
    "mknod": _Call(133, None, ((None, 0),)),
    "mknodat": _Call(259, 33, ((0, 1),)),
    "rmdir": _Call(84, None, ((None, 0),)),
    "unlink": _Call(87, None, ((None, 0),)),
    "unlinkat": _Call(263, 35, ((0, 1),)),
    "link": _Call(86, None, ((None, 0), (None, 1))),
    "linkat": _Call(265, 37, ((0, 1), (2, 3))),
    "symlink": _Call(88, None, ((None, 1),)),
    "symlinkat": _Call(266, 36, ((1, 2),)),
    "chmod": _Call(90, None, ((None, 0),), follow=True),
    "fchmod": _Call(91, 52, ((0, None),), follow=True),
    "fchmodat": _Call(268, 53, ((0, 1),), follow=True),
    "fchmodat2": _Call(452, 452, ((0, 1),), follow=True),
    "utimensat": _Call(280, 88, ((0, 1),), follow=True),
}
#: The audit architecture and the number of `seccomp` itself.
_MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_SET_FILTER, _NEW_LISTENER, _WAIT_KILLABLE, _CONTINUE, _NO_NEW_PRIVILEGES = 1, 8, 32, 1, 38
_CURRENT_FOLDER = -100


def _filter(machine: str) -> bytes:
    load, equals, has_bits, answer, allow, notify = 0x20, 0x15, 0x45, 0x06, 0x7FFF0000, 0x7FC00000
    program = [(load, 0, 0, 4), (equals, 1, 0, _MACHINES[machine][0]), (answer, 0, 0, allow), (load, 0, 0, 0)]
    for call in _CALLS.values():
        if (number := getattr(call, machine)) is None:
            continue
        body = [(answer, 0, 0, notify)]
        if call.flags is not None:
            body = [(load, 0, 0, 16 + 8 * call.flags), (has_bits, 0, 1, _WRITING), *body, (answer, 0, 0, allow)]
        program += [(equals, 0, len(body), number), *body]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, (answer, 0, 0, allow)])


class SyscallGuard:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._machine = platform.machine()
        self._calls = {getattr(call, self._machine, None): name for name, call in _CALLS.items()}
        self.lock = threading.Lock()
        self.paths_read = 0
        #: Changes that were refused because no copy could be made, and those that went ahead unseen.
        self.refused: list[str] = []
        self.unseen = 0

    def launch(self, start: Callable[[], T]) -> T:
        """Call `start`, and guard the processes that it starts. Raises OSError where the system cannot."""
        if sys.platform != "linux" or self._machine not in _MACHINES or struct.calcsize("P") != 8:
            raise OSError(errno.ENOSYS, "no seccomp here")
        if tuple(int(part) for part in platform.release().replace("-", ".").split(".")[:2]) < (5, 5):
            raise OSError(errno.ENOSYS, "this kernel cannot resume a paused call")
        started: list[T] = []
        errors: list[OSError] = []
        listener: list[int] = []
        ready = threading.Event()

        def serve() -> None:
            ready.wait()
            if listener:
                self._serve(listener[0])

        def filtered() -> None:
            # A filter holds for one thread and its descendants, so the rest of this process stays free.
            try:
                listener.append(self._install())
                ready.set()
                started.append(start())
            except OSError as error:
                errors.append(error)
                ready.set()

        threading.Thread(target=serve, daemon=True).start()
        launcher = threading.Thread(target=filtered)
        launcher.start()
        launcher.join()
        if errors:
            raise errors[0]
        return started[0]

    def _install(self) -> int:
        libc, word = ctypes.CDLL(None, use_errno=True), ctypes.c_ulong
        code = _filter(self._machine)
        buffer = ctypes.create_string_buffer(code)
        program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
        for unprivileged in (False, True):
            if unprivileged:
                libc.prctl(_NO_NEW_PRIVILEGES, word(1), word(0), word(0), word(0))
            for flags in (_NEW_LISTENER | _WAIT_KILLABLE, _NEW_LISTENER):
                listener = libc.syscall(word(_MACHINES[self._machine][1]), word(_SET_FILTER), word(flags), program)
                if listener >= 0:
                    return int(listener)
        raise OSError(ctypes.get_errno(), "seccomp refused a listener")

    def _serve(self, listener: int) -> None:
        waiting = select.poll()
        waiting.register(listener, select.POLLIN)
        while waiting.poll()[0][1] & select.POLLIN:
            notification = bytearray(_NOTIFICATION.size)
            with contextlib.suppress(OSError):  # The caller was killed or interrupted meanwhile.
                fcntl.ioctl(listener, _RECEIVE, notification)
                ticket, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
                with self.lock:
                    error = self._before(self._calls[number], thread, arguments)
                fcntl.ioctl(listener, _SEND, _RESPONSE.pack(ticket, 0, -error, 0 if error else _CONTINUE))

    def _before(self, name: str, thread: int, arguments: list[int]) -> int:
        """Journal what the call is about to change. Returns the errno to refuse it with, or 0."""
        call = _CALLS[name]
        try:
            if name == "openat2" and not int.from_bytes(_read(thread, arguments[2])[:4], sys.byteorder) & _WRITING:
                return 0
            paths = [_path(thread, arguments, *positions) for positions in call.paths]
        except PermissionError:
            self.unseen += 1
            return 0
        except (OSError, OverflowError):  # A bad descriptor or address, which the call itself will report.
            return 0
        for path in filter(os.path.isabs, paths):
            self.paths_read += 1
            try:
                self._journal.protect(path, follow=call.follow, tree=call.tree)
            except OSError as error:
                self.refused.append(f"{path}: {error.strerror}")
                return error.errno or errno.EIO
        return 0


def _read(thread: int, address: int) -> bytes:
    memory = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        return os.pread(memory, 4096, address)
    finally:
        os.close(memory)


def _path(thread: int, arguments: list[int], folder_at: int | None, name_at: int | None) -> str:
    address = 0 if name_at is None else arguments[name_at]
    name = os.fsdecode(_read(thread, address).partition(b"\0")[0]) if address else ""
    if os.path.isabs(name):
        return name
    descriptor = _CURRENT_FOLDER if folder_at is None else ctypes.c_int(arguments[folder_at]).value
    folder = os.readlink(f"/proc/{thread}/cwd" if descriptor == _CURRENT_FOLDER else f"/proc/{thread}/fd/{descriptor}")
    return os.path.join(folder, name) if name else folder
