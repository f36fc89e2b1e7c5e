"""Takes a saved value apart into entries with dotted names, each of which is read only when it is asked for."""

from __future__ import annotations

import argparse
import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from samebits.checkpoints.equality import Described, exact
from samebits.training.unpickling import Annotated, Inert, meaning

#: In the place of a tensor that is listed by other means.
LISTED = object()
_MAX_DEPTH, _MOST_VALUES = 100, 2_000_000
_PLAIN = (int, float, str, type(None))
_IN_A_MODULE = ("_parameters", "_buffers", "_modules")


@dataclass
class Entries:
    """All that one file or folder holds."""

    values: dict[str, Callable[[], Any]] = field(default_factory=dict)
    #: What holds the values: a list, a class. Some formats keep only names, so it counts only where both sides say.
    containers: dict[str, str] = field(default_factory=dict)
    #: Whether the format keeps only one name of tensors that are tied.
    drops_tied: bool = False

    def add(self, name: str, value: Any) -> None:
        """Add what is in a value. A function stands for the tensor or array that it reads."""
        for count, (path, leaf) in enumerate(_Walk(self.containers).leaves(value, name)):
            if count > _MOST_VALUES:
                raise ValueError(f"it has more than {_MOST_VALUES:,} entries")
            while path in self.values:  # A key with a dot in it can spell the path of another.
                path += "'"
            if leaf is not LISTED:
                self.values[path] = leaf if callable(leaf) else functools.partial(_itself, leaf)


def entries_of(value: Any) -> Entries:
    """Those of a file that holds this value."""
    entries = Entries()
    entries.add("", value)
    return entries


def _itself(value: Any) -> Any:
    return value


class _Walk:
    def __init__(self, containers: dict[str, str]) -> None:
        self._containers = containers
        #: By `id`, how deep each value lies that is being taken apart.
        self._open: dict[int, int] = {}

    def leaves(self, record: Any, name: str) -> Iterator[tuple[str, Any]]:
        if id(record) in self._open:
            yield name, Described(f"what holds it, {len(self._open) - self._open[id(record)]} up")
            return
        if len(self._open) > _MAX_DEPTH:
            raise RecursionError
        self._open[id(record)] = len(self._open)
        value = meaning(record)
        kind, members = self._members(value)
        if members:
            self._containers[name] = kind
            for key, member in members:
                yield from self.leaves(member, ".".join(filter(None, [name, key])))
        else:
            yield name or "value", Described(kind) if kind else value
        del self._open[id(record)]

    def _members(self, value: Any) -> tuple[str, list[tuple[str, Any]]]:
        """The kind of a container, and what is in it. Neither for a value that is compared as a whole."""
        if isinstance(value, type):
            return value.__name__, []
        if isinstance(value, Inert):
            return _object(value)
        if isinstance(value, Annotated):
            return value.kind, [("", value.tensor), ("(attributes)", value.state)][: 2 if value.state else 1]
        if isinstance(value, argparse.Namespace):
            return "argparse.Namespace", _named(vars(value))
        if isinstance(value, Mapping):
            odd_keys = sorted({type(key).__name__ for key in value} - {"str"})
            kind = f"dict with keys of {', '.join(odd_keys)}" if odd_keys else "dict"
            return kind if value else "{}", _named(value)
        if isinstance(value, np.ndarray) and value.dtype == object:
            return f"object{list(value.shape)}", _numbered(value.flat) if value.ndim else [("", value.item())]
        if isinstance(value, deque):
            return "collections.deque", _numbered(value) + (
                [] if value.maxlen is None else [("(arguments)", ((), value.maxlen))]
            )
        if not isinstance(value, list | tuple | set | frozenset) or all(isinstance(each, _PLAIN) for each in value):
            return "", []
        if isinstance(value, set | frozenset):
            return type(value).__name__, _numbered(sorted(value, key=self._order))
        return type(value).__name__, _numbered(value)

    def _order(self, member: Any) -> str:
        walk = _Walk({})
        walk._open = dict(self._open)
        leaves = [(name, exact(leaf() if callable(leaf) else leaf)) for name, leaf in walk.leaves(member, "")]
        return repr((leaves, walk._containers))


def _numbered(values: Any) -> list[tuple[str, Any]]:
    return [(str(at), value) for at, value in enumerate(values)]


def _named(mapping: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    members = []
    for at, (record, value) in enumerate(mapping.items()):
        key = meaning(record)
        parts = key if isinstance(key, tuple) else [key]
        if all(isinstance(part, (*_PLAIN, bytes, np.generic)) for part in parts):
            members.append((str(key) or "''", value))
        else:
            members += [(f"(key {at})", record), (f"(value {at})", value)]
    return members


def _object(record: Inert) -> tuple[str, list[tuple[str, Any]]]:
    kind, state = type(record).__name__, meaning(record.state)
    members = [*_numbered(record.items), *_named(dict(record.pairs))]
    if isinstance(state, dict):
        members += _module(state) if all(name in state for name in _IN_A_MODULE) else _named(state)
    elif state is not None:
        members.append(("(state)", state))
    if len(record.arguments) == 1 and not members:  # Such as a member of an enum.
        return kind, [("(value)", record.arguments[0])]
    return kind, [("(arguments)", record.arguments), *members] if record.arguments else members


def _module(state: dict[str, Any]) -> list[tuple[str, Any]]:
    """A module's tensors get the names that its `state_dict` has. Its tables of hooks are mostly empty."""
    members = [member for table in _IN_A_MODULE for member in _named(meaning(state[table]))]
    order = [name for name, _ in _named(meaning(state["_modules"]))]
    if order[1:] and order != [str(at) for at in range(len(order))]:  # For a Sequential, that is the model.
        members.append(("(order of modules)", order))
    rest = {name: value for name, value in state.items() if name not in _IN_A_MODULE}
    return members + [(name, value) for name, value in _named(rest) if not ("hooks" in name and _is_empty(value))]


def _is_empty(record: Any) -> bool:
    return isinstance(value := meaning(record), dict) and not value
