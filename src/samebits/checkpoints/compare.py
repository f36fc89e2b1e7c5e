"""Compares two checkpoints, entry by entry. What is neither compared nor ignored keeps them from passing."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from samebits.analysis.findings import DIVERGES, ENTRIES, REPRODUCIBLE, Finding, FirstDifference, Outcome, TensorRow
from samebits.analysis.ignoring import Ignored
from samebits.causes import UNKNOWN
from samebits.checkpoints import readers
from samebits.checkpoints.entries import Entries
from samebits.checkpoints.equality import Described
from samebits.checkpoints.folders import Item, Pair, pairs
from samebits.checkpoints.rows import row_of
from samebits.errors import SamebitsError
from samebits.recording.sbr.shapes import printable
from samebits.training.archives import Unsupported
from samebits.training.unpickling import StoredTensor

_NO_DATA = "tensors on the meta device, which hold no data"
_UNKNOWN = "is neither a samebits recording nor a checkpoint (.pt, .safetensors, .npz, torch.distributed.checkpoint)"


def compare(path_a: str, path_b: str, ignore: Sequence[str] = ()) -> Outcome:
    """Each is a file or a folder. Raises SamebitsError if one of them cannot be read at all."""
    comparison = _Comparison(path_a, path_b, Ignored(ignore))
    found = list(pairs(Path(path_a), Path(path_b), comparison.ignored, comparison.outcome.not_observed))
    if not comparison.ignored.has_matched:
        for path, items in ((path_a, [pair.a for pair in found]), (path_b, [pair.b for pair in found])):
            if not any(items):
                raise SamebitsError(f"{path} is a folder without files")
    for pair in found:
        comparison.add(pair, is_alone=len(found) == 1 and not pair.name)
    return comparison.concluded()


class _Comparison:
    def __init__(self, path_a: str, path_b: str, ignored: Ignored) -> None:
        self.outcome, self.ignored = Outcome(compared={ENTRIES: 0}, quotable=set()), ignored
        self._paths = path_a, path_b
        self._unread: list[str] = []
        #: Whether a tensor has been compared, and whether anything has but empty files and tensors without data.
        self._shares_tensor = self._shares_content = False
        #: Whether something differs that is more than the names of tensors.
        self._differs = False
        #: The first entries of two files that have no tensor of the same name.
        self._first_names: str | None = None

    def add(self, pair: Pair, *, is_alone: bool) -> None:
        a, b = pair.a, pair.b
        if a is None or b is None:
            self._differs = True
            return self._only_in(pair.name or self._paths[a is None], is_in_a=b is None)
        name = pair.name or a.path.name
        try:
            # A tokenizer has an entry for each word, and a report need not list them all.
            if not is_alone and readers.kind_of(a.files[0]) == readers.JSON and a.has_bytes_of(b):
                return self._by_bytes(name, is_same=True)
            self._add_contents(pair, a, b)
        except SamebitsError as error:
            # A checkpoint that is named by itself should be whole, even if its copy is damaged alike.
            is_damaged = is_alone and _is_of_tensors(a) and not isinstance(error, Unsupported)
            if not is_damaged and a.has_bytes_of(b):
                self._by_bytes(name, is_same=True)
                self.outcome.notes.append(printable(f"{name} was compared by its bytes, which are the same ({error})"))
            elif is_alone and not self._differs:
                raise SamebitsError(printable(str(error))) from error
            else:
                self._unread.append(printable(str(error)))

    def _add_contents(self, pair: Pair, a: Item, b: Item) -> None:
        ours, theirs = a.read(), b.read()
        if ours is not None and theirs is not None:
            self._add_entries(pair.prefix, (a.path, b.path), ours, theirs)
            self._differs |= bool(self._first_names) and not (_is_of_tensors(a) or _is_of_tensors(b))
            return
        known, unknown = (b, a) if ours is None else (a, b)
        if not pair.name and not unknown.path.stat().st_size:
            raise SamebitsError(f"{unknown.path} is empty")
        if _is_of_tensors(known):
            raise SamebitsError(f"{unknown.path} {_UNKNOWN}")
        self._by_bytes(pair.name or a.path.name, is_same=a.has_bytes_of(b))

    def _by_bytes(self, name: str, *, is_same: bool) -> None:
        self._shares_content = True
        self._add_shared(TensorRow(printable(name), is_same, detail=None if is_same else "the bytes differ"))

    def _add_entries(self, prefix: str, paths: tuple[Path, Path], a: Entries, b: Entries) -> None:
        sides = [
            {name: read for name, read in side.values.items() if not self.ignored.has_entry(name, prefix)}
            for side in (a, b)
        ]
        for name in sides[0] | sides[1]:
            if name in sides[0] and name in sides[1]:
                self._add_values(
                    prefix + name, paths, [_value(path, side[name]) for path, side in zip(paths, sides, strict=True)]
                )
                continue
            ours, theirs = (a, b) if name in sides[0] else (b, a)
            if other_name := _tied_to(name, ours, theirs):
                self.outcome.notes.append(
                    printable(f"{prefix}{name} is tied to {other_name}, so safetensors leaves it out")
                )
            else:
                self._only_in(prefix + name, is_in_a=ours is a)
                if self._first_names is None:
                    self._first_names = " and ".join(repr(next(iter(side), "")) for side in sides)
        for name, kind in a.containers.items():
            if b.containers.get(name, kind) != kind and not self.ignored.has_entry(name or "value", prefix):
                detail = printable(f"{kind} and {b.containers[name]}")
                self._add_shared(TensorRow(printable(prefix + (name or "value")), False, detail=detail))

    def _add_values(self, name: str, paths: tuple[Path, Path], values: list[Any]) -> None:
        with readers.reading(paths[0]):
            self._add_shared(row_of(name, *values))
        if all(getattr(value, "is_meta", False) for value in values):
            self.outcome.not_observed.append(_NO_DATA)
        elif not (isinstance(values[0], Described) and values[0].words == "{}"):
            self._shares_content = True
            self._shares_tensor |= isinstance(values[0], torch.Tensor | np.ndarray)

    def _add_shared(self, row: TensorRow) -> None:
        self.outcome.tensors.append(row)
        self.outcome.compared[ENTRIES] += 1
        self._differs |= not row.is_same

    def _only_in(self, name: str, *, is_in_a: bool) -> None:
        detail = f"only in {self._paths[0] if is_in_a else self._paths[1]}"
        self.outcome.tensors.append(TensorRow(printable(name), False, detail=printable(detail)))

    def concluded(self) -> Outcome:
        outcome = self.outcome
        outcome.not_observed = list(dict.fromkeys([*outcome.not_observed, *self._unread, *self.ignored.lines()]))
        outcome.notes += self.ignored.notes()
        differing = [row for row in outcome.tensors if not row.is_same]
        # Entries that only one side has are a difference, unless the two merely name everything in another way.
        if self._differs or (differing and self._shares_content):
            outcome.verdict, outcome.findings = DIVERGES, [_finding(differing[0])]
        elif self._unread:
            more = f"; nor could {len(self._unread) - 1:,} more be compared" if self._unread[1:] else ""
            outcome.reason = f"{self._unread[0]}{more}; to pass over a file, use --ignore"
        elif self._shares_content and (self._shares_tensor or _NO_DATA not in outcome.not_observed):
            outcome.verdict = REPRODUCIBLE
        elif self.ignored.has_matched and not outcome.tensors:
            outcome.reason = "--ignore leaves nothing to compare"
        else:
            outcome.reason = "the two have no tensor of the same name that holds data"
            outcome.reason += f"; their first entries are {self._first_names}" if self._first_names else ""
        return outcome


def _is_of_tensors(item: Item) -> bool:
    return item.is_distributed or item.is_model or readers.kind_of(item.path) in readers.OF_TENSORS


def _value(path: Path, read: Any) -> Any:
    with readers.reading(path):
        return read()


def _tied_to(name: str, ours: Entries, theirs: Entries) -> str | None:
    """The name under which the other side has this very tensor, if its format keeps only one."""
    tensor = ours.values[name]
    if not (theirs.drops_tied and isinstance(tensor, StoredTensor)):
        return None
    return next((other for other, each in ours.values.items() if each == tensor and other in theirs.values), None)


def _finding(row: TensorRow) -> Finding:
    first = FirstDifference(row.name, None, None, None, row.name, detail=row.detail, magnitude=row.magnitude)
    meaning, evidence = "a checkpoint does not tell why it differs", "the entries were compared bit for bit"
    fix = "make each run under samebits record and diff the recordings, or run samebits check"
    return Finding(UNKNOWN, False, None, meaning, evidence, fix, first)
