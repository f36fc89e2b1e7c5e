"""Reads a torch.distributed.checkpoint folder. PyTorch's own reader unpickles its metadata, which can run code."""

from __future__ import annotations

import functools
import math
from argparse import Namespace
from collections import deque
from pathlib import Path
from typing import Any

import torch

from samebits.checkpoints.entries import LISTED, Entries
from samebits.checkpoints.readers import loaded, reading
from samebits.checkpoints.unpickling import meaning, unpickled
from samebits.errors import SamebitsError
from samebits.training import shelf, values

METADATA = ".metadata"
#: Those that may hold tensors. Any other value is decoded as `load_checkpoint` does it.
_CONTAINERS: dict[str, Any] = {"dict": dict, "OrderedDict": dict, "Counter": dict, "defaultdict": dict, "tuple": tuple}


def own_files(folder: Path) -> list[Path]:
    """The files that make up the checkpoint in a folder, if it has one. Others may lie beside them."""
    if not (folder / METADATA).is_file():
        return []
    ours = [folder / shelf.SUMS, folder / shelf.VALUES] if (folder / shelf.SUMS).exists() else []
    return [folder / METADATA, *sorted(folder.glob("*.distcp")), *ours]


def read_folder(folder: Path) -> Entries:
    """Raises SamebitsError."""
    with reading(folder):
        with open(folder / METADATA, "rb") as file:
            metadata = unpickled(file).state
        if not isinstance(metadata, dict):
            raise SamebitsError(f"{folder / METADATA} does not describe a checkpoint")
        pieces: dict[str, list[tuple[Any, Any]]] = {}
        for index, place in meaning(metadata["storage_data"]).items():
            pieces.setdefault(index.state["fqn"], []).append((meaning(index.state.get("offset")), place.state))
        entries = Entries()
        for name, description in meaning(metadata["state_dict_metadata"]).items():
            if "chunks" in (description.state or ()):
                entries.add(name, functools.partial(_tensor, folder, name, description.state, pieces.get(name, [])))
            else:
                entries.add(name, _piece(folder, pieces[name][0][1]))
        if (folder / shelf.SUMS).exists():
            _add_plain_values(folder, entries)
        return entries


def _add_plain_values(folder: Path, entries: Entries) -> None:
    """What `save_checkpoint` keeps beside the tensors."""
    head, tensors = values.parsed((folder / shelf.VALUES).read_bytes()), dict(entries.values)

    def bytes_of_array(node: dict[str, Any]) -> Any:
        entries.values.pop(node["key"], None)
        return tensors[node["key"]]()

    def plain(node: Any) -> Any:
        if isinstance(node, list):
            return [plain(each) for each in node]
        kind = node["is"] if isinstance(node, dict) else ""
        if kind == "tensor":
            return LISTED
        if kind in ("object", "generator"):
            return plain(node["state"] if kind == "object" else node["of"])
        if kind in _CONTAINERS:
            return _CONTAINERS[kind](plain(node["of"]))
        if kind in ("deque", "Namespace"):
            return deque(plain(node["of"]), node["most"]) if kind == "deque" else Namespace(**plain(node["of"]))
        return values.decoded({"": node}, bytes_of_array, lambda: None)[""]

    nodes = head["entries"] | {f"{name}@{rank}": each[name] for rank, each in enumerate(head["ranks"]) for name in each}
    for name, node in nodes.items():
        entries.add(name, plain(node))


def _piece(folder: Path, place: dict[str, Any]) -> Any:
    if Path(place["relative_path"]).name != place["relative_path"]:
        raise ValueError("its metadata names a file outside the folder")
    if place.get("transform_descriptors"):
        raise ValueError("it was written with an extension, such as compression")
    with open(folder / place["relative_path"], "rb") as file:
        file.seek(place["offset"])
        return loaded(file.read(place["length"]))


def _tensor(folder: Path, name: str, description: dict[str, Any], pieces: list[tuple[Any, Any]]) -> torch.Tensor:
    """Put together from the shards, so that the number of ranks does not matter."""
    shape = meaning(description["size"])
    whole, covered = torch.zeros(shape, dtype=meaning(description["properties"].state[0])), 0
    for offsets, place in pieces:
        shard = meaning(_piece(folder, place))()
        if shard.dtype != whole.dtype:
            raise ValueError(f"a shard of {name} has another dtype than the whole")
        whole[tuple(slice(at, at + size) for at, size in zip(offsets or (), shard.shape, strict=True))] = shard
        covered += shard.numel()
    if covered != math.prod(shape):
        raise ValueError(f"the shards of {name} do not cover it")
    return whole
