"""Finds the op at which a row of a batch begins to differ from the same row run alone.

The two calls may take different routes, so their ops are matched by value: an op of the whole batch agrees if its
output, or that row of it, is something that the single row's call computed too. That is settled as the op runs.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor

from samebits import torch_internals as internals
from samebits.analysis.locate import Walk
from samebits.analysis.match import OpMatching
from samebits.axes.batch.row_slices import bits, candidates, nearest, tensors_in
from samebits.kernels.exact_ops import EXACT
from samebits.probe.ops.kinds import kind_of
from samebits.probe.ops.places import Places
from samebits.recording.model import Key, Op
from samebits.runtime.session import Lane


def find_culprit(
    places: Places, lane: Lane, whole: Callable[[], Any], single: Callable[[], Any], index: int, size: int
) -> tuple[Op | None, tuple[Tensor, Tensor] | None]:
    """The op, and the row of its output beside the single row's, if that call has the same op."""
    matching = _ByValue(index, size)
    with _Mode(places, lane, matching.see_single):
        single()
    with _Mode(places, lane, matching.see_whole):
        wanted = {("", _storage(tensor)): "" for tensor in tensors_in(whole())}
    op = Walk(matching, wanted, reversed(matching.ops)).first
    return op, op and matching.outputs.get(op.key)


class _ByValue(OpMatching):
    def __init__(self, index: int, size: int) -> None:
        self._row = index, size
        self._known: set[str | None] = set()
        self._alone: dict[Key, Tensor] = {}
        self.ops: list[Op] = []
        #: For each op that differs: its row and the single one, if there is one.
        self.outputs: dict[Key, tuple[Tensor, Tensor] | None] = {}

    def see_single(self, op: Op, output: Tensor) -> None:
        self._known.add(bits(output))
        self._alone[op.key] = output.detach().clone()

    def see_whole(self, op: Op, output: Tensor) -> None:
        self.ops.append(op)
        if not any(bits(part) in self._known for part in (output, *candidates(output, *self._row))):
            alone = self._alone.get(op.key)
            row = None if alone is None else nearest(output, alone, *self._row)
            self.outputs[op.key] = None if row is None or alone is None else (row.clone(), alone)

    def differs(self, op: Op, counterpart: Op | None) -> bool:
        return op.key in self.outputs

    def takes_blame(self, op: Op, counterpart: Op | None, *, only_feeds_extras: bool) -> bool:
        return op.name.split(".")[1].removesuffix("_") not in EXACT


def _storage(tensor: Tensor) -> int:
    return internals.storage_identity(tensor.untyped_storage())


class _Mode(internals.DispatchMode):
    """Shows each output of an op as an op of its own, without digests."""

    def __init__(self, places: Places, lane: Lane, see: Callable[[Op, Tensor], None]):
        super().__init__()  # type: ignore[no-untyped-call]
        self._places, self._lane, self._see = places, lane, see
        self._counts: Counter[object] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kind = op(*args, **(kwargs or {})), kind_of(op)
        if kind.is_digested and kind.is_recorded and "." in kind.name:
            file, line, _, module = place = self._places.find(self._lane, sys._getframe().f_back)[0]
            inputs = [("", _storage(tensor), "") for tensor in tensors_in([args, kwargs])]
            for output in tensors_in(result):
                self._counts[kind.name, place] += 1
                event = Op("", 0, kind.name, str(place), self._counts[kind.name, place], "", 0, 0, file, line, module)
                self._see(event._replace(inputs=inputs, outputs=[(_storage(output), "")]), output)
        return result
