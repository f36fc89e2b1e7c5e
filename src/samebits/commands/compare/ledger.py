"""Which results of the two sides have been found to agree, to differ, or to stand alone."""

from __future__ import annotations

from typing import Any, NamedTuple

from samebits.analysis.dataflow import Vertex
from samebits.commands.compare.agreement import Agreement
from samebits.commands.compare.offsets import Starts


class Mismatch(NamedTuple):
    """Results of the two sides that should have been equal."""

    first: list[Vertex]
    second: list[Vertex]
    #: Whether they have the same elements, and differ in their order.
    is_order: bool = False
    #: Whether they are updates, and the second side's are right but leave these weights out.
    is_left_out: bool = False


class History:
    """What earlier stretches and runs have shown."""

    def __init__(self) -> None:
        #: By side, the starting weights that the other side does not have.
        self.own_weights: tuple[set[str], set[str]] = set(), set()
        self.constant_starts: tuple[Starts, Starts] = {}, {}
        #: Side, kind and site of results that were accounted for in a way that a run without detail does not show.
        self.excused: set[tuple[Any, ...]] = set()


class Ledger:
    """Of the stretches at hand."""

    def __init__(self, agreement: Agreement, history: History) -> None:
        self._agreement, self._history = agreement, history
        self._pairing, self._flows = agreement.pairing, agreement.pairing.flows
        #: Results that are equal, and the same for whole sets of weights, with their distance.
        self.matched: list[tuple[Vertex, Vertex]] = []
        self.updates: list[tuple[Vertex, Vertex, float]] = []
        #: Results that the other side has only as printed text, made of values that this side lacks.
        self.printed: list[Vertex] = []
        #: Results whose values the other side has nowhere.
        self.lone: list[Vertex] = []
        self.mismatches: list[Mismatch] = []

    def key(self, result: Vertex) -> tuple[Any, ...]:
        """What it is excused by."""
        return self.side(result), result.node.kind, result.node.site

    def side(self, vertex: Vertex) -> int:
        """0 or 1."""
        return self._flows.index(vertex.flow)

    def is_foreign(self, result: Vertex) -> bool:
        """Whether the other side has its values nowhere."""
        return not result.is_part and not self.is_excused(result) and not self._agreement.is_found(result)

    def is_excused(self, result: Vertex) -> bool:
        """Whether a closer look has accounted for those of its line."""
        return self.key(result) in self._history.excused
