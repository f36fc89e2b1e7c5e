"""Begins a tape, with what is known before the program starts."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import subprocess
import sys
import time

from samebits.errors import SamebitsError
from samebits.launch.masking import masked
from samebits.plan import Pins, Taping
from samebits.recording.tape import writer


def begin(path: str, command: list[str], pins: Pins | None, taping: Taping, *, replace: bool = False) -> Taping:
    """Returns what the probe needs to write on."""
    words = command[1:] if command[0] == sys.executable else ["--", os.path.basename(command[0]), *command[1:]]
    first_note = writer.note(
        "run",
        command=masked(words),
        pins=pins and dataclasses.asdict(pins),
        every=taping.every,
        ops=taping.ops,
        created=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        conditions=_git(),
    )
    target = os.path.realpath(path) if replace else os.path.abspath(path)
    draft = f"{target}.{os.getpid()}.tmp" if replace else target
    try:
        writer.create(draft, first_note)
        os.replace(draft, target)
        status = os.stat(target)
    except FileExistsError as error:
        raise SamebitsError(f"{path} exists; to replace it, add --force") from error
    except OSError as error:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise SamebitsError(f"cannot write {path}: {error.strerror}") from error
    return dataclasses.replace(taping, path=target, inode=status.st_ino, started=status.st_ctime_ns, root=os.getcwd())


def _git() -> dict[str, str]:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        lines = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=20).stdout.splitlines()
        for line in lines:
            if line.startswith(b"# branch.oid ") and b"(" not in line:
                is_clean = all(line.startswith(b"#") for line in lines)
                return {"git/commit": line.split()[2].decode(), "git/uncommitted changes": "no" if is_clean else "yes"}
    return {}
