"""What a trial printed."""

from __future__ import annotations

import os
import re
from pathlib import Path

import samebits

_TAIL_BYTES = 1 << 15
_LINES = {"stdout": 10, "stderr": 30}
_OUR_FRAME = re.compile(rf'  File "{re.escape(os.path.dirname(samebits.__file__))}/[^\n]*\n(?:    [^\n]*\n)*')
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def tail(folder: Path) -> str:
    """The last lines of standard output and then of standard error, with tracebacks as plain Python prints them."""
    lines: list[str] = []
    for name, count in _LINES.items():
        if not (folder / name).exists():
            continue
        with open(folder / name, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            text = _OUR_FRAME.sub("", file.read().decode(errors="replace"))
        shown = (_CONTROL.sub("", line.rstrip("\r").rpartition("\r")[2]) for line in text.split("\n"))
        lines += [line for line in shown if line.strip()][-count:]
    return "\n".join(lines)
