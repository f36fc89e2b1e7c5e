"""The JSON Lines file to which a server's responses are added as they arrive, and from which a job resumes."""

from __future__ import annotations

import fcntl
import json
import os
from pathlib import Path

from samebits.errors import SamebitsError
from samebits.llm.responses import Prompt


class Journal:
    """`requests` has, by the id of each prompt, a digest of all that is sent for it."""

    def __init__(self, path: Path, requests: dict[str, str]) -> None:
        self.path, self._requests = path, requests
        self._file = open(path, "a+b", buffering=0)  # noqa: SIM115
        #: By prompt and run.
        self.saved: dict[tuple[str, int], str] = {}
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
        for number, line in enumerate(lines if is_torn else [*lines, last], 1):
            try:
                if line.strip():
                    row = json.loads(line)
                    if self._requests.get(row["id"], row["request"]) != row["request"]:
                        raise SamebitsError(
                            f"{self.path} has responses to prompt {row['id']!r} for another text, server, model or "
                            "setting; give another --output"
                        )
                    self.saved[row["id"], int(row["run"])] = str(row["response"])
            except (ValueError, KeyError, TypeError) as error:
                raise SamebitsError(
                    f"{self.path}, line {number}, is no saved response; give another --output"
                ) from error
        if is_torn:  # A kill or a full disk cut the last line short.
            self._file.truncate(os.fstat(self._file.fileno()).st_size - len(last))
        else:
            self._file.write(b"\n")

    def add(self, prompt: Prompt, run: int, text: str) -> None:
        row = {"id": prompt.id, "run": run, "response": text, "expected": prompt.expected}
        data = json.dumps(row | {"request": self._requests[prompt.id]}).encode() + b"\n"
        while data:
            data = data[self._file.write(data) :]
        self.saved[prompt.id, run] = text

    def close(self) -> None:
        self._file.close()
