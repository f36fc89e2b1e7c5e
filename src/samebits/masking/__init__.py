"""Takes secrets out of whatever samebits prints or writes down.

Each output passes all that it is about to show through `masked_copy`, before it wraps, cuts or escapes anything. So a
new field is masked without anyone's thinking of it. A command line goes through `masked` while it is still a list of
words, which keeps it a valid command. Nothing is ever compared or scored in its masked form.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from samebits.masking import names, patterns
from samebits.masking.known import Known
from samebits.masking.patterns import MASK, Found

__all__ = ["MASK", "learn", "masked", "masked_copy", "text_masker"]

T = TypeVar("T")

#: The field of an outcome that holds what the program printed, and so is never a name.
_PRINTED = "output"

_commands: dict[tuple[str, ...], None] = {}


class Masker(Protocol):
    def __call__(self, text: str, may_be_name: bool = True) -> str: ...


def learn(command: Sequence[str]) -> None:
    """From now on, mask the secrets of this command line wherever they stand. Those of `sys.argv` always are."""
    _commands[tuple(command)] = None


def masked(command: Sequence[str]) -> list[str]:
    """The words of a command line, without its secrets."""
    mask = text_masker()
    pairs = patterns.after_names(command)
    return [mask(_without(word, patterns.in_word(before, word)), may_be_name=False) for before, word in pairs]


def masked_copy(value: T) -> T:
    """The value without secrets in any string, through dataclasses, tuples, lists, sets and dicts."""
    found: T = _copied(value, text_masker())
    return found


def text_masker() -> Masker:
    """A function that masks one string, with the secrets that are known now."""
    # A recording asks at every step, and decoding the environment would cost more than the rest of that step.
    environment = tuple(getattr(os.environ, "_data", os.environ).items())
    return _masker((tuple(map(str, getattr(sys, "argv", ()))), *_commands), environment)


@functools.lru_cache(maxsize=1)
def _masker(commands: tuple[tuple[str, ...], ...], environment: tuple[tuple[bytes, bytes], ...]) -> Masker:
    values = _values(commands, [(os.fsdecode(name), os.fsdecode(value)) for name, value in environment])
    known = Known(values)

    @functools.lru_cache(maxsize=1 << 14)
    def mask(text: str, may_be_name: bool = True) -> str:
        return _without(text, [*known.in_text(text, may_be_name=may_be_name), *patterns.in_text(text, values)])

    return mask


def _values(commands: Iterable[Sequence[str]], variables: Iterable[tuple[str, str]]) -> dict[str, bool]:
    """Each secret, and whether it surely is one."""
    places = [
        (word, found)
        for command in commands
        for before, word in patterns.after_names(command)
        for found in patterns.in_word(before, word)
    ]
    for name, value in variables:
        if names.secrecy(name) and name != "PWD" and not patterns.is_path(value):
            places.append((value, Found(0, len(value), names.secrecy(name) == names.SURELY)))
        places += [(value, found) for found in patterns.by_shape(value)]
    values: dict[str, bool] = {}
    for text, found in places:
        for value, is_sure in _as_received(text, found):
            if value and MASK not in value:
                values[value] = is_sure or values.get(value, False)
    return values


def _as_received(text: str, found: Found) -> list[tuple[str, bool]]:
    """The forms in which a program may get it: without a shell's quotes, a header's scheme or a URL's user."""
    value = text[found.start : found.end].strip()
    if text.endswith("://", 0, found.start):
        _, colon, password = value.partition(":")
        return [(password, True)] if colon else [(value, False)]
    forms = [value, re.sub(r"(?i)^(?:bearer|basic|token)\s+", "", value)]
    with contextlib.suppress(ValueError):
        forms.append(" ".join(shlex.split(value)))
    if value[:1] in "\"'" and value[:1] == value[-1:]:
        forms = [value[1:-1], *forms[2:]]
    if text.endswith("?", 0, found.start):
        forms = [field.rpartition("=")[2] for field in value.split("&") if not patterns.is_plain(field.split("=")[-1])]
    return [(form.strip("\"'"), found.is_sure) for form in forms]


def _without(text: str, places: Iterable[Found]) -> str:
    kept: list[str] = []
    at = 0
    for start, end, _ in sorted(places):
        if start > at or not kept:
            kept += [text[at:start], MASK]
        at = max(at, end)
    return "".join([*kept, text[at:]])


def _copied(value: Any, mask: Masker) -> Any:
    """What was one object stays one."""
    copies: dict[int, Any] = {}

    def visit(each: Any, field: object = None) -> Any:
        if isinstance(each, str):
            return mask(each, field != _PRINTED)
        if each is None or isinstance(each, int | float):
            return each
        if id(each) not in copies:
            copies[id(each)] = _rebuilt(each, visit)
        return copies[id(each)]

    return visit(value)


def _rebuilt(value: Any, visit: Callable[..., Any]) -> Any:
    if dataclasses.is_dataclass(value):
        clone = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(clone, field.name, visit(getattr(value, field.name), field.name))
        return clone
    if isinstance(value, dict):
        members = copy.copy(value)
        members.clear()
        for key, member in value.items():
            name = visit(key)
            while name in members:  # Two names that differ only in a secret are still two.
                name += "'"
            members[name] = visit(member, key)
        return members
    if isinstance(value, list | tuple | set | frozenset):
        return getattr(value, "_make", type(value))(map(visit, value))
    return value
