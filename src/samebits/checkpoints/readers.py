"""Opens a checkpoint of any known kind as named entries, each of which is read only when it is asked for."""

from __future__ import annotations

import argparse
import functools
import io
import os
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from samebits.errors import SamebitsError
from samebits.training import shelf

Entries = dict[str, Callable[[], Any]]

_MAX_DEPTH, _MOST_ENTRIES = 32, 1_000_000
_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".npz", ".npy")
_UNKNOWN = "is neither a samebits recording nor a checkpoint (.pt, .safetensors, .npz, torch.distributed.checkpoint)"


class _HoldsCode(SamebitsError):
    pass


def open_checkpoint(path: str, skipped: list[str]) -> Entries:
    """The kind is told by the content. Raises SamebitsError, and so may reading an entry.

    The files of a folder that are not read are added to `skipped`.
    """
    entries = _explained(path, lambda: _open(path, skipped))
    return {name: functools.partial(_explained, path, read) for name, read in entries.items()}


def _explained(path: str, read: Callable[[], Any]) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return read()
    except SamebitsError:
        raise
    except Exception as error:  # Each library has errors of its own for a damaged file.
        text = str(getattr(error, "strerror", None) or error)
        if named := re.search(r"GLOBAL (\S+)", text):
            raise _HoldsCode(
                f"{path} holds a pickled {named[1]}, and reading that could run code; save a state_dict instead"
            ) from error
        if "TorchScript" in text:
            raise _HoldsCode(f"{path} is a TorchScript program, and holds code; save a state_dict instead") from error
        if "Weights only" in text:
            raise SamebitsError(
                f"cannot read {path} without running code: it is damaged, or was not written by torch.save with the "
                "default pickle_protocol"
            ) from error
        file = getattr(error, "filename", None)
        summary = text.split(". ")[0].strip()[:200] + (f": {file}" if file and str(file) != path else "")
        raise SamebitsError(f"cannot read {path}, which may be truncated or damaged: {summary}") from error


def _open(path: str, skipped: list[str]) -> Entries:
    if os.path.isdir(path):
        folder = next(iter(shelf.newest_first(Path(path))), Path(path))
        if (folder / ".metadata").is_file():
            from samebits.checkpoints.distributed import open_folder

            return open_folder(folder)
        if entries := _folder(folder, "", skipped):
            return entries
        raise SamebitsError(f"{path} is a folder with neither a .metadata file nor files of tensors")
    if not os.path.isfile(path):
        raise SamebitsError(f"{path} {_UNKNOWN}" if os.path.exists(path) else f"there is no file {path}")
    with open(path, "rb") as file:
        start = file.read(16)
    if start.startswith(b"\x93NUMPY"):
        return {"array": lambda: np.load(path, mmap_mode="r", allow_pickle=False)}
    if start[8:9] == b"{":
        return _safetensors(Path(path))
    if start.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            is_numpy = all(name.endswith(".npy") for name in archive.namelist())
        if is_numpy:
            arrays = np.load(path, allow_pickle=False)
            return {name: functools.partial(arrays.__getitem__, name) for name in arrays.files}
    elif not start.startswith(b"\x80"):
        raise SamebitsError(f"{path} {_UNKNOWN if start else 'is empty'}")
    return flattened(load_safely(path, mmap=start.startswith(b"PK")), "")


def load_safely(source: str | io.BytesIO, *, mmap: bool = False) -> Any:
    """Beside tensors, checkpoints often hold the state of NumPy's generator and the parsed arguments."""
    rebuild, scalar = np.empty(0).__reduce__()[0], np.float32(0).__reduce__()[0]
    allowed: list[Any] = [
        np.ndarray,
        np.dtype,
        argparse.Namespace,
        *(type(np.dtype(code)) for code in "?bBhHiIlLqQefdFD"),
    ]
    for core in ("core", "_core"):
        allowed += [(rebuild, f"numpy.{core}.multiarray._reconstruct"), (scalar, f"numpy.{core}.multiarray.scalar")]
    with torch.serialization.safe_globals(allowed):
        return torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)


def flattened(value: Any, name: str) -> Entries:
    entries: Entries = {}
    for path, leaf in _leaves(value, name, 0):
        if len(entries) > _MOST_ENTRIES:
            raise ValueError(f"it has more than {_MOST_ENTRIES:,} entries")
        while path in entries:  # A key with a dot in it can spell the path of another.
            path += "'"
        entries[path] = functools.partial(lambda leaf: leaf, leaf)
    return entries


def _leaves(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > _MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    members: Any = vars(value) if isinstance(value, argparse.Namespace) else value
    if isinstance(value, list | tuple) and not all(isinstance(each, int | float | str) for each in value):
        members = dict(enumerate(value))
    if isinstance(members, Mapping) and members:
        for key, member in members.items():
            yield from _leaves(member, f"{name}.{key}" if name else str(key), depth + 1)
    else:
        yield name or "value", value


def _safetensors(path: Path) -> Entries:
    try:
        from safetensors import safe_open
    except ImportError as error:
        raise SamebitsError(f"reading {path} needs the safetensors package: pip install safetensors") from error
    file: Any = safe_open(path, framework="pt")
    return {name: functools.partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118


def _folder(folder: Path, prefix: str, skipped: list[str]) -> Entries:
    """The safetensors files of one folder are shards of one model. Any other file's entries come under its name."""
    entries: Entries = {}
    for path in sorted(folder.iterdir()):
        name = prefix + path.name
        if path.suffix == ".safetensors" and path.is_file():
            for key, read in open_checkpoint(str(path), skipped).items():
                entries[f"{name}: {key}" if prefix + key in entries else prefix + key] = read
        elif path.suffix in _SUFFIXES or (path / ".metadata").is_file():
            try:
                entries |= {f"{name}: {key}": read for key, read in open_checkpoint(str(path), skipped).items()}
            except _HoldsCode:
                skipped.append(name)
        elif path.is_dir() and not path.name.startswith(".") and not folder.resolve().is_relative_to(path.resolve()):
            entries |= _folder(path, f"{name}/", skipped)
        else:
            skipped.append(name)
    return entries
