"""Reads a torch.distributed.checkpoint folder, for `load_checkpoint` and for `samebits diff` alike.

PyTorch's own reader unpickles the metadata, which can run code.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch

from samebits.training.archives import read_archive
from samebits.training.directory import METADATA, Damaged
from samebits.training.unpickling import in_memory, meaning, unpickled, unpickled_legacy


class Reader:
    """Only the metadata is read at once. A damaged file can raise any error."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with open(folder / METADATA, "rb") as file:
            metadata = getattr(unpickled(file), "state", None)
        if not isinstance(metadata, dict):
            raise Damaged(f"{METADATA} does not describe a checkpoint")
        #: Where each shard lies in the files, by the name of its entry and its offsets in the whole.
        self._places = {
            (index.state["fqn"], meaning(index.state.get("offset"))): place.state
            for index, place in meaning(metadata["storage_data"]).items()
        }
        self._entries = {name: each.state for name, each in meaning(metadata["state_dict_metadata"]).items()}

    def names(self) -> list[str]:
        """Those of all entries."""
        return list(self._entries)

    def files(self) -> set[str]:
        """The names of those that hold the entries."""
        return {place["relative_path"] for place in self._places.values()}

    def is_tensor(self, name: str) -> bool:
        """Any other entry is a pickle."""
        return "chunks" in (self._entries[name] or ())

    def pickled(self, name: str, offsets: tuple[int, ...] | None = None) -> Any:
        """An entry that is no tensor, or one shard of a tensor, as the unpickler gives it."""
        place = self._places[name, offsets]
        if Path(place["relative_path"]).name != place["relative_path"]:
            raise ValueError("its metadata names a file outside the folder")
        if place.get("transform_descriptors"):
            raise ValueError("it was written with an extension, such as compression")
        with open(self._folder / place["relative_path"], "rb") as file:
            file.seek(place["offset"])
            data = file.read(place["length"])
        return (read_archive if data.startswith(b"PK") else unpickled_legacy)(*in_memory(data))

    def form(self, name: str) -> torch.Tensor:
        """A tensor without data that has the shape and dtype of the saved one."""
        entry = self._entries[name]
        return torch.empty(meaning(entry["size"]), dtype=meaning(entry["properties"].state[0]), device="meta")

    def tensor(self, name: str, strides: list[int] | None = None) -> torch.Tensor:
        """Put together from the shards, so that the number of ranks does not matter."""
        form = self.form(name)
        whole = torch.empty_strided(form.shape, strides or form.stride(), dtype=form.dtype, device="cpu").zero_()
        self.fill(whole, name, (0,) * form.dim())
        return whole

    def fill(self, part: torch.Tensor, name: str, corner: tuple[int, ...]) -> None:
        """Fill `part` with the block of a tensor that begins at `corner`. Only the shards that it needs are read."""
        covered, is_whole = 0, part.shape == self.form(name).shape
        for chunk in self._entries[name]["chunks"]:
            offsets, sizes = meaning(chunk.state["offsets"]), meaning(chunk.state["sizes"])
            overlap = [
                range(max(ours, theirs), min(ours + our_size, theirs + their_size))
                for ours, our_size, theirs, their_size in zip(corner, part.shape, offsets, sizes, strict=True)
            ]
            if is_whole or all(overlap):  # An empty shard may be damaged too.
                shard = meaning(self.pickled(name, offsets))()
                if (shard.dtype, shard.shape) != (part.dtype, sizes):
                    raise ValueError(f"a shard of {name} has another dtype or shape than its metadata gives")
                part[_within(overlap, corner)] = shard[_within(overlap, offsets)]
                covered += math.prod(map(len, overlap))
        if covered != part.numel():
            raise ValueError(f"the shards of {name} do not cover it")


def _within(block: list[range], corner: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(side.start - at, side.stop - at) for side, at in zip(block, corner, strict=True))
