"""A saved value as JSON, with its tensors taken out. Reading builds only the types that are listed here.

None, booleans, strings, integers, finite floats and lists stand for themselves. Anything else is an object whose "is"
names its kind.
"""

from __future__ import annotations

import argparse
import base64
import json
import math
import random
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from samebits.recording import generators

_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size}
_DEFAULTS: dict[str, Any] = {each.__name__: each for each in (list, dict, set, int, float)}
_GENERATORS: dict[str, Any] = {
    "torch": torch.Generator,
    "random": random.Random,
    "numpy": np.random.Generator,
    "RandomState": np.random.RandomState,
}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_MAX_DEPTH, _MOST_INLINE_BYTES = 64, 4096
#: A dict takes three levels, and the file has a few of its own.
_MAX_JSON_DEPTH = 3 * _MAX_DEPTH + 16
_ADVICE = "a checkpoint holds tensors, arrays, generators, plain values, containers and objects with a state_dict"


@dataclass
class Stateful:
    """The state of an object, which is loaded into one that the program makes."""

    state: Any


def has_state(value: Any) -> bool:
    """Whether it is an object with a `state_dict` that can be loaded."""
    return not isinstance(value, type) and hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def parsed(data: bytes) -> Any:
    """The JSON of a checkpoint. Raises ValueError, also if it is deeper than any that `encode` makes."""
    too_deep = ValueError("its values are nested too deeply")
    try:
        whole = json.loads(data)
    except RecursionError as error:
        raise too_deep from error
    level = [whole]
    for _ in range(_MAX_JSON_DEPTH):
        groups = (node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list))
        level = [member for group in groups for member in group]
    if level:
        raise too_deep
    return whole


def holds_object(node: Any) -> bool:
    """Whether the state of an object lies anywhere in an encoded value."""
    if isinstance(node, dict):
        return node["is"] == "object" or holds_object(node.get("of"))
    return isinstance(node, list) and any(map(holds_object, node))


def encode(value: Any, path: str, keep: Callable[[str, torch.Tensor], Any], depth: int = 0) -> Any:
    """`keep` takes each tensor, and gives what stands for it."""

    def member(each: Any, key: object) -> Any:
        return encode(each, f"{path}.{key}", keep, depth + 1)

    def members(each: Any) -> list[Any]:
        return [member(one, at) for at, one in enumerate(each)]

    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if depth > _MAX_DEPTH:
        raise TypeError(f"cannot save {path[:80]}..., which contains itself or is nested too deeply")
    if isinstance(value, torch.Tensor):
        return keep(path, value)
    if has_state(value):
        if holds_object(state := encode(value.state_dict(), path, keep, depth + 1)):
            raise TypeError(f"cannot save {path}, whose state_dict holds an object in place of that object's state")
        return {"is": "object", "state": state}
    if generators.is_generator(value):
        name = next(name for name, each in _GENERATORS.items() if isinstance(value, each))
        device = {"device": str(value.device)} if name == "torch" else {}
        return {"is": "generator", "kind": name, **device, "of": member(generators.state_of(value), "state")}
    if kind is list:
        return members(value)
    if kind in _SEQUENCES.values():
        return {"is": kind.__name__, "of": members(sorted(value, key=repr) if kind in (set, frozenset) else value)}
    if kind is deque:
        return {"is": "deque", "of": members(value), "most": value.maxlen}
    if kind is argparse.Namespace:
        return {"is": "Namespace", "of": encode(vars(value), path, keep, depth + 1)}
    if kind in _MAPPINGS.values() or (kind is defaultdict and value.default_factory in _DEFAULTS.values()):
        found = {"is": kind.__name__, "of": [[member(key, "key"), member(each, key)] for key, each in value.items()]}
        found |= {"default": value.default_factory.__name__} if kind is defaultdict else {}
        # A module's state_dict carries the version of each layer beside its entries.
        return found | ({"versions": member(value._metadata, "versions")} if hasattr(value, "_metadata") else {})
    return _encode_leaf(value, path, keep)


