"""Finds the tensors in a value, and digests each under a name that doesn't depend on the order of dicts."""

from __future__ import annotations

import dataclasses
import numbers
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from samebits import devices
from samebits.recording.device import digest_later, settled
from samebits.recording.digest import digest_array, digest_tensor, digest_tensors
from samebits.recording.generators import is_generator_state
from samebits.recording.hashing import hash_text
from samebits.torch_internals import module_state

_MAX_DEPTH = 12
_PLAIN = (str, bytes, numbers.Number, type(None))
Seen = Callable[[Any, Any], None]


class Part(NamedTuple):
    """One tensor of a result."""

    name: str
    #: A function in place of the text, where the caller has allowed `later`.
    digest: Any
    storage: int = 0


def settled_parts(parts: list[Part]) -> list[Part]:
    """With the digests that were still on a device."""
    return [Part(name, settled(digest), storage) for name, digest, storage in parts]


def tensor_part(name: str, tensor: torch.Tensor, *, later: bool = True) -> list[Part]:
    """Its part, or none if it holds no data."""
    found = digest_later(tensor) if later and devices.MAY_USE_TRITON else digest_tensor(tensor)
    return [] if found is None else [Part(name, found[1], found[0])]


def tensor_parts(named: list[tuple[str, torch.Tensor]]) -> list[Part]:
    """`tensor_part` of each, but quicker."""
    if devices.MAY_USE_TRITON and any(devices.uses_triton(tensor) for _, tensor in named):
        return [part for name, tensor in named for part in tensor_part(name, tensor)]
    pairs = zip(named, digest_tensors([tensor for _, tensor in named]), strict=True)
    return [tuple.__new__(Part, (name, found[1], found[0])) for (name, _), found in pairs if found]  # Saves a frame.


def parts_of(
    value: object, *, objects: bool = False, scalars: bool = False, later: bool = True, seen: Seen | None = None
) -> list[Part]:
    """`objects` also looks into the attributes of any object, and `scalars` also takes numbers and strings.

    With `later`, the digests of tensors on a device stay there, which only `Results` knows how to handle.
    `seen` is called with the digest of each tensor or array, and with that itself.
    """
    if type(value) is torch.Tensor and seen is None:
        return tensor_part("", value, later=later)
    return list(_Walk(objects, scalars, later, seen).parts(value, "", 0))


def tensors_of(value: object) -> list[tuple[str, torch.Tensor]]:
    """Each tensor that `parts_of` finds in it, with its name."""
    walk = _Tensors()
    list(walk.parts(value, "", 0))
    return walk.found


def values_of(value: object) -> list[tuple[str, torch.Tensor]]:
    """As `tensors_of`, with numbers and NumPy arrays as tensors too."""
    walk = _Values()
    list(walk.parts(value, "", 0))
    return walk.found


class _Walk:
    def __init__(self, objects: bool, scalars: bool, later: bool, seen: Seen | None) -> None:
        self._objects, self._scalars, self._later, self._seen = objects, scalars, later, seen
        self._open: set[int] = set()
        self._numpy: Any = sys.modules.get("numpy")

    def parts(self, value: Any, name: str, depth: int) -> Iterator[Part]:
        is_array = self._numpy is not None and isinstance(value, self._numpy.ndarray)
        if is_array or isinstance(value, torch.Tensor):
            if depth and is_generator_state(value):
                return
            if not is_array:
                found = tensor_part(name, value, later=self._later)
            elif digest := digest_array(value):
                found = [Part(name, digest)]
            else:
                yield from self.parts(value.tolist(), name, depth + 1)
                return
            if self._seen and found:
                self._seen(found[0].digest, value)
            yield from found
        elif isinstance(value, _PLAIN) or (self._numpy is not None and isinstance(value, self._numpy.generic)):
            if self._scalars:
                yield Part(name, hash_text(repr(value)))
        elif depth < _MAX_DEPTH and id(value) not in self._open:
            self._open.add(id(value))
            for key, member in self._members(value):
                yield from self.parts(member, f"{name}.{key}" if name else key, depth + 1)
            self._open.discard(id(value))

    def _members(self, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, Mapping):
            yield from ((_key_name(key), member) for key, member in list(value.items()))
            if self._scalars:
                yield from (("(key)", key) for key in value)
        elif isinstance(value, list | tuple | range) or type(value).__name__ == "deque":
            yield from ((str(index), member) for index, member in enumerate(value))
        elif isinstance(value, set | frozenset):
            yield from (("*", member) for member in value)
        elif isinstance(value, torch.nn.Module):
            yield from module_state(value)
        elif isinstance(value, torch.optim.Optimizer):
            yield from value.state_dict().items()
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            yield from ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
        elif self._objects and not isinstance(value, type | FunctionType | ModuleType):
            yield from list(getattr(value, "__dict__", {}).items())


class _Tensors(_Walk):
    def __init__(self) -> None:
        super().__init__(objects=True, scalars=False, later=False, seen=None)
        self.found: list[tuple[str, torch.Tensor]] = []

    def parts(self, value: Any, name: str, depth: int) -> Iterator[Part]:
        if not isinstance(value, torch.Tensor):
            yield from super().parts(value, name, depth)
        elif not (depth and is_generator_state(value)):
            self.found.append((name, value))


class _Values(_Tensors):
    def parts(self, value: Any, name: str, depth: int) -> Iterator[Part]:
        is_array = self._numpy is not None and isinstance(value, self._numpy.ndarray | self._numpy.generic)
        if is_array and value.dtype.kind in "biufc":
            value = torch.tensor(value.copy())
        elif isinstance(value, int | float):
            value = torch.tensor(value, dtype=torch.float64)
        return super().parts(value, name, depth)


def _key_name(key: object) -> str:
    """Paths and addresses change between runs that are otherwise the same, so they don't name anything."""
    if isinstance(key, str):
        return "*" if os.sep in key and os.path.splitext(key)[1] else key
    return str(key) if isinstance(key, int) else "*"
