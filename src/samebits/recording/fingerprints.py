"""`samebits.fingerprint`. People keep fingerprints in files, so a value's must never change between releases.

It is a tree of SHA-256 digests. Each node is the digest of a tag, a zero byte, and then a leaf's bytes or the digests
of the members. Nothing is passed over: a value of an unknown kind is an error.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import os
import struct
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, MappingView, Set
from typing import Any

import numpy as np
import torch

from samebits import torch_internals as internals
from samebits.recording.digest import Quiet, logical_bytes


def fingerprint(value: object, *, gather: bool = False) -> str:
    """64 hexadecimal digits that change if any bit of `value` does.

    It takes tensors, arrays, numbers, strings, anything with a `state_dict` (modules, optimizers, schedulers), and
    containers and dataclasses of these. Device, strides and the order of a dict's keys don't count.

    Of a DTensor it covers this rank's shard. With `gather`, every rank must call it, and it covers all that they
    hold: the shards, the replicas, and the stages of a pipeline.
    """
    nodes = [_Tree(gather=gather).node(value, "value")]
    if gather and torch.distributed.is_available() and torch.distributed.is_initialized():
        nodes *= torch.distributed.get_world_size()
        torch.distributed.all_gather_object(nodes, nodes[0])
    return _root(*nodes).hex()


def with_parts(value: object) -> tuple[str, dict[str, str]]:
    """The fingerprint, and by its path the start of that of each leaf."""
    tree = _Tree()
    return _root(tree.node(value, "value")).hex(), tree.leaves


def _digest(tag: str, chunks: Iterable[Any]) -> bytes:
    state = hashlib.sha256(tag.encode() + b"\0")
    for chunk in chunks:
        state.update(chunk)
    return state.digest()


#: A digest, a list of nodes, or a dict of them by the digest of the key and how often that has come before.
_Node = Any


def _root(*nodes: _Node) -> bytes:
    """Of one value as each rank has it. Their dicts are joined, and ranks that differ give a digest of their own."""
    if all(isinstance(each, dict) for each in nodes):
        keys = {key for each in nodes for key in each}
        return _digest("dict", sorted(key[0] + _root(*(x[key] for x in nodes if key in x)) for key in keys))
    if all(isinstance(each, list) and len(each) == len(nodes[0]) for each in nodes):
        return _digest("list", [_root(*members) for members in zip(*nodes, strict=True)])
    digests = sorted({each if isinstance(each, bytes) else _root(each) for each in nodes})
    return digests[0] if len(digests) == 1 else _digest("ranks", digests)


class _Tree:
    def __init__(self, *, gather: bool = False) -> None:
        self._gather = gather
        self.leaves: dict[str, str] = {}
        self._open: set[int] = set()

    def node(self, value: Any, path: str) -> _Node:
        if self._gather and isinstance(value, torch.Tensor) and hasattr(value, "placements"):
            value = _gathered(value, path)
        if (digest := _leaf(value, path)) is not None:
            self.leaves[path] = digest.hex()[:16]
            return digest
        if id(value) in self._open:
            raise ValueError(f"cannot fingerprint {path}, which contains itself")
        self._open.add(id(value))
        node = self._container(value, path)
        self._open.remove(id(value))
        return node

    def _container(self, value: Any, path: str) -> _Node:
        if isinstance(value, type):
            raise TypeError(f"cannot fingerprint {path}, which is the class {value.__name__}")
        if callable(getattr(value, "state_dict", None)):
            return self.node(value.state_dict(), path)
        if isinstance(value, Mapping):
            members, seen = {}, Counter[bytes]()
            for key, each in value.items():
                seen[digest := _root(_Tree().node(key, path))] += 1
                members[digest, seen[digest]] = self.node(each, f"{path}[{key!r:.80}]")
            return members
        if dataclasses.is_dataclass(value):
            return self.node({field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, path)
        if isinstance(value, Set):
            digest = _digest("set", sorted(_root(_Tree().node(each, path)) for each in value))
            self.leaves[path] = digest.hex()[:16]
            return digest
        if isinstance(value, list | tuple | range | deque | Iterator | MappingView):
            return [self.node(each, f"{path}[{at}]") for at, each in enumerate(value)]  # type: ignore[arg-type]
        if isinstance(value, np.ma.MaskedArray):
            return self.node({"data": value.filled(), "mask": np.ma.getmaskarray(value)}, path)
        if isinstance(value, np.ndarray):  # Of objects, or of records, between whose fields the padding is arbitrary.
            names = value.dtype.names
            return self.node({name: value[name] for name in names} if names else value.tolist(), path)
        if (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.DataFrame | pandas.Series):
            frame = pandas.DataFrame(value)
            columns = [frame.iloc[:, at].to_numpy() for at in range(frame.shape[1])]  # Each in its own dtype.
            labels = {"index": frame.index.to_numpy(), "columns": frame.columns.to_numpy()}
            return self.node({**labels, "values": columns}, path)
        raise TypeError(f"cannot fingerprint {path}, whose type is {type(value).__name__}")


def _gathered(tensor: Any, path: str) -> Any:
    if any(each.is_partial() for each in tensor.placements):
        raise ValueError(f"cannot gather {path}, whose ranks hold terms of a sum that has no fixed order")
    return tensor.detach().full_tensor()


def _leaf(value: Any, path: str) -> bytes | None:
    if isinstance(value, torch.Tensor):
        return _tensor(value, path)
    if isinstance(value, enum.Enum):
        return _digest("enum", [str(value.name).encode()])
    if isinstance(value, str | os.PathLike):
        return _digest("str", [os.fsdecode(value).encode(errors="surrogatepass")])
    if isinstance(value, bytes | bytearray):
        return _digest("bytes", [value])
    if isinstance(value, float | complex):
        return _digest("number", [struct.pack("<dd?", value.real, value.imag, isinstance(value, complex))])
    if isinstance(value, int):
        return _digest("bool" if isinstance(value, bool) else "int", [f"{value:x}".encode()])
    if value is None or isinstance(value, torch.dtype | torch.device):
        return _digest("name", [str(value).encode()])
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, np.ma.MaskedArray):
        return _array(np.asarray(value), path)
    return None


def _array(array: Any, path: str) -> bytes | None:
    if array.dtype.hasobject or array.dtype.names:
        return None
    if array.dtype.char in "gG":
        raise TypeError(f"cannot fingerprint {path}, since a long double has bytes that hold nothing")
    flat = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1)
    return _digest(f"{flat.dtype}{list(array.shape)}", [flat.view("u1")] if flat.nbytes else [])


def _tensor(tensor: torch.Tensor, path: str) -> bytes:
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor) or internals.is_fake(tensor):
        raise ValueError(f"cannot fingerprint {path}, a tensor that holds no data")
    with internals.no_function_modes():
        tag = f"{str(tensor.dtype).removeprefix('torch.')}{[] if tensor.is_nested else list(tensor.shape)}"
        parts = internals.inner_tensors(tensor)
    if parts is not None:
        return _digest(f"{tensor.layout} {tag}", [_tensor(part, path) for part in parts])
    with Quiet():
        if internals.is_transformed(tensor) or (tensor.numel() and not tensor.untyped_storage().nbytes()):
            raise ValueError(f"cannot fingerprint {path}, a tensor whose data is out of reach")
        return _digest(tag, logical_bytes(tensor))
