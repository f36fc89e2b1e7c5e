"""Finds the first op that differs between two runs and feeds the result that differs.

It walks one run's ops backwards from that result, following only the tensors that differ from the other run's. Within
a process tensors are followed by their storage, between processes by their digest, and between ranks by collectives.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

from samebits.analysis.compare import Difference
from samebits.recording.events import FRESH, IN_PLACE, OPAQUE, SHARED, VIEW, Op, Result
from samebits.recording.sbr.layout import TapedOp
from samebits.recording.scratch import Recording

AnyOp = Op | TapedOp
_MOST_WALKS = 4


@dataclass(frozen=True)
class Located:
    op: Op
    #: The same op in the other run, if it ran there.
    twin: Op | None
    #: The run that `op` is from, and the other one.
    ours: Recording
    theirs: Recording
    #: The earliest op on the way that wrote to memory shared between processes.
    shared_write: Op | None = None
    #: Whether a differing input goes back to an allocation that no op had filled.
    reads_fresh_memory: bool = False

    @property
    def arrived_elsewhere(self) -> bool:
        """Whether the data that differs here turns up at another point of the other run."""
        digests = [digest for _, _, digest in self.differing_inputs] or [self.op.outputs[self.output][1]]
        return all(digest and self.theirs.mentions(digest) for digest in digests[:16])

    @property
    def differing_inputs(self) -> list[list[str]]:
        return differing_inputs(self.op, self.twin)

    @property
    def generator_differs(self) -> bool:
        return self.twin is not None and self.op.generator != self.twin.generator

    @property
    def same_arguments(self) -> bool:
        """Whether the op was given exactly the same in both runs, and so varies by itself."""
        return same_arguments(self.op, self.twin)

    @property
    def is_pure_draw(self) -> bool:
        """Whether the op reads no tensor, and drew from a generator in the same state."""
        return bool(self.twin and self.op.generator and not self.op.inputs and not self.generator_differs)

    @property
    def output(self) -> int:
        """The position of the first output that differs."""
        pairs = zip(self.op.outputs, self.twin.outputs if self.twin else [], strict=False)
        return next((at for at, (ours, theirs) in enumerate(pairs) if ours[1] != theirs[1]), 0)


def locate(reference: Recording, other: Recording, difference: Difference) -> Located | None:
    found = _locate(reference, other, difference)
    if found is None and not difference.is_unmatched:  # The reference may be the run that does more.
        found = _locate(other, reference, Difference(difference.other, difference.reference))
    return found


def _locate(reference: Recording, other: Recording, difference: Difference) -> Located | None:
    ours, theirs = (other, reference) if difference.other else (reference, other)
    collectives: set[object] = set()
    for _ in range(_MOST_WALKS):  # Each also follows what the other ranks gave to the collectives met so far.
        walk = _Walk(ours, theirs, difference, collectives)
        if walk.collectives <= collectives:
            break
        collectives |= walk.collectives
    return walk.first and Located(*walk.first, ours, theirs, walk.shared_write, walk.reads_fresh_memory)


def differing_parts(difference: Difference) -> list[int]:
    """The positions of the parts of `difference.result` that the other run does not have in the same place."""
    digests = difference.result.part_digests
    theirs = difference.reference.part_digests if difference.reference and difference.other else []
    return [at for at, digest in enumerate(digests) if at >= len(theirs) or theirs[at] != digest]


def first_differing_draw(located: Located) -> Op | None:
    """The first random op whose generator was in another state, up to the located op."""
    if located.generator_differs:
        return located.op
    for op in located.ours.ops():
        if op.time > located.op.time:
            return None
        if op.generator and (twin := located.theirs.op(op.key)) and twin.generator != op.generator:
            return op
    return None


def differing_inputs(op: AnyOp, twin: AnyOp | None) -> list[list[Any]]:
    theirs = [digest for _, _, digest in twin.inputs] if twin else []
    return [entry for at, entry in enumerate(op.inputs) if at >= len(theirs) or theirs[at] != entry[2]]


def new_storages(collective: AnyOp) -> set[int]:
    """Those that it allocated, at addresses that may have belonged to others."""
    return {storage for storage, _ in collective.outputs} - {storage for _, storage, _ in collective.inputs}


def same_arguments(op: AnyOp, twin: AnyOp | None) -> bool:
    if twin is None or op.scalars != twin.scalars or not op.inputs:
        return False
    return len(op.inputs) == len(twin.inputs) and not differing_inputs(op, twin) and op.generator == twin.generator


class _Walk:
    def __init__(self, ours: Recording, theirs: Recording, difference: Difference, collectives: set[object]) -> None:
        self.first: tuple[Op, Op | None] | None = None
        self.shared_write: Op | None = None
        self.reads_fresh_memory = False
        self.collectives: set[object] = set()
        self._theirs, self._known_collectives = theirs, collectives
        result: Result = difference.result
        parts = differing_parts(difference)
        #: Each tensor being followed, by process and storage, with its digest where it was read.
        self._wanted = {(result.process, result.storages[at]): result.part_digests[at] for at in parts}
        self._digests = Counter(self._wanted.values())
        #: By digest, the process that read a tensor which none of its own ops made, and so may have received it.
        self._received: dict[str, str] = {}
        for op in ours.ops_before(result.time):
            self._visit(op)

    def _visit(self, op: Op) -> None:
        here = [(op.process, storage) for storage, _ in op.outputs if (op.process, storage) in self._wanted]
        if op.flags & OPAQUE:
            self._visit_collective(op, is_wanted=bool(here))
            return
        made = [digest for _, digest in op.outputs if digest]
        sent = [digest for digest in made if self._received.get(digest, op.process) != op.process]
        for digest in sent:
            self._received.pop(digest, None)
        if not (here or sent or any(self._digests[digest] > 0 for digest in made)):
            return
        if not op.flags & (IN_PLACE | VIEW):
            for place in here:  # The storage begins here; before, its address belonged to another.
                if self._wanted.get(place) not in (*made, None):
                    self._received[self._wanted[place]] = op.process
                self._forget(place)
        if op.flags & FRESH:
            self.reads_fresh_memory |= bool(here)
            return
        twin = self._theirs.op(op.key)
        if op.flags & VIEW:
            if twin is not None and twin.scalars != op.scalars and not op.op.startswith("aten.set_"):
                self.first = op, twin
        elif twin is None or [digest for _, digest in op.outputs] != [digest for _, digest in twin.outputs]:
            self.first, self.reads_fresh_memory = (op, twin), False
            if op.flags & SHARED and op.flags & IN_PLACE:
                self.shared_write = op
            for _, storage, digest in differing_inputs(op, twin):
                self._want((op.process, int(storage)), digest)

    def _visit_collective(self, op: Op, *, is_wanted: bool) -> None:
        name = op.op, op.step, op.nth
        if is_wanted:
            self.collectives.add(name)
        for storage in new_storages(op):
            self._forget((op.process, storage))
        if is_wanted or name in self._known_collectives:
            for _, storage, _ in op.inputs:
                if (op.process, storage) not in self._wanted:
                    self._want((op.process, storage), "")

    def _want(self, place: tuple[str, int], digest: str) -> None:
        self._forget(place)
        self._wanted[place] = digest
        self._digests[digest] += 1

    def _forget(self, place: tuple[str, int]) -> None:
        if (digest := self._wanted.pop(place, None)) is not None:
            self._digests[digest] -= 1
            if self._digests[digest] <= 0:
                del self._digests[digest]
