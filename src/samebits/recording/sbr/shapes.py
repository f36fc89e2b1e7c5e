"""Checks the JSON in a .sbr file against what it must look like, since the file may come from anywhere."""

from __future__ import annotations

import json
import re
from typing import Any

#: They could steer a terminal, or not be encoded.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")

# A shape is a type, a set of types, [shape] for a list, a tuple for a row, or a dict of fields; {str: shape} for any.
_TEXT_OR_NONE, _INT_OR_NONE = {str, type(None)}, {int, type(None)}
NOTES: dict[str, dict[Any, Any]] = {
    "run": {
        "command": [str],
        "pins": {dict, type(None)},
        "every": int,
        "ops": {list, type(None)},
        "created": str,
        "conditions": {str: str},
    },
    "process": {"name": str, "state": str},
    "lane": {"name": str, "rank": int, "main": bool},
    "names": {"id": str, "names": [str]},
    "conditions": {"rank": int, "values": {str: str}},
    "file": {"role": str, "path": str, "size": int, "sample": str, "sha256": _TEXT_OR_NONE},
    "variable": {"name": str, "digest": str, "own": bool, "file": str, "line": int},
    "saved": {"file": str, "path": str, "step": int, "saves": [str], "adds": bool},
    "written": {"path": str, "sha256": _TEXT_OR_NONE, "exact": bool},
    "blind": {"what": str},
}
PINS = {
    "seed": int,
    "seed_per_rank": bool,
    "threads": _INT_OR_NONE,
    "portable": bool,
    "warn_only": bool,
    "allow": [str],
}
#: Kind, name, the id of the names of the parts, their number, file, line, value, the ops before it, and storages.
ENTRIES = [(str, str, str, int, _TEXT_OR_NONE, _INT_OR_NONE, {str, int, float, type(None)}, int, [int])]
_PLACE = (_TEXT_OR_NONE, _INT_OR_NONE, int, _TEXT_OR_NONE, str)
#: Name, file, line, the CRC-32 of its text, module, phase, flags, scalars, generator, inputs and outputs.
OPS = [(str, *_PLACE, int, str, _TEXT_OR_NONE, [(str, int, str)], [(int, str)])]


def printable(text: str) -> str:
    """With a replacement character for each that is not."""
    return _UNPRINTABLE.sub("\ufffd", text)


def parsed(data: bytes) -> Any:
    """From JSON. Raises ValueError."""
    try:
        return json.loads(data)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def checked(value: Any, shape: Any) -> Any:
    """The value, with its text made printable. Raises ValueError."""
    if isinstance(shape, type | set):
        if type(value) is shape or (isinstance(shape, set) and type(value) in shape):
            return printable(value) if type(value) is str else value
    elif isinstance(shape, dict):
        if type(value) is dict and str in shape:
            return {printable(key): checked(member, shape[str]) for key, member in value.items()}
        if type(value) is dict and shape.keys() <= value.keys():
            return {key: checked(value[key], part) for key, part in shape.items()}
    elif type(value) is list and (isinstance(shape, list) or len(value) == len(shape)):
        shapes = shape * len(value) if isinstance(shape, list) else shape
        return [checked(member, part) for member, part in zip(value, shapes, strict=True)]
    raise ValueError("a field is missing or of the wrong type")
