"""When two saved values are the same: in type, dtype, shape and every bit that holds something."""

from __future__ import annotations

import hashlib
import struct
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from samebits.recording.fingerprints import fingerprint

#: An x87 long double has 63 bits of fraction, and fills only the first 10 of its bytes.
_X87_FRACTION_BITS, _X87_BYTES = 63, 10


@dataclass(frozen=True)
class Described:
    """Something that is known by these words alone, such as a class."""

    words: str

    def __repr__(self) -> str:
        return self.words


def exact(value: Any) -> Any:
    """A form that is equal only for values that are the same. Raises TypeError for a kind that it does not know."""
    kind = type(value).__name__
    if isinstance(value, torch.Tensor):
        return str(value.dtype), tuple(value.shape), None if value.is_meta else fingerprint(value)
    if isinstance(value, np.ndarray | np.generic):
        return _array(np.asarray(value))
    if isinstance(value, float | complex):  # By bits, since 0.0 == -0.0 and a NaN equals nothing.
        return kind, struct.pack("<dd", value.real, value.imag)
    if isinstance(value, list | tuple):
        return "list" if isinstance(value, list) else "tuple", [exact(each) for each in value]
    if isinstance(value, set | frozenset):
        return kind, sorted(repr(exact(each)) for each in value)
    if isinstance(value, PurePath):
        return "path", str(value)
    if isinstance(value, np.dtype):
        return kind, repr(value)
    if value is None or isinstance(value, int | str | bytes | bytearray | torch.dtype | torch.device | Described):
        return kind, value
    raise TypeError(f"it holds a {kind}, which cannot be compared")


def _array(array: Any) -> Any:
    if array.dtype.names:  # The padding between fields is arbitrary.
        return array.shape, [(name, _array(array[name])) for name in array.dtype.names]
    if array.dtype.hasobject:
        return str(array.dtype), array.shape, exact(array.tolist())
    native = array.dtype.newbyteorder("=")
    raw = np.frombuffer(array.astype(native).tobytes(), np.uint8)
    if native.char in "gG" and np.finfo(native).nmant == _X87_FRACTION_BITS:
        raw = raw.reshape(-1, np.dtype("g").itemsize)[:, :_X87_BYTES]
    return native.str, array.shape, hashlib.sha256(raw.tobytes()).digest()
