"""Reads the containers that `torch.save` and NumPy write, without running anything that is in them."""

from __future__ import annotations

import functools
import io
import struct
import sys
import zipfile
from typing import IO, Any

import numpy as np

from samebits.errors import SamebitsError
from samebits.training.unpickling import Read, unpickled

#: Of the members of an archive of PyTorch's, those that say only how it was written.
_BOOKKEEPING = ("version", "byteorder", ".format_version", ".storage_alignment", ".data/serialization_id")
#: The part of a member's own header that ends with the lengths of its name and its extra field.
_ZIP_HEADER = struct.Struct("<26xHH")


class Unsupported(SamebitsError):
    """The file cannot be read, though nothing may be wrong with it."""


def read_array(file: IO[bytes], read: Read) -> Any:
    """The next array of a .npy file. NumPy's own reader would unpickle one of objects."""
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if dtype.hasobject:
        return unpickled(file)
    start, size = file.tell(), int(np.prod(shape, dtype=object)) * dtype.itemsize
    if not isinstance(file, zipfile.ZipExtFile):
        file.seek(size, io.SEEK_CUR)
    return lambda: np.ndarray(shape, dtype, read(start, size), order="F" if is_fortran else "C")


def read_archive(file: IO[bytes], read: Read) -> Any:
    """What an archive of PyTorch's or NumPy's holds. Tensors and arrays stay in the file until they are called."""
    archive = zipfile.ZipFile(file)
    members = {member.filename: member for member in archive.infolist() if not member.is_dir()}

    def content(name: str, start: int = 0, size: int | None = None) -> Any:
        return _member(members[name], read)[start:][:size]

    if all(name.endswith(".npy") for name in members):
        arrays = {}
        for name in members:
            with archive.open(name) as member:
                arrays[name.removesuffix(".npy")] = read_array(member, functools.partial(content, name))
        return arrays
    top = next(iter(members)).partition("/")[0]
    if f"{top}/data.pkl" not in members:
        raise Unsupported(f"cannot read {getattr(file, 'name', 'it')}: it is an archive of neither PyTorch nor NumPy")
    if f"{top}/byteorder" in members and (order := bytes(content(f"{top}/byteorder")).decode()) != sys.byteorder:
        raise ValueError(f"it was written on a {order}-endian machine")

    def pickled(name: str) -> Any:
        return unpickled(io.BytesIO(content(f"{top}/{name}.pkl")), lambda key: content(f"{top}/{name}/{key}"))

    rest: dict[str, Any] = {}
    for name in (name.removeprefix(f"{top}/") for name in members):
        if name == "constants.pkl":  # A TorchScript program, whose code is among the rest.
            rest["constants"] = pickled("constants")
        elif not (name in _BOOKKEEPING or name.startswith(("data.pkl", "data/", "constants/")) or "debug_pkl" in name):
            rest[name] = bytes(content(f"{top}/{name}"))
    return {"module": pickled("data"), **rest} if rest else pickled("data")


def _member(member: zipfile.ZipInfo, read: Read) -> Any:
    """A member that is not compressed is mapped, which `zipfile` cannot do."""
    lengths = _ZIP_HEADER.unpack(read(member.header_offset, _ZIP_HEADER.size))
    data = read(member.header_offset + _ZIP_HEADER.size + sum(lengths), member.compress_size)
    if member.compress_type == zipfile.ZIP_STORED:
        return data
    return bytearray(zipfile.ZipExtFile(io.BytesIO(data), "r", member).read())
