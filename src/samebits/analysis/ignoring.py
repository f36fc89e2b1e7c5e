"""`--ignore`: what the patterns leave out of a comparison, and the lines in which a report lists it."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

from samebits.listing import listed
from samebits.recording.sbr.shapes import printable

_MOST_LISTED = 20


class Ignored:
    """Shell-style patterns, and the names that each has matched so far."""

    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self._matched: dict[str, dict[str, None]] = {pattern: {} for pattern in patterns}

    def __bool__(self) -> bool:
        return bool(self._matched)

    @property
    def has_matched(self) -> bool:
        """Whether anything has been left out."""
        return any(self._matched.values())

    def has_entry(self, name: str, prefix: str = "") -> bool:
        """Whether a pattern matches the dotted name, or what it lies in, with or without the prefix of its file."""
        if not self:
            return False
        starts = _starts(name, ".")
        return self._has(prefix + name, [*starts, *(prefix + each for each in starts)])

    def has_file(self, path: str) -> bool:
        """Whether a pattern matches the path or the name of the file, or of a folder that it lies in."""
        starts = _starts(path, "/")
        return self._has(path, [*starts, *path.split("/"), *(f"{each}/" for each in starts[:-1])])

    def _has(self, name: str, forms: list[str]) -> bool:
        for pattern, matched in self._matched.items():
            if any(form == pattern or fnmatchcase(form, pattern) for form in forms):
                matched[name] = None
                return True
        return False

    def lines(self) -> list[str]:
        """What each pattern has left out."""
        found = [(pattern, list(names)) for pattern, names in self._matched.items() if names]
        return [printable(f"{listed(names, _MOST_LISTED)} (--ignore {pattern})") for pattern, names in found]

    def notes(self) -> list[str]:
        """A pattern that did nothing may be mistyped."""
        return [printable(f"--ignore {each} left nothing out") for each, names in self._matched.items() if not names]


def _starts(name: str, separator: str) -> list[str]:
    parts = name.split(separator)
    return [separator.join(parts[: count + 1]) for count in range(len(parts))]
