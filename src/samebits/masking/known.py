"""Finds secrets whose value is known, wherever they are echoed.

A value that cannot be taken for anything else is found also when it is escaped, wrapped or cut. One that could be a
word, a name or a digest is found only where it stands by itself, and a very short one not at all.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote, quote_plus, unquote

from samebits.masking.patterns import PLACEHOLDERS, Found, is_plain

#: The fewest characters of a secret that are recognised as a piece of it, and the fewest if they spell words.
_PIECE, _PLAIN_PIECE = 8, 16
#: The fewest beside an ellipsis.
_STUMP = 4
#: What wrapping, quoting and escaping put between the characters of a value.
_FILLER = re.compile(r"[\s\"'\\|│┃]+")
_ELLIPSES = ("...", "…")
_ELLIPSIS = re.compile(r"\.{3,}|…")


class Known:
    """`values` tells of each whether it is surely a secret."""

    def __init__(self, values: Mapping[str, bool]) -> None:
        self._unmistakable: list[str] = []
        words = []
        for value, is_sure in values.items():
            if _is_unmistakable(value, is_sure):
                self._unmistakable += _spellings(value)
            elif _is_worth_a_search(value):
                words += _spellings(value)
        alternatives = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
        self._word = words and re.compile(rf"(?:(?<![\w/-])(?<!\w\.)|(?<=\\[nt]))(?:{alternatives})(?![\w/]|[.-]\w)")
        self._squeezed = [_FILLER.sub("", each) for each in self._unmistakable]
        self._pieces = {each[at : at + _PIECE] for each in self._squeezed for at in range(len(each) - _PIECE + 1)}

    def in_text(self, text: str, *, may_be_name: bool) -> Iterator[Found]:
        """Where the values stand in `text`. The places may overlap.

        A text that is nothing but one word `may_be_name`, or a digest or a verdict, and only spelt like a secret.
        """
        if self._word:
            for match in self._word.finditer(text):
                if not (may_be_name and match[0] == text):
                    yield Found(*match.span(), False)
        for value in self._unmistakable:
            start = -1
            while (start := text.find(value, start + 1)) >= 0:
                yield Found(start, start + len(value), True)
        if self._pieces:
            yield from self._in_pieces(text)
            yield from self._beside_ellipses(text)

    def _beside_ellipses(self, text: str) -> Iterator[Found]:
        """The beginning of a value before one, and its end after one, which may be shorter than a piece."""
        for cut in _ELLIPSIS.finditer(text):
            for value, size in itertools.product(self._unmistakable, range(_STUMP, 2 * _PIECE)):
                if text.endswith(head := value[:size], 0, cut.start()) and not is_plain(head):
                    yield Found(cut.start() - len(head), cut.start(), True)
                if text.startswith(tail := value[-size:], cut.end()) and not is_plain(tail):
                    yield Found(cut.end(), cut.end() + len(tail), True)

    def _in_pieces(self, text: str) -> Iterator[Found]:
        squeezed = _FILLER.sub("", text)
        starts = [at for at in range(len(squeezed) - _PIECE + 1) if squeezed[at : at + _PIECE] in self._pieces]
        if not starts:
            return
        places = [at for at, letter in enumerate(text) if not _FILLER.match(letter)]
        end = 0
        for start in starts:
            if start + _PIECE <= end:
                continue
            end = start + _PIECE
            while end < len(squeezed) and any(squeezed[start : end + 1] in each for each in self._squeezed):
                end += 1
            found = Found(places[start], places[end - 1] + 1, True)
            if self._is_echo(squeezed[start:end], text, found):
                yield found

    def _is_echo(self, piece: str, text: str, found: Found) -> bool:
        """Whether it comes from a secret. It may also be a word that the secret has, or lie in a digest by chance."""
        if len(piece) >= _PLAIN_PIECE or piece in self._squeezed:
            return True
        before, after = text[max(0, found.start - _PIECE) : found.start], text[found.end : found.end + _PIECE]
        begins = any(each.startswith(piece) for each in self._squeezed) or not before[-1:].isalnum()
        ends = any(each.endswith(piece) for each in self._squeezed) or not after[:1].isalnum()
        is_cut = before.rstrip().endswith(_ELLIPSES) or after.lstrip().startswith(_ELLIPSES)
        return begins and ends and (is_cut or not is_plain(" ".join(text[found.start : found.end].split())))


def _is_unmistakable(value: str, is_sure: bool) -> bool:
    if len(_FILLER.sub("", value)) < _PIECE:
        return False
    if is_sure:
        return len(value) > len("reproducible") or not re.fullmatch(r"[A-Za-z_-]+|[\d.]+", value)
    return not (is_plain(value) or re.fullmatch(r"[0-9a-f]+", value))


def _is_worth_a_search(value: str) -> bool:
    if value.lower() in PLACEHOLDERS or not any(map(str.isalnum, value)):
        return False
    return len(value) >= (6 if re.fullmatch(r"[A-Za-z]+|[-\d.e]+", value) else 4)


def _spellings(value: str) -> list[str]:
    raw = value.encode(errors="backslashreplace")
    escaped = [repr(value)[1:-1], ascii(value)[1:-1], repr(raw)[2:-1], json.dumps(value)[1:-1]]
    in_urls = [quote(raw, safe=""), quote_plus(raw), unquote(value)]
    return list(dict.fromkeys([value, *escaped, *in_urls, value.replace("'", "'\"'\"'")]))
