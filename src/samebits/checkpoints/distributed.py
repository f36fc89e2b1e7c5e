"""The entries of a torch.distributed.checkpoint folder, with those that `save_checkpoint` keeps beside the tensors."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from samebits.checkpoints.entries import LISTED, Entries
from samebits.checkpoints.readers import reading
from samebits.errors import SamebitsError
from samebits.training import values
from samebits.training.directory import METADATA, SUMS, VALUES, Damaged
from samebits.training.reader import Reader


def own_files(folder: Path) -> list[Path]:
    """The files that make up the checkpoint in a folder, if it has one. Others may lie beside them."""
    if not (folder / METADATA).is_file():
        return []
    ours = [folder / SUMS, folder / VALUES] if (folder / SUMS).exists() else []
    return [folder / METADATA, *sorted(folder.glob("*.distcp")), *ours]


class _States(values.Decoder):
    """Gives the states of objects and generators, and leaves out tensors, which are entries already."""

    def decode(self, node: Any) -> Any:
        kind = node["is"] if isinstance(node, dict) else None
        if kind in ("object", "generator"):
            return self.decode(node["state" if kind == "object" else "of"])
        return LISTED if kind == "tensor" else super().decode(node)


def read_folder(folder: Path) -> Entries:
    """Raises SamebitsError."""
    with reading(folder):
        try:
            reader, entries = Reader(folder), Entries()
        except Damaged as error:
            raise SamebitsError(f"{folder}/{error}") from error
        for name in reader.names():
            entries.add(
                name, functools.partial(reader.tensor, name) if reader.is_tensor(name) else reader.pickled(name)
            )
        if (folder / SUMS).exists():
            _add_plain_values(folder, reader, entries)
        return entries


def _add_plain_values(folder: Path, reader: Reader, entries: Entries) -> None:
    def bytes_of_array(node: dict[str, Any]) -> Any:
        entries.values.pop(node["key"], None)
        return reader.tensor(node["key"])

    head = values.parsed((folder / VALUES).read_bytes())
    nodes = head["entries"] | {f"{name}@{rank}": each[name] for rank, each in enumerate(head["ranks"]) for name in each}
    for name, node in nodes.items():
        entries.add(name, _States(bytes_of_array).decode(node))