def _encode_leaf(value: Any, path: str, keep: Callable[[str, torch.Tensor], Any]) -> Any:
    kind = type(value)
    if (kind is np.ndarray or isinstance(value, np.generic)) and not (value.dtype.hasobject or value.dtype.names):
        raw: Any = value.tobytes()
        raw = torch.frombuffer(bytearray(raw), dtype=torch.uint8) if len(raw) > _MOST_INLINE_BYTES else raw
        shape = list(value.shape) if kind is np.ndarray else None
        return {"is": "array", "dtype": value.dtype.str, "shape": shape, "of": encode(raw, path, keep)}
    if kind in (float, complex):
        return {"is": kind.__name__, "of": struct.pack("<dd", value.real, value.imag).hex()}
    if kind is bytes:
        return {"is": "bytes", "of": base64.b64encode(value).decode()}
    if isinstance(value, PurePath):
        return {"is": "Path", "of": str(value)}
    if kind in (torch.dtype, torch.device):
        return {"is": kind.__name__, "of": str(value)}
    raise TypeError(f"cannot save {path}, which is a {kind.__name__}: {_ADVICE}, since loading it runs no code")


class Decoder:
    """Undoes `encode`. `tensor_of` reads the tensor that a node stands for."""

    def __init__(self, tensor_of: Callable[[dict[str, Any]], torch.Tensor]) -> None:
        self._tensor_of = tensor_of

    def decode(self, node: Any) -> Any:
        """The value, with a `Stateful` for each object."""
        if isinstance(node, list):
            return [self.decode(each) for each in node]
        if not isinstance(node, dict):
            return node
        kind = node["is"]
        if kind == "tensor":
            return self._tensor_of(node)
        if kind == "object":
            return Stateful(self.decode(node["state"]))
        if kind == "array":
            raw = Decoder(self._tensor_of).decode(node["of"])  # A subclass that leaves tensors out still needs these.
            buffer: Any = bytearray(raw) if isinstance(raw, bytes) else raw.numpy()
            array = np.ndarray(node["shape"] or (), _without_objects(np.dtype(node["dtype"])), buffer)
            return array[()] if node["shape"] is None else array
        of = self.decode(node["of"])
        if kind in _MAPPINGS or kind == "defaultdict":
            found: Any = _MAPPINGS[kind](dict(of)) if kind in _MAPPINGS else defaultdict(_DEFAULTS[node["default"]], of)
            if "versions" in node:
                found._metadata = self.decode(node["versions"])
            return found
        if kind == "generator":
            generators.set_state(generator := _new_generator(node, of), of)
            return generator
        if kind == "deque":
            return deque(of, node["most"])
        return (_SEQUENCES | _LEAVES)[kind](of)


def _new_generator(node: dict[str, Any], state: Any) -> Any:
    if node["kind"] in ("torch", "random"):
        return torch.Generator(node["device"]) if "device" in node else random.Random(0)
    name = _BIT_GENERATORS[_BIT_GENERATORS.index(state["bit_generator"])]
    return _GENERATORS[node["kind"]](getattr(np.random, name)(0))


def _without_objects(dtype: Any) -> Any:
    if dtype.hasobject:
        raise ValueError("it has an array of objects")
    return dtype


def _dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name.removeprefix("torch.")), torch.dtype):
        raise ValueError(f"this PyTorch has no {name}")
    return dtype


_LEAVES: dict[str, Any] = {
    "float": lambda text: struct.unpack("<dd", bytes.fromhex(text))[0],
    "complex": lambda text: complex(*struct.unpack("<dd", bytes.fromhex(text))),
    "bytes": base64.b64decode,
    "Path": Path,
    "Namespace": lambda members: argparse.Namespace(**members),
    "dtype": _dtype_named,
    "device": torch.device,
}
