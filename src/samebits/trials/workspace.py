"""The folder in which one check keeps its journals, its recordings and the files that trials wrote."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from samebits.errors import SamebitsError
from samebits.files.home import home
from samebits.files.rollback import roll_back
from samebits.recording.hashing import hash_text

_CHECKS_KEPT = 5
_LOCK_PATIENCE_SECONDS = 3


class Workspace:
    """Holds the lock on the current folder while it is open, because two checks there would undo each other's work."""

    def __init__(self, tell: Callable[[str], None]) -> None:
        self._project = os.getcwd()
        self.home = Path(home(), hash_text(self._project))
        self.home.mkdir(mode=0o700, exist_ok=True)
        #: Keepers inherit it, so the lock lasts until the last rollback is done.
        self.lock = os.open(self.home / "lock", os.O_WRONLY | os.O_CREAT, 0o600)
        self._acquire()
        self._recover(tell)
        self.kept = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=self.home))
        self.scratch = self.kept / "scratch"
        self.scratch.mkdir()

    def close(self) -> None:
        self._tidy(self.kept)
        os.close(self.lock)

    def _acquire(self) -> None:
        deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
        while True:
            try:
                return fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise SamebitsError(f"another check is running in {self._project}; wait for it to end") from None
                time.sleep(0.1)

    def _recover(self, tell: Callable[[str], None]) -> None:
        """Finish the rollback of a check that died together with its keeper, and drop the oldest checks."""
        for log in sorted(self.home.glob("*/scratch/*/journal/log")):
            keep_in = tempfile.mkdtemp(prefix="recovered-", dir=log.parents[3])
            rollback = roll_back(str(log.parent), keep_in, self._project)
            if rollback.errors:
                raise SamebitsError(
                    f"cannot restore the files of an interrupted check: {'; '.join(rollback.errors)}. "
                    f"Restore them yourself, then delete {log.parent}"
                )
            tell(f"restored the files of an interrupted check; what stood in their place is in {keep_in}")
        checks = sorted(path for path in self.home.iterdir() if path.is_dir())
        for check in checks:
            self._tidy(check)
        for check in checks[: 1 - _CHECKS_KEPT]:
            if not any(check.glob("recovered-*")):
                shutil.rmtree(check, ignore_errors=True)

    @staticmethod
    def _tidy(check: Path) -> None:
        if not any(check.glob("scratch/*/journal/log")):
            shutil.rmtree(check / "scratch", ignore_errors=True)
            with contextlib.suppress(OSError):
                check.rmdir()
