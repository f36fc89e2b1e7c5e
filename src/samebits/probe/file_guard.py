"""Guards the user's files from inside Python, on systems where the keeper cannot intercept system calls."""

from __future__ import annotations

import _thread
import os
import sys
from collections.abc import Callable
from typing import Any

from samebits.files.journal import Journal
from samebits.runtime.imports import when_imported
from samebits.runtime.patching import wrap

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
#: For each audit event: where each changed path and its folder's descriptor stand, and whether links are followed.
_EVENTS: dict[str, tuple[list[tuple[int, int | None]], bool]] = {
    "open": ([(0, None)], True),
    "os.truncate": ([(0, None)], True),
    "os.chmod": ([(0, 2)], True),
    "os.utime": ([(0, 3)], True),
    "os.mkdir": ([(0, 2)], False),
    "os.remove": ([(0, 1)], False),
    "os.rmdir": ([(0, 1)], False),
    "os.rename": ([(0, 2), (1, 3)], False),
    "os.link": ([(0, 2), (1, 3)], False),
    "os.symlink": ([(1, 2)], False),
    "shutil.rmtree": ([(0, None)], False),
    "sqlite3.connect": ([(0, None)], True),
}


def install(folder: str, *, ours: str) -> None:
    journal = Journal(folder, ours=ours)
    busy = _thread._local()

    def protect(path: Any, descriptor: int | None = None, *, follow: bool = True, tree: bool = False) -> None:
        if getattr(busy, "now", False) or not isinstance(path, str | bytes | os.PathLike):
            return
        busy.now = True
        try:
            base = os.getcwd() if descriptor is None or descriptor < 0 else _path_of(descriptor)
            journal.protect(os.path.join(base, os.fsdecode(path)), follow=follow, tree=tree)
        finally:
            busy.now = False

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or (event == "open" and not arguments[2] & _WRITING):
            return
        positions, follow = _EVENTS[event]
        for name_at, folder_at in positions:
            descriptor = None if folder_at is None else arguments[folder_at]
            protect(arguments[name_at], descriptor, follow=follow, tree=event in ("os.rename", "shutil.rmtree"))

    def protect_second_argument(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        protect(args[1] if len(args) > 1 else kwargs.get("filename"))
        return original(*args, **kwargs)

    def guard_torch(_: object) -> None:
        from samebits import torch_internals

        wrap(*torch_internals.native_file_writer(), protect_second_argument)

    sys.addaudithook(audit)
    when_imported("torch", guard_torch)
    when_imported("safetensors", lambda module: wrap(module, "serialize_file", protect_second_argument))


def _path_of(descriptor: int) -> str:
    import fcntl

    if request := getattr(fcntl, "F_GETPATH", None):
        return os.fsdecode(fcntl.fcntl(descriptor, request, bytes(1024)).partition(b"\0")[0])
    return os.readlink(f"/proc/self/fd/{descriptor}")
