"""Finds the op at which a row of a batch parts from the same row run alone.

The two calls may take different routes, so their ops are matched by value: an op of the whole batch *agrees* if its
output, or that row of it, is something that the single row's call computed too. The blame for one that doesn't goes to
the first op that made its inputs disagree, or else to itself.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from samebits import torch_internals as internals
from samebits.axes.batch.row_slices import bits, candidates, nearest, tensors_in
from samebits.kernels.exact_ops import EXACT
from samebits.probe.ops.kinds import kind_of
from samebits.probe.ops.places import Place, Places
from samebits.runtime.session import Lane


class Culprit(NamedTuple):
    number: int
    op: str
    place: Place
    #: The row of its output and the single row's, if that call has the same op.
    outputs: tuple[Tensor, Tensor] | None


def find_culprit(
    places: Places, lane: Lane, whole: Callable[[], Any], single: Callable[[], Any], index: int, size: int
) -> Culprit | None:
    known: set[str | None] = set()
    twins: dict[object, Tensor] = {}
    blamed: dict[int, Culprit | None] = {}

    def remember(key: tuple[Any, ...], inputs: list[Tensor], output: Tensor) -> None:
        known.add(bits(output))
        twins[key] = output.detach().clone()

    def compare(key: tuple[Any, ...], inputs: list[Tensor], output: Tensor) -> None:
        culprit = None
        if not any(bits(part) in known for part in (output, *candidates(output, index, size))):
            culprit = earliest(inputs)
            if culprit is None and key[0].split(".")[1].removesuffix("_") not in EXACT:
                row = nearest(output, twins[key], index, size) if key in twins else None
                culprit = Culprit(mode.ops, key[0], key[1], None if row is None else (row.clone(), twins[key]))
        blamed[_storage(output)] = culprit

    def earliest(tensors: list[Tensor]) -> Culprit | None:
        culprits = filter(None, (blamed.get(_storage(tensor)) for tensor in tensors))
        return min(culprits, key=lambda culprit: culprit.number, default=None)

    with _Mode(places, lane, remember):
        single()
    with (mode := _Mode(places, lane, compare)):
        output = whole()
    return earliest(tensors_in(output))


def _storage(tensor: Tensor) -> int:
    return internals.storage_identity(tensor.untyped_storage())


class _Mode(internals.DispatchMode):
    def __init__(self, places: Places, lane: Lane, see: Callable[[tuple[Any, ...], list[Tensor], Tensor], None]):
        super().__init__()  # type: ignore[no-untyped-call]
        self._places, self._lane, self._see = places, lane, see
        self._counts: Counter[object] = Counter()
        self.ops = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kind = op(*args, **(kwargs or {})), kind_of(op)
        if kind.is_digested and kind.is_recorded and "." in kind.name:
            name = kind.name, self._places.find(self._lane, sys._getframe().f_back)[0]
            self.ops += 1
            for output in tensors_in(result):
                self._counts[name] += 1
                self._see((*name, self._counts[name]), tensors_in([args, kwargs]), output)
        return result
