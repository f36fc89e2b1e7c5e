"""Finds the first op that differs between two runs and feeds the result that differs.

It walks one run's ops backwards from that result, following only the tensors that differ from the other run's. Within
a process tensors are followed by their storage, between processes by their digest, and between ranks by collectives.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Set
from dataclasses import dataclass

from samebits.analysis.match import Difference, Matching, OpMatching
from samebits.recording.model import FRESH, IN_PLACE, OPAQUE, SHARED, VIEW, Op, Recording

_MOST_WALKS = 4

#: A process, and a storage in it.
Place = tuple[str, int]


@dataclass(frozen=True)
class Located:
    """The op that is to blame."""

    op: Op
    #: The same op in the other run, if it ran there.
    counterpart: Op | None
    #: The run that `op` is from, and the policy for its ops.
    recording: Recording
    matching: OpMatching
    #: The earliest op on the way that wrote to memory shared between processes.
    shared_write: Op | None
    #: Whether a differing input goes back to an allocation that no op had filled.
    reads_fresh_memory: bool

    @property
    def arrived_elsewhere(self) -> bool:
        """Whether the data that differs here turns up at another point of the other run."""
        inputs = [digest for _, _, digest in differing_inputs(self.op, self.counterpart)]
        digests = inputs[:16] or [self.op.made[self.output]]
        return all(digest and self.matching.turns_up_elsewhere(digest) for digest in digests)

    @property
    def is_source(self) -> bool:
        """False if it was merely given something that differs."""
        return self.counterpart is None or not differing_inputs(self.op, self.counterpart)

    @property
    def generator_differs(self) -> bool:
        return self.counterpart is not None and self.op.generator != self.counterpart.generator

    @property
    def same_arguments(self) -> bool:
        """Whether the op was given exactly the same in both runs, and so varies by itself."""
        return same_arguments(self.op, self.counterpart)

    @property
    def is_pure_draw(self) -> bool:
        """Whether the op reads no tensor, and drew from a generator in the same state."""
        return bool(self.counterpart and self.op.generator and not self.op.inputs and not self.generator_differs)

    @property
    def output(self) -> int:
        """The position of the first output that differs."""
        pairs = zip(self.op.made, self.counterpart.made if self.counterpart else (), strict=False)
        return next((at for at, (ours, theirs) in enumerate(pairs) if ours != theirs), 0)

    def first_differing_draw(self) -> Op | None:
        """The first random op whose generator was in another state, up to this one."""
        if self.generator_differs:
            return self.op
        first = None
        for op in self.recording.ops_before(self.op):
            counterpart = self.matching.counterpart(op) if op.generator else None
            if counterpart and counterpart.generator != op.generator:
                first = op
        return first


def locate(matching: Matching[Recording], difference: Difference) -> Located | None:
    """None if no recorded op is to blame."""
    found = _locate(matching, difference, of_other=True)
    if found and matching.is_one_program:
        return found
    both = filter(None, [found, _locate(matching, difference, of_other=False)])  # The reference may do more.
    return min(both, key=lambda located: (not located.is_source, located.op.step), default=None)


def _locate(matching: Matching[Recording], difference: Difference, *, of_other: bool) -> Located | None:
    recording, result, theirs = matching.other, difference.other, difference.reference
    if not of_other:
        recording, result, theirs = matching.reference, theirs, result
    if result is None:
        return None
    differing = Counter(result.parts) - Counter(theirs.parts if theirs else [])
    parts = zip(result.parts, result.storages, strict=False)
    wanted = {(result.process, storage): part[1] for part, storage in parts if part in differing}
    ops, collectives = matching.match_ops(of_other=of_other), set[object]()
    for _ in range(_MOST_WALKS):  # Each also follows what the other ranks gave to the collectives met so far.
        walk = Walk(ops, wanted, recording.ops_before(result), collectives)
        if walk.collectives <= collectives:
            break
        collectives |= walk.collectives
    op = walk.first
    return op and Located(op, ops.counterpart(op), recording, ops, walk.shared_write, walk.reads_fresh_memory)


def differing_inputs(op: Op, counterpart: Op | None) -> list[tuple[str, int, str]]:
    """Those that its counterpart does not have in the same position."""
    theirs = [digest for _, _, digest in counterpart.inputs] if counterpart else []
    return [entry for at, entry in enumerate(op.inputs) if at >= len(theirs) or theirs[at] != entry[2]]


def same_arguments(op: Op, counterpart: Op | None) -> bool:
    """Whether the two read equal tensors, and were given the same besides."""
    if counterpart is None or not op.inputs or len(op.inputs) != len(counterpart.inputs):
        return False
    is_same_besides = (op.scalars, op.generator) == (counterpart.scalars, counterpart.generator)
    return is_same_besides and not differing_inputs(op, counterpart)


class Walk:
    """One pass over `ops`, latest first, from the tensors that are `wanted`, each with its digest."""

    def __init__(
        self, matching: OpMatching, wanted: dict[Place, str], ops: Iterable[Op], collectives: Set[object] = frozenset()
    ) -> None:
        self.first: Op | None = None
        self.shared_write: Op | None = None
        self.reads_fresh_memory = False
        self.collectives: set[object] = set()
        self._matching, self._known_collectives = matching, collectives
        self._wanted, self._digests = dict(wanted), Counter(wanted.values())
        #: Those that only ops without a counterpart have read.
        self._for_extras: set[Place] = set()
        #: By digest, the process that read a tensor which none of its own ops made, and so may have received it.
        self._received: dict[str, str] = {}
        for op in ops:
            if not (self._wanted or self._received or collectives):
                break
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
        only_feeds_extras = self._for_extras.issuperset(here)
        if not op.flags & (IN_PLACE | VIEW):
            for place in here:  # The storage begins here; before, its address belonged to another.
                if self._wanted.get(place) not in (*made, None):
                    self._received[self._wanted[place]] = op.process
                self._forget(place)
        if op.flags & FRESH:
            self.reads_fresh_memory |= bool(here)
            return
        counterpart = self._matching.counterpart(op)
        if not self._matching.differs(op, counterpart):
            return
        if self._matching.takes_blame(op, counterpart, only_feeds_extras=only_feeds_extras):
            self.first = op
        if not op.flags & VIEW:
            self.reads_fresh_memory = False
            if op.flags & SHARED and op.flags & IN_PLACE:
                self.shared_write = op
            for _, storage, digest in differing_inputs(op, counterpart):
                self._want((op.process, storage), digest, is_for_extra=counterpart is None)

    def _visit_collective(self, op: Op, *, is_wanted: bool) -> None:
        """It has no digests, so what differs in one of its tensors may have come from any other."""
        name = op.name, op.step, op.nth
        if is_wanted:
            self.collectives.add(name)
        # Those that it allocated have addresses that may have belonged to others.
        for storage in {storage for storage, _ in op.outputs} - {storage for _, storage, _ in op.inputs}:
            self._forget((op.process, storage))
        if is_wanted or name in self._known_collectives:
            for _, storage, _ in op.inputs:
                if (op.process, storage) not in self._wanted:
                    self._want((op.process, storage), "", is_for_extra=False)

    def _want(self, place: Place, digest: str, *, is_for_extra: bool) -> None:
        is_for_extra &= place not in self._wanted or place in self._for_extras
        self._forget(place)
        self._wanted[place] = digest
        self._digests[digest] += 1
        if is_for_extra:
            self._for_extras.add(place)

    def _forget(self, place: Place) -> None:
        self._for_extras.discard(place)
        if (digest := self._wanted.pop(place, None)) is not None:
            self._digests[digest] -= 1
            if self._digests[digest] <= 0:
                del self._digests[digest]
