"""What two programs printed. That is no result, but it tells whether they report the same things.

A shadowed program reads exact values out of its tensors, so equivalent programs print the same digits, even of what
they go on to work out in Python.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from typing import Any

import numpy

from samebits.outputs.contents import lines_of
from samebits.outputs.texts import first_unequal_line
from samebits.recording.sbr.shapes import printable
from samebits.recording.scratch import ScratchRecording

_NUMBER = re.compile(r"(?<![\w.])-?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf)")
_MOST_LINES = 20_000


def _numbers(lines: Iterable[str], least_digits: int = 0) -> Any:
    """Two arrays: those that have this many significant digits, and the unit of each one's last digit."""
    rows = []
    for text in (text for line in lines for text in _NUMBER.findall(line)):
        digits, _, exponent = text.partition("e")
        if len(digits.replace(".", "").lstrip("-0")) >= least_digits:
            power = min(300, int(exponent or 0) - len(digits.partition(".")[2]))
            rows.append((float(text), 10.0**power if "." in digits else 0.0))
    return numpy.array(rows).reshape(-1, 2).T


def _are_rounded_from(numbers: Any, values: Any) -> Any:
    with numpy.errstate(all="ignore"):
        return numpy.isclose(numbers[0], values, rtol=1e-6, atol=1.01 * numbers[1], equal_nan=True)


def _agree(a: str, b: str) -> bool:
    return a == b or (_words(a) == _words(b) and bool(_are_rounded_from(_numbers([a]), _numbers([b])[0]).all()))


def _words(line: str) -> list[str]:
    return _NUMBER.sub("0", line).split()


def _outline(line: str) -> list[str]:
    """Its words, however long its lists of numbers are."""
    return _NUMBER.sub("", line).replace(",", " ").replace("[", " ").replace("]", " ").split()


def _lines(recording: ScratchRecording) -> list[str]:
    if not (path := recording.folder / "stdout").exists():
        return []
    with lines_of(path) as lines:
        return list(itertools.islice(lines, _MOST_LINES))


class Printed:
    """The standard output of both sides."""

    def __init__(self, recordings: tuple[ScratchRecording, ScratchRecording]) -> None:
        self._lines = list(map(_lines, recordings))
        pairs = list(zip(*self._lines, strict=False))
        self._differing = [at for at, pair in enumerate(pairs) if not _agree(*pair)]
        #: Whether the lines differ only in their numbers, and whether not even in those.
        self.has_same_words = bool(pairs) and all(_outline(a) == _outline(b) for a, b in pairs)
        self.agrees = bool(pairs) and not self._differing
        self._telling = [_numbers(lines, 4) for lines in self._lines]
        self._in_differing = [_numbers(lines[at] for at in self._differing) for lines in self._lines]

    def has(self, side: int, value: float, *, where_different: bool = False) -> bool:
        """Whether that side has printed this number. It takes four digits to show that, unless its line differs."""
        return bool(_are_rounded_from((self._in_differing if where_different else self._telling)[side], value).any())

    def ends_with_more_than(self, values: list[float]) -> bool:
        """Whether the first side's last line that has fractions has one that is none of these."""
        lines = (_numbers([line]) for line in reversed(self._lines[0]))
        fractions = next((numbers[:, numbers[1] > 0] for numbers in lines if numbers[1].any()), numpy.empty((2, 0)))
        return not _are_rounded_from(fractions[:, :, None], numpy.array(values)).any(1).all()

    def note(self) -> list[str]:
        """On the first line that differs only in a number."""
        for at in self._differing:
            a, b = self._lines[0][at], self._lines[1][at]
            if _words(a) == _words(b):
                return [
                    printable(
                        f"the programs printed different numbers, first in line {at + 1}: "
                        f"{first_unequal_line([a], [b]).words}; that is no result by itself, and if a printed value "
                        "should be one, pass it as a tensor to samebits.watch"
                    )
                ]
        return []
