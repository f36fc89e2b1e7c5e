"""The tensors of a checkpoint, written and read by torch.distributed.checkpoint."""

from __future__ import annotations

import contextlib
import errno
import os
import pickle
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from samebits.training.ranks import world
from samebits.training.shelf import Damaged

METADATA = ".metadata"
_PACKAGE = "torch.distributed.checkpoint"
#: All that the metadata of tensors needs. That of pickled entries is left out, since loading those runs code.
_DESCRIPTIONS = {
    *(
        f"{_PACKAGE}.metadata.{name}"
        for name in ("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata")
    ),
    f"{_PACKAGE}.metadata.TensorProperties",
    f"{_PACKAGE}.metadata._MEM_FORMAT_ENCODING",
    f"{_PACKAGE}.filesystem._StorageInfo",
    "torch.serialization._get_layout",
    "torch.Size",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":  # Where it was written, which is of no use.
            return lambda *parts: None
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_dtype or f"{module}.{name}" in _DESCRIPTIONS):
            raise Damaged(f"{METADATA} holds a pickled {module}.{name}, and reading that could run code")
        return super().find_class(module, name)


def read_metadata(checkpoint: Path, checked_files: set[str]) -> Any:
    with open(checkpoint / METADATA, "rb") as file:
        metadata = _Unpickler(file).load()
    for place in metadata.storage_data.values():
        if place.relative_path not in checked_files or place.transform_descriptors:
            raise Damaged(f"{place.relative_path} has no checksum")
    return metadata


class _Reader(dcp.FileSystemReader):  # type: ignore[name-defined, misc]
    def __init__(self, checkpoint: Path, metadata: Any) -> None:
        super().__init__(checkpoint)
        self._metadata = metadata

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return self._metadata


class _Planner(dcp.DefaultLoadPlanner):  # type: ignore[name-defined, misc]
    def load_bytes(self, read_item: Any, value: Any) -> None:
        raise Damaged("it holds a pickled entry, and reading that could run code")


def read(checkpoint: Path, metadata: Any, into: dict[str, torch.Tensor]) -> None:
    """Each rank reads by itself, and only the shards that it needs."""
    with _quietly():
        dcp.load(into, storage_reader=_Reader(checkpoint, metadata), planner=_Planner(), no_dist=True)  # type: ignore[attr-defined]


def write(staging: Path, tensors: dict[str, torch.Tensor]) -> None:
    """All ranks call it. Those that have a plain tensor under one name share the work of writing."""
    with _quietly():
        dcp.save(tensors, storage_writer=dcp.FileSystemWriter(staging), no_dist=world()[1] == 1)  # type: ignore[attr-defined]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Raises the failure itself, in place of PyTorch's bundle of tracebacks, which is no `Exception`."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as bundle:  # type: ignore[attr-defined]
        raise _root_of(next(iter(bundle.failures.values()))[0]) from None


def _root_of(error: BaseException) -> BaseException:
    """`torch.save` hides a failed write behind an error of its own, and only that one reaches the other ranks."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__context__
    if cause is None and "unexpected pos" in str(error):
        return OSError(errno.EIO, f"{os.strerror(errno.EIO)}; the disk may be full")
    return cause or error
