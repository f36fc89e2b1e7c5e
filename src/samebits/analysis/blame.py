"""Finds the op that is to blame for a result that differs between two tapes.

Ops are matched by name, module, phase, the text of their line and their count there, so ops that were inserted or
removed shift no others. Then blame flows forwards: an op whose output differs passes on the blame of its differing
inputs, or else takes it. An op that only one run has takes it too, and matters only if it reaches the result.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass

from samebits.analysis.describe import NEARBY, op_detail, site_of
from samebits.analysis.findings import FirstDifference, NearbyOp
from samebits.analysis.locate import differing_inputs, new_storages, same_arguments
from samebits.analysis.match.by_order import Parting
from samebits.recording.events import FRESH, IMPORTED, IN_PLACE, OPAQUE, RECORDED_OPS, VIEW
from samebits.recording.sbr.layout import TapedOp
from samebits.recording.sbr.reader import Tape, TapedResult

#: Something that differs may be made a few steps before it is used.
_STEPS_BACK = 8
_UNSEEN = "from an earlier step, a loader worker or another rank, or written by NumPy or native code"


@dataclass(frozen=True)
class Culprit:
    tape: Tape
    step: int
    at: int
    #: The ops of its step, and their twins in the other run.
    ops: list[TapedOp]
    twins: list[TapedOp | None]

    @property
    def op(self) -> TapedOp:
        return self.ops[self.at]

    @property
    def twin(self) -> TapedOp | None:
        return self.twins[self.at]

    @property
    def is_source(self) -> bool:
        """False if it was merely given something that differs."""
        return self.twin is None or not differing_inputs(self.op, self.twin)

    @property
    def kind(self) -> str | None:
        """What the evidence points to: "code", "input", "machine", or nothing."""
        if self.twin is None or self.op.scalars != self.twin.scalars or self.op.text != self.twin.text:
            return "code"
        return "machine" if same_arguments(self.op, self.twin) else "input" if self.op.flags & IMPORTED else None

    def described(self, first: FirstDifference, *, is_of_b: bool) -> FirstDifference:
        op = self.op
        detail = f"only {self.tape.label} makes this call"
        if self.twin:
            detail = op_detail(self.twin, op, _UNSEEN) if is_of_b else op_detail(op, self.twin, _UNSEEN)
        around = tuple(map(self._nearby, range(max(0, self.at - NEARBY), min(len(self.ops), self.at + NEARBY + 1))))
        place = {"site": site_of(op), "module": op.module, "phase": op.phase, "step": self.step}
        return dataclasses.replace(first, op=op.op, detail=detail, around=around, **place)  # type: ignore[arg-type]

    def _nearby(self, at: int) -> NearbyOp:
        op, twin = self.ops[at], self.twins[at]
        status = f"only in {self.tape.label}" if twin is None else "same" if _made(op) == _made(twin) else "differs"
        return NearbyOp(op.op, op.module, site_of(op), status, at == self.at)


def has_ops(tapes: tuple[Tape, Tape], step: int) -> bool:
    are_cut_short = any(what.startswith(RECORDED_OPS) for tape in tapes for what in tape.blind_spots)
    return not are_cut_short and all(tape.taping.has_ops(step) for tape in tapes)


def find_culprit(tapes: tuple[Tape, Tape], parting: Parting) -> Culprit | None:
    if parting.results is None or not has_ops(tapes, parting.step):
        return None
    blame: tuple[dict[int, Culprit], dict[int, Culprit]] = ({}, {})
    for step in range(max(0, parting.step - _STEPS_BACK), parting.step + 1):
        if has_ops(tapes, step):
            ops = [tape.ops(tape.tracks[parting.lane], step) for tape in tapes]
            for side in (0, 1):
                count = parting.results[side].entry.ops if step == parting.step else None
                _pass_blame(blame[side], tapes[side], step, ops[side], ops[1 - side], count)
    found = [_blamed(blame[side], parting.results[side], parting.results[1 - side]) for side in (1, 0)]
    return min(filter(None, found), key=lambda each: (not each.is_source, each.step), default=None)


def _made(op: TapedOp) -> tuple[str, ...]:
    return tuple(digest for _, digest in op.outputs)


def _twins(ours: list[TapedOp], theirs: list[TapedOp]) -> list[TapedOp | None]:
    """A line whose text the other run lacks was edited, so its ops are matched with those of such lines there.

    So it is with a module that the other run lacks, which was renamed.
    """
    shared = {op.text for op in ours} & {op.text for op in theirs}
    modules = {op.module for op in ours} & {op.module for op in theirs}

    def key(op: TapedOp) -> Hashable:
        return op.op, op.module if op.module in modules else "renamed", op.phase, op.text if op.text in shared else None

    waiting: dict[Hashable, deque[TapedOp]] = defaultdict(deque)
    for op in theirs:
        waiting[key(op)].append(op)
    return [waiting[key(op)].popleft() if waiting[key(op)] else None for op in ours]


def _pass_blame(
    blame: dict[int, Culprit], tape: Tape, step: int, ops: list[TapedOp], theirs: list[TapedOp], count: int | None
) -> None:
    twins, made_there = _twins(ops, theirs), {(op.op, _made(op)) for op in theirs}
    for at, (op, twin) in enumerate(zip(ops[:count], twins, strict=False)):
        if op.flags & OPAQUE:
            _pass_through_collective(blame, op)
        if op.flags & (VIEW | OPAQUE):
            continue
        is_extra_write = twin is None and op.flags & IN_PLACE
        culprit = None
        if not op.flags & FRESH and (is_extra_write or (op.op, _made(op)) not in made_there):
            inherited = [blame[storage] for _, storage, _ in differing_inputs(op, twin) if storage in blame]
            # Of several inserted ops in a row, the last is the one that lets the difference in.
            inherited = [each for each in inherited if twin or each.twin or each.op.flags & IN_PLACE]
            culprit = min(inherited, key=_time, default=None) or Culprit(tape, step, at, ops, twins)
        for position, (storage, digest) in enumerate(op.outputs):
            agrees = twin is not None and _made(twin)[position : position + 1] == (digest,)
            if culprit and not agrees:
                blame[storage] = culprit
            elif not op.flags & IN_PLACE:
                blame.pop(storage, None)


def _pass_through_collective(blame: dict[int, Culprit], op: TapedOp) -> None:
    """It has no digests, so what differs in one of its tensors may reach all the others."""
    for storage in new_storages(op):
        blame.pop(storage, None)
    if given := [blame[storage] for _, storage, _ in op.inputs if storage in blame]:
        for storage, _ in op.outputs:
            blame.setdefault(storage, min(given, key=_time))


def _time(culprit: Culprit) -> tuple[int, int]:
    return culprit.step, culprit.at


def _blamed(blame: dict[int, Culprit], ours: TapedResult, theirs: TapedResult) -> Culprit | None:
    differing = Counter(ours.parts()) - Counter(theirs.parts())
    storages = [storage for part, storage in zip(ours.parts(), ours.entry.storages, strict=False) if part in differing]
    return min((blame[storage] for storage in storages if storage in blame), key=_time, default=None)
