"""What an experiment gives, and what the experiments share."""

from __future__ import annotations

import importlib.util
import json
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")

NO_DIFFERENCE, SKIPPED = "no difference found here", "skipped"
NO_KERNELS = "samebits's kernels need llvmlite: pip install 'samebits[portable]'"
#: More than there are cores still cuts the work as a larger machine would.
THREAD_COUNTS = (1, 2, 3, 4)

Row = dict[str, Any]
Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Table:
    key: str
    title: str
    rows: list[Row]


@dataclass(frozen=True)
class Plot:
    title: str
    x: str
    series: dict[str, Points]
    is_logarithmic: bool = False


@dataclass
class Result:
    #: The three cells of the summary.
    stock: str = SKIPPED
    cured: str = SKIPPED
    advice: str = ""
    #: None where it was not measured.
    stock_differs: bool | None = None
    cure_holds: bool | None = None
    tables: list[Table] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    #: Each part that was left out, and why.
    skipped: list[str] = field(default_factory=list)
    #: Why it broke off.
    error: str | None = None
    seconds: float = 0.0

    def add_table(self, key: str, title: str, rows: list[Row]) -> None:
        """`key` is its name in the JSON report."""
        self.tables.append(Table(key, title, rows))

    def found(self, differs: bool, words: str, advice: str) -> None:
        """Fill in whether PyTorch's own kernels differ here."""
        self.stock_differs = differs
        self.stock, self.advice = (words, advice) if differs else (NO_DIFFERENCE, "")

    def cure(self, holds: bool, words: str, otherwise: str = "the bits differ") -> None:
        """Fill in whether the cure holds."""
        self.cure_holds, self.cured = holds, words if holds else f"FAILED: {otherwise}"
        self.advice = self.advice if holds else "run samebits doctor --hardware; if that passes, report this as a bug"

    def can_cure(self) -> bool:
        """Whether samebits's kernels can run. If not, it notes that a part was skipped."""
        if not (is_there := is_installed("llvmlite")):
            self.skipped.append(NO_KERNELS)
        return is_there


def is_installed(package: str) -> bool:
    """It is not imported."""
    return importlib.util.find_spec(package) is not None


def distinct(values: Iterable[object]) -> int:
    """By their bits."""
    from samebits.recording.fingerprints import fingerprint

    return len(set(map(fingerprint, values)))


def on_each_thread_count(work: Callable[[], T]) -> list[T]:
    """The result for each of `THREAD_COUNTS`."""
    from samebits.runtime.processors import using_threads

    found = []
    for count in THREAD_COUNTS:
        with using_threads(count):
            found.append(work())
    return found


def json_from(what: str, *arguments: str, cwd: str | None = None) -> Any:
    """The last line that a fresh Python prints. If it fails, the error begins with `what`."""
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise RuntimeError(f"{what}: {done.stderr.strip()[-200:]}")
    return json.loads(done.stdout.splitlines()[-1])


def listed(words: Iterable[str]) -> str:
    """The distinct ones, as "a, b and c"."""
    *others, last = dict.fromkeys(words) or [""]
    return f"{', '.join(others)} and {last}" if others else last
