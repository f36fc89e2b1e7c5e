"""Reads CSV and JSON Lines as people save them. Every cell stays the text that it was written as."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samebits.errors import SamebitsError
from samebits.files.text import decoded

_JSON, _CSV = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_DELIMITERS = ",;\t|"
#: For a table of one column, in which those are text like any other.
_NO_DELIMITER = "\x1f"
_MOST_TITLE_ROWS, _MOST_STRAY_ZEROS = 30, 20


@dataclass(frozen=True)
class Row:
    place: str
    #: By the column's name in lower case. None is JSON's null.
    cells: dict[str, str | None]
    #: The columns of a CSV file, of which a short row has only the first.
    header: Sequence[str] = ()


def column_key(name: str) -> str:
    """The same for names that differ only in case, or in how their words are joined."""
    return re.sub(r"[\s_-]+", "_", name.strip("\ufeff").strip()).casefold()


def read_text(path: str, notes: list[str]) -> str:
    """Raises SamebitsError unless the file holds some text. A guess at its encoding is added to `notes`."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise SamebitsError(f"cannot read {path}: {error.strerror}") from error
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")):
        raise SamebitsError(f"{path} is a workbook, an archive or a Parquet file; save it as CSV or JSON Lines")
    text, is_unicode = decoded(data)
    if not is_unicode:
        notes.append(f"{path} is not Unicode, and was read as Windows-1252")
    if not text.strip() or text[:1000].count("\0") > _MOST_STRAY_ZEROS:
        raise SamebitsError(f"{path} is {'not text' if text.strip() else 'empty'}")
    return text


def is_table(path: str, text: str, column: str) -> bool:
    """A spreadsheet saves text with tabs as `.txt`, so a first line that names the `column` makes a table too."""
    suffix, first_line = Path(path).suffix.lower(), text.lstrip().splitlines()[0]
    has_header = column_key(column) in map(column_key, first_line.replace('"', "").split("\t"))
    return suffix in _JSON + _CSV or has_header or (suffix != ".txt" and first_line.startswith('{"'))


def rows(path: str, text: str, wanted: str, option: str) -> list[Row]:
    """`wanted` is the name of the column that the table must have, which `option` sets."""
    suffix = Path(path).suffix.lower()
    is_json = suffix in _JSON or text.lstrip().startswith('{"' if suffix in _CSV else ("{", "["))
    found = list(_json_rows(path, text, wanted)) if is_json else _csv_rows(path, text, wanted, option)
    if not found:
        raise SamebitsError(f"{path} has no rows")
    return found


def lacks_column(place: str, name: str, columns: Sequence[str], option: str) -> SamebitsError:
    """The error for a table that has only these other columns."""
    known = ", ".join(repr(each[:30]) for each in columns[:20])
    return SamebitsError(f"{place} has no column {name!r}, only {known}; name it with {option}")


class _Number(str):
    """As it was written, so that 1.0 and 1.00 differ."""


def _json_rows(path: str, text: str, only_column: str) -> Iterator[Row]:
    decoder, space = json.JSONDecoder(parse_int=_Number, parse_float=_Number), re.compile(r"[\s\ufeff]*")
    at, line = 0, 1
    while (start := space.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise SamebitsError(f"{path}, line {line}, is not JSON: {error.msg}") from error
        except RecursionError as error:
            raise SamebitsError(f"{path}, line {line}, is nested too deeply") from error
        for number, each in enumerate(value if isinstance(value, list) else [value], 1):
            place = f"{path}, {f'item {number}' if isinstance(value, list) else f'line {line}'}"
            if not (isinstance(each, dict) or type(each) is str):
                raise SamebitsError(f"{place}, is not a JSON object")
            members = each.items() if isinstance(each, dict) else [(only_column, each)]
            try:
                cells = {column_key(name): _cell(member) for name, member in members}
            except RecursionError as error:
                raise SamebitsError(f"{place}, is nested too deeply") from error
            yield Row(place, cells)
        line += text.count("\n", start, at)


def _cell(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else _as_json(value)


def _as_json(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_json(key)}: {_as_json(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_json, value)) + "]"
    return str(value) if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False)


def _csv_rows(path: str, text: str, wanted: str, option: str) -> list[Row]:
    """The header is the first line that has the wanted column."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines, seen = list(io.StringIO(text, newline="")), list[list[str]]()
    for at, line in enumerate(lines[:_MOST_TITLE_ROWS]):
        cells = {each: next(csv.reader([line], delimiter=each, skipinitialspace=True), []) for each in _DELIMITERS}
        if fitting := "".join(each for each in cells if column_key(wanted) in map(column_key, cells[each])):
            return list(_body(path, lines, at, _dialect(line, fitting)))
        seen += cells.values()
    raise lacks_column(path, wanted, max(seen, key=lambda names: sum(map(bool, names))), option)


def _dialect(header: str, delimiters: str) -> dict[str, Any]:
    """Only the header is sniffed, and not for its quoting: the apostrophes in prose pass for quotation marks."""
    try:
        found = csv.Sniffer().sniff(header, delimiters)
    except csv.Error:
        return {"delimiter": _NO_DELIMITER}
    return {"delimiter": found.delimiter, "skipinitialspace": found.skipinitialspace}


def _body(path: str, lines: list[str], at: int, dialect: dict[str, Any]) -> Iterator[Row]:
    header = list(map(column_key, next(csv.reader([lines[at]], delimiter=dialect["delimiter"], skipinitialspace=True))))
    if twice := next((name for name in header if name and header.count(name) > 1), None):
        raise SamebitsError(f"{path} has two columns named {twice!r}")
    width = max(number for number, name in enumerate(header, 1) if name)
    reader, delimiter = csv.reader(lines[at + 1 :], strict=True, **dialect), dialect["delimiter"]
    while True:
        place = f"{path}, line {at + reader.line_num + 2}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise SamebitsError(f"{place}, has a quotation mark that is not closed, or not doubled") from error
        if any(map(str.strip, cells[width:])):
            raise SamebitsError(f"{place}, has more cells than the header; put quotes around text with {delimiter!r}")
        if "".join(cells).strip().strip("\x1a") and list(map(column_key, cells)) != header:
            yield Row(place, dict(zip(header, cells, strict=False)), header)
