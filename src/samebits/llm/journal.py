"""The JSON Lines file to which a server's responses are added as they arrive, and from which a job resumes."""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

from samebits.errors import SamebitsError
from samebits.llm.responses import Prompt


class Journal:
    """`requests` has, by the id of each prompt, a digest of all that is sent for it."""

    def __init__(self, path: Path, model: str, requests: dict[str, str]) -> None:
        self.path, self._model, self._requests = path, model, requests
        self._file = open(path, "a+b", buffering=0)  # noqa: SIM115
        #: By prompt and run.
        self.saved: dict[tuple[str, int], str] = {}
        #: When the first of them came.
        self.since = ""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._read()
        except BaseException as error:
            self.close()
            if isinstance(error, BlockingIOError):
                raise SamebitsError(f"another job is writing to {path}") from None
            raise

    def _read(self) -> None:
        self._file.seek(0)
        *lines, last = self._file.readall().split(b"\n")
        is_torn = last.startswith(b'{"id": '[: len(last)]) and not last.rstrip().endswith(b'"}')
        size = wanted = 0
        for number, line in enumerate(lines if is_torn else [*lines, last], 1):
            size += len(line) + 1
            try:
                wanted = size if line.strip() and self._take(json.loads(line)) else wanted
            except (ValueError, KeyError, TypeError) as error:
                raise SamebitsError(
                    f"{self.path}, line {number}, is no saved response; give another --output"
                ) from error
        if wanted > os.fstat(self._file.fileno()).st_size:
            self._file.write(b"\n")
        self._file.truncate(wanted)  # Drops the gaps, and a line that a kill or a full disk cut short.

    def _take(self, row: Any) -> bool:
        """False for a gap."""
        if self._requests.get(row["id"], row["request"]) != row["request"]:
            raise SamebitsError(
                f"{self.path} has responses to prompt {row['id']!r} for another text, server, model or setting; "
                "give another --output"
            )
        if row["response"] is None:
            return False
        self.saved[row["id"], int(row["run"])] = str(row["response"])
        self.since = self.since or str(row["time"])
        return True

    def add(self, prompt: Prompt, run: int, text: str) -> None:
        self._write(prompt, run, text)
        self.saved[prompt.id, run] = text

    def end_with_gaps(self, jobs: Iterable[tuple[Prompt, int]]) -> None:
        """A null for each response that is missing, or whoever scores the file would take it for complete."""
        for prompt, run in jobs:
            if (prompt.id, run) not in self.saved:
                self._write(prompt, run, None)

    def _write(self, prompt: Prompt, run: int, text: str | None) -> None:
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        row = {"id": prompt.id, "run": run, "response": text, "expected": prompt.expected, "prompt": prompt.text}
        row |= {"model": self._model, "time": now, "request": self._requests[prompt.id]}
        data = json.dumps(row).encode() + b"\n"
        while data:
            data = data[self._file.write(data) :]

    def close(self) -> None:
        self._file.close()
