"""Reads a torch.distributed.checkpoint folder. PyTorch's own reader unpickles its metadata, which can run code."""

from __future__ import annotations

import functools
import io
import json
import math
import pickle
from pathlib import Path
from typing import Any

import torch

from samebits.checkpoints.readers import Entries, flattened, load_safely
from samebits.training import shelf

#: In place of what is listed among the tensors.
_TENSOR = object()
_DESCRIPTIONS = ("torch.distributed.checkpoint.", "pathlib", "torch.serialization._get_layout")


class _Inert:
    """Stands for each class that describes the checkpoint. It only holds what the pickle gives it."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"state": state})


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return tuple if name == "Size" else vars(torch)[name]
        if f"{module}.{name}".startswith(_DESCRIPTIONS):
            return type("Inert", (_Inert,), {})
        raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")


def open_folder(folder: Path) -> Entries:
    with open(folder / ".metadata", "rb") as file:
        metadata = _Unpickler(file).load()
    pieces: dict[str, list[tuple[Any, Any]]] = {}
    for index, place in metadata.storage_data.items():
        pieces.setdefault(index.fqn, []).append((getattr(index, "offset", None), place))
    entries: Entries = {}
    for name, description in metadata.state_dict_metadata.items():
        if hasattr(description, "chunks"):
            entries[name] = functools.partial(_tensor, folder, name, description, pieces.get(name, []))
        else:
            entries |= flattened(_piece(folder, pieces[name][0][1]), name)
    return entries | _plain_values(folder) if (folder / shelf.SUMS).exists() else entries


def _plain_values(folder: Path) -> Entries:
    """What `save_checkpoint` keeps beside the tensors."""
    head = json.loads((folder / shelf.VALUES).read_bytes())
    nodes = head["entries"] | {f"{name}@{rank}": each[name] for rank, each in enumerate(head["ranks"]) for name in each}
    return flattened({name: plain for name, node in nodes.items() if (plain := _plain(node)) is not _TENSOR}, "")


def _plain(node: Any) -> Any:
    if isinstance(node, list):
        return ["tensor" if (plain := _plain(each)) is _TENSOR else plain for each in node]
    if not isinstance(node, dict):
        return node
    if node["is"] in ("tensor", "object"):
        return _TENSOR if node["is"] == "tensor" else _plain(node["state"])
    if "dict" in node["is"].lower():
        return {str(key): plain for key, each in node["of"] if (plain := _plain(each)) is not _TENSOR} or _TENSOR
    return _plain(node["of"])


def _piece(folder: Path, place: Any) -> Any:
    if Path(place.relative_path).name != place.relative_path:
        raise ValueError("its metadata names a file outside the folder")
    if getattr(place, "transform_descriptors", None):
        raise ValueError("it was written with an extension, such as compression")
    with open(folder / place.relative_path, "rb") as file:
        file.seek(place.offset)
        return load_safely(io.BytesIO(file.read(place.length)))


def _tensor(folder: Path, name: str, description: Any, pieces: list[tuple[Any, Any]]) -> torch.Tensor:
    """Put together from the shards, so that the number of ranks does not matter."""
    whole, covered = torch.zeros(description.size, dtype=description.properties.state[0]), 0
    for offsets, place in pieces:
        shard = _piece(folder, place)
        whole[tuple(slice(at, at + size) for at, size in zip(offsets or (), shard.shape, strict=True))] = shard
        covered += shard.numel()
    if covered != math.prod(description.size):
        raise ValueError(f"the shards of {name} do not cover it")
    return whole
