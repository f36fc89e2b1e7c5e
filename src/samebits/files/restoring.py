"""Writing a saved file back, so that a full disk never leaves it half written."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Callable

from samebits.files.contents import have_same_bytes
from samebits.files.history import FILE, Entry
from samebits.files.replacing import discard, draft_beside


def is_equal(path: str, copy: str) -> bool:
    """Whether the two files have the same bytes."""
    with open(path, "rb", buffering=0) as file, open(copy, "rb", buffering=0) as other:
        return have_same_bytes(file.fileno(), other.fileno())


def overwrite(path: str, copy: str) -> None:
    """The file grows to its size first, so that a full disk is met before any byte is changed."""
    with open(copy, "rb") as source, open(path, "r+b") as target:
        size, needed = os.fstat(target.fileno()).st_size, os.fstat(source.fileno()).st_size
        if needed > size and hasattr(os, "posix_fallocate"):
            try:
                os.posix_fallocate(target.fileno(), size, needed - size)
            except OSError as error:
                target.truncate(size)
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise
        shutil.copyfileobj(source, target, 1 << 20)
        target.truncate()


def replace(entry: Entry, copy: str, make_room: Callable[[], None]) -> None:
    """Put a whole new file at the entry's path, or none. Unlike `replacing`, it follows no link and needs no room."""
    with draft_beside(entry.path, entry.saved) as draft:
        try:
            discard(draft, FileNotFoundError)
            shutil.copyfile(copy, draft)
        except OSError:
            discard(draft, FileNotFoundError)
            make_room()
            if os.stat(copy).st_dev == entry.device:
                os.link(copy, draft)  # That takes no room.
            else:
                shutil.copyfile(copy, draft)
        set_details(draft, entry)
        os.replace(draft, entry.path)


def set_details(path: str, entry: Entry, *, mode: bool = True) -> None:
    """A file's time, and with `mode` the owner and the permissions."""
    status = os.stat(path)
    with contextlib.suppress(OSError):  # Only a file's owner may set these.
        if mode and (status.st_uid, status.st_gid) != (entry.owner, entry.group):
            os.chown(path, entry.owner, entry.group)
    with contextlib.suppress(PermissionError):
        if mode and stat.S_IMODE(status.st_mode) != entry.mode:
            os.chmod(path, entry.mode)
        if entry.kind == FILE and status.st_mtime_ns != entry.modified:
            os.utime(path, ns=(status.st_atime_ns, entry.modified))
