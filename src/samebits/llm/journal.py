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
from samebits.llm.responses import Prompt, Response


class Journal:
    """`requests` has, by the id of each prompt, a digest of all that is sent for it."""

    def __init__(self, path: Path, model: str, requests: dict[str, str]) -> None:
        self.path, self._model, self._requests = path, model, requests
        #: Whether there was no such file before.
        self.is_new = not path.exists()
        if not (self.is_new or path.is_file()):
            raise SamebitsError(f"{path} is a folder or a device; give a file as --output")
        self._file = open(path, "a+b", buffering=0)  # noqa: SIM115
        #: By prompt and run.
        self.saved: dict[tuple[str, int], Response] = {}
        #: Those that a release saved which kept no reasoning.
        self.without_reasoning: set[tuple[str, int]] = set()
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
        is_torn = self._is_torn(last, is_first=not any(map(bytes.strip, lines)))
        size = wanted = 0
        for number, line in enumerate(lines if is_torn else [*lines, last], 1):
            size += len(line) + 1
            try:
                wanted = size if line.strip() and self._take(json.loads(line)) else wanted
            except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
                raise SamebitsError(
                    f"{self.path}, line {number}, is no saved response; give another --output"
                ) from error
        if wanted > os.fstat(self._file.fileno()).st_size:
            self._file.write(b"\n")
        self._file.truncate(wanted)  # Drops the nulls, and a line that a kill or a full disk cut short.

    def _is_torn(self, line: bytes, *, is_first: bool) -> bool:
        """Whether it is the beginning of a line of ours. A file of somebody else's may lack its last line end too."""
        starts = [f'{{"id": {json.dumps(name)}, "run": ' for name in self._requests] if is_first else ['{"id": "']
        if not any(line.startswith(start.encode()[: len(line)]) for start in starts):
            return False
        try:
            json.loads(line)
        except RecursionError:
            return False
        except ValueError as error:
            return getattr(error, "msg", "") != "Extra data"
        return False

    def _take(self, row: Any) -> bool:
        """False for a null, which marks a response as missing."""
        if self._requests.get(row["id"], row["request"]) != row["request"]:
            raise SamebitsError(
                f"{self.path} has responses to prompt {row['id']!r} for another text, server, model or setting; "
                "give another --output"
            )
        if row["response"] is None:
            return False
        key = row["id"], int(row["run"])
        self.saved[key] = Response(str(row["response"]), reasoning=str(row.get("reasoning") or ""))
        if "reasoning" not in row:
            self.without_reasoning.add(key)
        self.since = self.since or str(row["time"])
        return True

    def add(self, prompt: Prompt, run: int, response: Response) -> None:
        """Save one response."""
        self._write(prompt, run, response)
        self.saved[prompt.id, run] = response

    def mark_missing(self, jobs: Iterable[tuple[Prompt, int]]) -> None:
        """A null for each response that is missing, or whoever scores the file would take it for complete."""
        for prompt, run in jobs:
            if (prompt.id, run) not in self.saved:
                self._write(prompt, run, None)

    def _write(self, prompt: Prompt, run: int, response: Response | None) -> None:
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        row: dict[str, Any] = {"id": prompt.id, "run": run, "response": response and response.text}
        row |= {"reasoning": response and response.reasoning, "expected": prompt.expected, "prompt": prompt.text}
        row |= {"model": self._model, "time": now, "request": self._requests[prompt.id]}
        data = json.dumps(row).encode() + b"\n"
        while data:
            data = data[self._file.write(data) :]

    def close(self) -> None:
        """That releases the lock too."""
        self._file.close()
