"""The states of generators, global and private. Import this only once torch is imported."""

from __future__ import annotations

import contextlib
import pickle
import random
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy.random
import torch

from samebits.recording.digest import Quiet, digest_tensor
from samebits.recording.hashing import hash_text

_KINDS = (torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState)
_NOT_SEARCHED = (type, types.ModuleType, types.FunctionType, torch.Tensor)
#: A longer container holds data, and not parts of the program.
_MOST_MEMBERS = 200


def global_ones() -> dict[str, Any]:
    """The modules `random` and `numpy.random` stand for theirs."""
    of_devices = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    found = {"random": random, "numpy": numpy.random, "torch": torch.default_generator}
    return found | {f"cuda:{index}": generator for index, generator in enumerate(of_devices)}


def is_generator(value: object) -> bool:
    """Whether it is one whose state can be kept."""
    return issubclass(type(value), _KINDS) and not isinstance(value, random.SystemRandom)


def state_of(generator: Any) -> Any:
    """In the form that `set_state` takes."""
    if isinstance(generator, torch.Generator):
        with Quiet():
            return generator.get_state()
    if isinstance(generator, numpy.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    """Put back what `state_of` gave."""
    if isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    elif isinstance(state, dict) and state["bit_generator"] == "MT19937":  # It reads a list much faster than an array.
        generator.set_state(state | {"state": state["state"] | {"key": state["state"]["key"].tolist()}})
    else:
        generator.set_state(state)


def digest_of(generator: Any) -> str:
    """Of its state."""
    state = state_of(generator)
    found = digest_tensor(state) if isinstance(state, torch.Tensor) else None
    return found[1] if found else hash_text(pickle.dumps(_plain(state), 2).hex())


def _plain(state: Any) -> Any:
    """Pickles of equal values differ by which of their parts are one object."""
    if isinstance(state, dict):
        return repr([(key, _plain(each)) for key, each in state.items()])
    return state.tobytes().hex() if isinstance(state, numpy.ndarray) else state


def digest() -> str:
    """Of the states of all global ones."""
    return hash_text("".join(map(digest_of, global_ones().values())))


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """Afterwards the global ones are as they were."""
    states = [(generator, state_of(generator)) for generator in global_ones().values()]
    try:
        yield
    finally:
        for generator, state in states:
            set_state(generator, state)


def within(roots: Mapping[str, object], *, depth: int) -> dict[str, Any]:
    """The private generators that are `reachable`, by their paths."""
    shared = {
        id(getattr(each, "__self__", each))
        for each in (torch.default_generator, random.getstate, numpy.random.get_state)
    }
    return {path: each for path, each in reachable(roots, depth=depth) if is_generator(each) and id(each) not in shared}


def reachable(roots: Mapping[str, object], *, depth: int) -> Iterator[tuple[str, Any]]:
    """The objects that attributes and short containers lead to, each under its shortest path."""
    seen: dict[int, object] = {}
    level = list(roots.items())
    for _ in range(depth + 1):
        level, current = [], level
        for path, value in current:
            if id(value) not in seen:
                seen[id(value)] = value
                yield path, value
                level += [] if is_generator(value) else _members(path, value)


def _members(path: str, value: Any) -> list[tuple[str, object]]:
    kind = type(value)
    if kind in (list, tuple, dict):
        pairs = () if len(value) > _MOST_MEMBERS else value.items() if kind is dict else enumerate(value)
        return [(f"{path}[{key!r}]", member) for key, member in pairs if type(key) in (str, int)]
    if not issubclass(kind, _NOT_SEARCHED):
        with contextlib.suppress(AttributeError, TypeError):  # Without running a `__getattr__` of the program's.
            return [(f"{path}.{key}", member) for key, member in object.__getattribute__(value, "__dict__").items()]
    return []


def is_generator_state(value: Any) -> bool:
    """Whether a tensor or an array is the state of one of torch's or NumPy's generators.

    One that mattered shows in other results, and an unused one is no result.
    """
    if getattr(value, "is_nested", False) or value.ndim != 1:
        return False
    return (str(value.dtype), len(value)) in {("torch.uint8", 5056), ("uint32", 624)}
