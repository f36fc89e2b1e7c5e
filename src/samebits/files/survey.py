"""A glance over the project's folder, which tells of changes that no guard saw. It undoes nothing."""

from __future__ import annotations

import contextlib
import os
from collections import deque

from samebits.files.caches import is_cache

#: It looks at this many entries, the nearest to the top first.
_MOST_ENTRIES = 2000


def survey(project: str, home: str) -> dict[str, tuple[int, int] | None]:
    """The size and time of each file, and None for each folder that was listed whole."""
    found: dict[str, tuple[int, int] | None] = {}
    folders, left = deque([project]), _MOST_ENTRIES
    while folders and left > 0:
        with contextlib.suppress(OSError), os.scandir(folder := folders.popleft()) as entries:
            for entry in entries:
                if (left := left - 1) < 0:
                    break
                if entry.is_file(follow_symlinks=False):
                    found[entry.path] = entry.stat().st_size, entry.stat().st_mtime_ns
                elif entry.is_dir(follow_symlinks=False) and _is_users(entry.path, home):
                    folders.append(entry.path)
            else:
                found[folder] = None
    return found


def changed(before: dict[str, tuple[int, int] | None], after: dict[str, tuple[int, int] | None]) -> list[str]:
    """The paths that differ between two surveys, as far as both have looked."""
    found = [path for path in before.keys() & after.keys() if before[path] != after[path]]
    for path in before.keys() ^ after.keys():
        has, lacks = (before, after) if path in before else (after, before)
        if os.path.dirname(path) in lacks and (has[path] is not None or len(lacks) < _MOST_ENTRIES // 2):
            found.append(path)
    return sorted(found)


def _is_users(folder: str, home: str) -> bool:
    is_environment = os.path.exists(os.path.join(folder, "pyvenv.cfg"))
    return not (os.path.basename(folder).startswith(".") or folder == home or is_environment or is_cache(folder))
