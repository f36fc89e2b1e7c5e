"""Sets two values of one name side by side: whether they are the same, and if not, how far apart."""

from __future__ import annotations

import contextlib
import math
import os
import reprlib
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from samebits.analysis.findings import TensorRow
from samebits.analysis.magnitude import measure_bytes
from samebits.checkpoints.equality import exact
from samebits.masking import MASK, masked
from samebits.recording.sbr.shapes import printable

_CHUNK = 1 << 20
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 60


def row_of(name: str, a: Any, b: Any) -> TensorRow:
    """An array is the same as a tensor with its dtype, shape and bits."""
    x, y = _as_tensor(a), _as_tensor(b)
    if _has_data(x) and _has_data(y) and (x.dtype, x.shape) == (y.dtype, y.shape):
        raw = ((one.view(torch.uint8).numpy(), other.view(torch.uint8).numpy()) for one, other in _chunks(x, y))
        magnitude = measure_bytes(str(x.dtype).removeprefix("torch."), x.numel(), raw)
        relative = _mean_relative(x, y) if magnitude.differing else 0.0
        return TensorRow(printable(name), not magnitude.differing, magnitude, relative)
    if not (_has_data(x) or _has_data(y)) and exact(a) == exact(b):
        return TensorRow(printable(name), True)
    words = _words(name, a), _words(name, b)
    detail = f"{words[0]}, with other values" if words[0] == words[1] else " and ".join(words)
    return TensorRow(printable(name), False, detail=printable(detail))


def _as_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        with contextlib.suppress(TypeError):  # PyTorch has no long double.
            return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
    return value


def _has_data(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_meta


def _words(name: str, value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):
        words = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        return f"{words} without data" if getattr(value, "is_meta", False) else words
    # A string may lie deep within what bears the name, as in a node of a configuration.
    is_secret = any(masked([f"--{part}", "text"])[1] == MASK for part in name.rpartition(": ")[2].split("."))
    if isinstance(value, list | tuple | set | frozenset):  # It may be a saved command line.
        texts = masked([str(each) for each in value])
        shown = [
            (MASK if is_secret else text) if isinstance(x, str) else x for x, text in zip(value, texts, strict=True)
        ]
        return _SHORT.repr(type(value)(shown))
    if isinstance(value, str | bytes | bytearray | PurePath):
        text = str(value) if isinstance(value, str | PurePath) else os.fsdecode(bytes(value[:4096]))
        kind = "" if isinstance(value, str) else "path " if isinstance(value, PurePath) else "bytes "
        return kind + _SHORT.repr(MASK if is_secret else masked([f"--{name.rpartition('.')[2]}", text])[1])
    return _SHORT.repr(value)


def _chunks(a: torch.Tensor, b: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    flat = [x.detach().resolve_conj().resolve_neg().reshape(-1) for x in (a, b)]
    for start in range(0, a.numel(), _CHUNK):
        # A copy, since one element may have any stride, and then cannot be viewed as bytes.
        x, y = (
            torch.empty(part.shape, dtype=a.dtype).copy_(part) for part in (f[start : start + _CHUNK] for f in flat)
        )
        yield x, y


def _mean_relative(a: torch.Tensor, b: torch.Tensor) -> float | None:
    """The mean of |a - b| / |a|, over the elements for which that is a finite number."""
    total, count = 0.0, 0
    with contextlib.suppress(RuntimeError):  # A packed dtype has no arithmetic.
        for pair in _chunks(a, b):
            x, y = (each.to(torch.complex128 if a.is_complex() else torch.float64) for each in pair)
            ratios = (x - y).abs() / x.abs()
            ratios = ratios[ratios.isfinite()]
            total, count = total + float(ratios.sum()), count + len(ratios)
    return total / count if count and math.isfinite(total) else None
