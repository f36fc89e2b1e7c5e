"""Compares two checkpoints, entry by entry."""

from __future__ import annotations

import contextlib
import math
import os
import reprlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from samebits.checkpoints.readers import open_checkpoint
from samebits.diagnose.findings import DIVERGES, ENTRIES, REPRODUCIBLE, Finding, FirstDifference, Outcome, TensorRow
from samebits.diagnose.magnitude import measure_bytes
from samebits.launch.masking import masked
from samebits.recording.fingerprints import fingerprint
from samebits.recording.tape.shapes import printable

_CHUNK, _MOST_LISTED = 1 << 20, 10
_NO_DATA = "tensors on the meta device, which hold no data"


def compare(path_a: str, path_b: str) -> Outcome:
    skipped: list[str] = []
    a, b = open_checkpoint(path_a, skipped), open_checkpoint(path_b, skipped)
    outcome = Outcome(compared={ENTRIES: len(a.keys() & b.keys())}, quotable=set())
    if files := sorted(set(map(printable, skipped))):
        more = f" and {len(files) - _MOST_LISTED} more" if files[_MOST_LISTED:] else ""
        outcome.not_observed.append(f"files without tensors, or with code: {', '.join(files[:_MOST_LISTED])}{more}")
    has_tensor = False
    for name in a | b:
        if name in a and name in b:
            values = _as_tensor(a[name]()), _as_tensor(b[name]())
            is_meta = getattr(values[0], "is_meta", False)
            has_tensor |= isinstance(values[0], torch.Tensor | np.ndarray) and not is_meta
            if is_meta and _NO_DATA not in outcome.not_observed:
                outcome.not_observed.append(_NO_DATA)
            outcome.tensors.append(_row(printable(name), *values))
        else:
            outcome.tensors.append(
                TensorRow(printable(name), False, detail=f"only in {path_a if name in a else path_b}")
            )
    differing = [row for row in outcome.tensors if not row.is_same]
    if not has_tensor:
        first_names = " and ".join(repr(next(iter(entries), "")) for entries in (a, b))
        outcome.reason = "the two have no tensor of the same name that holds data"
        outcome.reason += f"; their first entries are {first_names}" if a.keys() != b.keys() else ""
    elif differing:
        outcome.verdict, outcome.findings = DIVERGES, [_finding(differing[0])]
    else:
        outcome.verdict = REPRODUCIBLE
    return outcome


def _as_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        with contextlib.suppress(TypeError):
            return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
    return value


def _is_dense(value: Any) -> bool:
    plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return plain and not (value.is_meta or value.is_quantized or value.is_nested)


def _row(name: str, a: Any, b: Any) -> TensorRow:
    if not (_is_dense(a) and _is_dense(b) and (a.dtype, a.shape) == (b.dtype, b.shape)):
        try:
            is_same = fingerprint(a) == fingerprint(b)
        except (TypeError, ValueError):
            is_same = repr(a) == repr(b)
        words = _words(name, a), _words(name, b)
        detail = f"{words[0]}, with other values" if words[0] == words[1] else " and ".join(words)
        return TensorRow(name, is_same, detail=None if is_same else printable(detail))
    raw = ((x.view(torch.uint8).numpy(), y.view(torch.uint8).numpy()) for x, y in _chunks(a, b))
    magnitude = measure_bytes(str(a.dtype).removeprefix("torch."), a.numel(), raw)
    return TensorRow(name, not magnitude.differing, magnitude, _mean_relative(a, b) if magnitude.differing else 0.0)


def _words(name: str, value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{'' if value.is_nested else list(value.shape)}"
    if isinstance(value, list | tuple) and all(isinstance(each, str) for each in value):  # A saved command line.
        return reprlib.repr(masked(list(value)))
    if isinstance(value, str | bytes):
        return reprlib.repr(masked([f"--{name.rpartition('.')[2]}", os.fsdecode(value)])[1])
    return reprlib.repr(value)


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


def _finding(row: TensorRow) -> Finding:
    first = FirstDifference(row.name, None, None, None, row.name, detail=row.detail, magnitude=row.magnitude)
    meaning, evidence = "a checkpoint does not tell why it differs", "the entries were compared bit for bit"
    fix = "make each run under samebits record and diff the recordings, or run samebits check"
    return Finding("unknown", False, None, meaning, evidence, fix, first)
