"""Tells the kind of a file by its content, and reads it as entries."""

from __future__ import annotations

import contextlib
import functools
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from samebits.checkpoints.entries import Entries, entries_of
from samebits.errors import SamebitsError
from samebits.training.archives import Unsupported, read_archive, read_array
from samebits.training.unpickling import LEGACY_MAGIC, unpickled, unpickled_legacy

ARCHIVE, LEGACY, SAFETENSORS, NPY = "archive", "legacy", "safetensors", "npy"
PICKLE, JSON, PACKED, BYTES = "pickle", "json", "packed", "bytes"
#: The kinds that are made for tensors.
OF_TENSORS = (ARCHIVE, LEGACY, SAFETENSORS, NPY)

#: gzip, bzip2, xz, Zstandard, LZ4 and HDF5. Like tar, they can hold the same data in other bytes.
_PACKED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18", b"\x89HDF")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever goes wrong in it raises a SamebitsError that names the file."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except SamebitsError:
        raise
    except RecursionError as error:
        raise Unsupported(f"cannot read {path}: it is nested too deeply") from error
    except PermissionError as error:
        raise SamebitsError(f"cannot read {error.filename or path}: {error.strerror}") from error
    except Exception as error:  # Each library has errors of its own for a damaged file.
        text, file = str(getattr(error, "strerror", None) or error), getattr(error, "filename", None)
        summary = text.split(". ")[0].strip()[:200] + (f": {file}" if file and str(file) != str(path) else "")
        raise SamebitsError(f"cannot read {path}, which may be truncated or damaged: {summary}") from error


def kind_of(path: Path) -> str:
    """One of the kinds above. JSON is only a guess."""
    if not path.is_file():
        raise SamebitsError(f"{path} is no regular file, but a device, a pipe, or a link to nothing or to its folder")
    with reading(path), open(path, "rb") as file:
        return _kind(file.read(512))


def _kind(start: bytes) -> str:
    if start[4:9] == b"\0\0\0\0{":
        return SAFETENSORS
    if start.startswith(b"\x93NUMPY"):
        return NPY
    if start.startswith((b"PK\3\4", b"PK\5\6")):
        return ARCHIVE
    if start.startswith((b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5")):
        return LEGACY if LEGACY_MAGIC in start[:24] else PICKLE
    if start.startswith(_PACKED) or start[257:262] == b"ustar":
        return PACKED
    return JSON if start.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith((b"{", b"[")) else BYTES


def read_file(path: Path) -> Entries | None:
    """None for a file of no known kind, whose bytes are all there is to compare. Raises SamebitsError."""
    kind = kind_of(path)
    if kind == PACKED:
        raise Unsupported(f"cannot read {path}: it is compressed, or in a container that samebits does not open")
    if kind == BYTES:
        return None
    with reading(path), open(path, "rb") as file:
        if kind == SAFETENSORS:
            return _safetensors(path)
        if kind == JSON:
            try:
                return entries_of(json.load(file))
            except (json.JSONDecodeError, UnicodeError):  # A log, or a value on each line.
                return None
        read = functools.partial(_mapped, path)
        if kind == ARCHIVE:
            return entries_of(read_archive(file, read))
        if kind == PICKLE and b"joblib.numpy_pickle" in _mapped(path, 0, min(path.stat().st_size, 1 << 20)).tobytes():
            raise Unsupported(f"cannot read {path}: it is in joblib's format, which samebits does not open")
        reader = unpickled_legacy if kind == LEGACY else read_array
        values = []
        while file.peek(1):  # A program may save to one open file again and again.
            values.append(unpickled(file) if kind == PICKLE else reader(file, read))
        if kind == NPY and not values[1:]:
            return entries_of({"array": values[0]})
        return entries_of(values if values[1:] else values[0])


def _mapped(path: Path, start: int, size: int) -> Any:
    if start + size > path.stat().st_size:
        raise ValueError("it ends within its data")
    return np.memmap(path, np.uint8, "c", start, size) if size else bytearray()


def _safetensors(path: Path) -> Entries:
    try:
        from safetensors import safe_open
    except ImportError as error:
        raise Unsupported(f"reading {path} needs the safetensors package: pip install safetensors") from error
    file: Any = safe_open(path, framework="pt")
    entries = Entries({name: functools.partial(file.get_tensor, name) for name in file.keys()}, drops_tied=True)  # noqa: SIM118
    for name, text in (file.metadata() or {}).items():
        if name != "format" and text not in entries.values:  # Those name the library, and the tensors that are tied.
            entries.add(f"(metadata).{name}", text)
    return entries
