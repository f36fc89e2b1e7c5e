"""The nodes of a shadowed run as a graph, a stretch at a time, so that memory does not grow with the run."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy

from samebits.recording.nodes import (
    COLLECTIVE,
    INNER,
    MOVED,
    SOURCE,
    WEIGHTS,
    WHOLE,
    Node,
    Nodes,
    Sample,
    Sums,
)
from samebits.recording.scratch import ScratchRecording

#: The error of a tensor with fewer elements is a matter of luck.
FEW = 32
_MOST_GAIN, _MOST_INHERITED = 1e7, 100
#: These may give a tiny output whose digits are all good.
_SHRINKING = {"exp", "exp2", "mul", "div", "pow", "prod", "cumprod", "reciprocal", "sigmoid", "softmax", "softplus"}
_MOST_NODES, _MOST_VALUES = 40_000, 1 << 25


class Vertex:
    """A node among its neighbours."""

    __slots__ = (
        "budget",
        "depth",
        "elements",
        "flow",
        "gain",
        "has_data",
        "inputs",
        "is_float",
        "is_part",
        "is_void",
        "node",
        "rank",
        "samples",
        "users",
    )

    def __init__(self, node: Node, flow: Dataflow, batch: Nodes, inputs: list[Vertex]) -> None:
        self.node, self.flow, self.rank, self.samples, self.inputs = node, flow, batch.rank, batch.samples, inputs
        self.users: list[Vertex] = []
        self.elements, self.is_float = node.elements, node.is_float
        #: The number of ops that compute something on the longest way here.
        self.depth: int = max((each.depth for each in inputs), default=0) + bool(inputs and not node.flags & MOVED)
        #: Whether it is zero but for rounding, so that its digits mean nothing.
        self.is_void: bool = self._is_void()
        #: The error that it could as well have had, and how many roundings that is worth.
        self.budget: float = 0.0 if self.is_void else node.error
        self.gain: float = min(_MOST_GAIN, max(1.0, self.budget / node.grain)) if node.grain else 1.0
        if self.elements < FEW and not self.is_void:
            for each in inputs:
                self.budget = max(self.budget, min(each.budget, _MOST_INHERITED * each.node.grain))
                self.gain = max(self.gain, min(each.gain, _MOST_INHERITED))
        #: Whether it depends on more than constants.
        self.has_data: bool = any(each.has_data for each in inputs) or (self.is_float and not self.is_constant)
        self.has_data |= bool(node.flags & SOURCE or len(inputs) < len(node.inputs))
        #: Whether it was seen to be one of the numbers that add up to one of the other side's.
        self.is_part = False
        for each in inputs:
            each.users.append(self)

    @property
    def size(self) -> float:
        """The root of the mean square."""
        return math.sqrt(self.node.sums.squares / max(1, self.elements))

    def _is_void(self) -> bool:
        node, floats = self.node, [each for each in self.inputs if each.is_float]
        if node.sums.odd or not self.is_float:
            return False
        if not node.sums.absolute or (node.kind == WEIGHTS and self.size < 1e-9):
            return True
        if floats and all(each.is_void for each in floats):
            return bool(node.flags & MOVED) or self.size < 1e-12
        has_cancelled = self.size < 1e-11 * max((each.size for each in floats), default=0.0)
        return has_cancelled and node.base not in _SHRINKING and (1 <= node.error < math.inf or node.dtype == "float64")

    @property
    def is_telling(self) -> bool:
        """Whether its values are too odd to be shared by chance, as those of ones, counts and masks are not."""
        sums = self.node.sums
        if not self.is_float or self.is_void or not sums.squares:
            return False
        if self.elements == 1:
            return self.has_data and not _is_whole(math.frexp(sums.total)[0] * (1 << 16))
        return not _is_whole(sums.absolute**2 / sums.squares)  # If it is, they have one magnitude or are zero.

    @property
    def is_constant(self) -> bool:
        """Whether its elements all have one magnitude."""
        sums = self.node.sums
        return sums.absolute**2 >= self.elements * sums.squares * (1 - 1e-12) or not sums.absolute

    @property
    def is_varied(self) -> bool:
        """Whether its sample shows that few of its elements are repeated."""
        sample, sums = self.node.sample, self.node.sums
        return bool(sample and 8 * sample.length * WHOLE * sums.squares >= sums.absolute**2 * sample.reach)

    @property
    def is_kept_whole(self) -> bool:
        """Whether its sample has all its values."""
        return self.node.sample is not None and self.node.sample.reach == WHOLE

    def values(self) -> Any:
        """Its sample, as an array."""
        sample = self.node.sample
        if sample is None or not sample.length:
            return numpy.empty(0)
        return numpy.fromfile(self.samples, count=sample.length, offset=8 * sample.offset)

    @property
    def maker(self) -> Vertex:
        """For a result, the latest op that wrote it. Any other node is its own."""
        return max(self.inputs, key=time_of) if self.node.kind and self.inputs else self

    def leads_to(self, kind: str) -> bool:
        """Whether it was taken for a result of this kind."""
        return any(user.node.kind == kind for user in self.users)

    def __repr__(self) -> str:
        node = self.node
        return f"<{node.kind or node.op} {node.shape} at line {node.line}, number {node.number}>"


def _is_whole(number: float) -> bool:
    return abs(number - round(number)) <= 1e-12 * abs(number)


def time_of(vertex: Vertex) -> int:
    """A key that sorts each vertex after its inputs."""
    return vertex.node.time


def reached(starts: Iterable[Vertex], following: Callable[[Vertex], Iterable[Vertex]]) -> list[Vertex]:
    """The starts, and all that `following` leads to from them, in the order of time."""
    seen = dict.fromkeys(starts)
    pending = list(seen)
    while pending:
        for each in following(pending.pop()):
            if each not in seen:
                seen[each] = None
                pending.append(each)
    return sorted(seen, key=time_of)


def whole_op(vertex: Vertex) -> Vertex:
    """The op that was opened, if it is a piece of one."""
    return reached([vertex], lambda each: each.users if each.node.flags & INNER else [])[-1]


def computed_by(vertex: Vertex) -> Vertex:
    """The op that computed its values, past those that copied them."""
    while vertex.node.flags & MOVED and (sources := [x for x in vertex.inputs if x.is_float == vertex.is_float]):
        vertex = max(sources, key=time_of)
    return vertex


class Dataflow:
    """One side of a comparison. All its processes share it."""

    def __init__(self, recording: ScratchRecording) -> None:
        self.recording = recording
        #: The present stretch, in the order of time.
        self.vertices: list[Vertex] = []
        #: Results up to this time belong to an earlier stretch.
        self.judged_until = 0
        self.is_exhausted = False
        #: If the run looked closely only at later ops, the position of the first.
        self.detail_from = 0
        self._batches: Iterator[Nodes] = recording.each_fact(Nodes)
        self._by_number: dict[tuple[str, int], Vertex] = {}

    def read(self) -> None:
        """Extend the stretch, as far as it may go."""
        values, until = 0, len(self.vertices) + _MOST_NODES
        while len(self.vertices) < until and values < _MOST_VALUES:
            if (batch := next(self._batches, None)) is None:
                self.is_exhausted = True
                break
            for row in batch.rows:
                node = Node(*row)
                node = node._replace(sums=Sums(*node.sums), sample=node.sample and Sample(*node.sample))
                inputs = [found for number in node.inputs if (found := self._by_number.get((batch.samples, number)))]
                vertex = self._by_number[batch.samples, node.number] = Vertex(node, self, batch, inputs)
                self.vertices.append(vertex)
                values += node.sample.length if node.sample else 0
        self.vertices.sort(key=time_of)
        self._join_ranks()

    def _join_ranks(self) -> None:
        """What a collective op writes depends on what the other ranks gave to theirs."""
        counts: dict[tuple[Any, ...], int] = {}
        calls: dict[tuple[Any, ...], list[Vertex]] = {}
        for vertex in self.vertices:
            if vertex.node.flags & COLLECTIVE:
                call = vertex.node.step, vertex.node.op, vertex.elements
                counts[vertex.rank, call] = count = counts.get((vertex.rank, call), 0) + 1
                calls.setdefault((call, count), []).append(vertex)
        for together in calls.values():
            given = dict.fromkeys(each for vertex in together for each in vertex.inputs)
            for vertex in together:
                for each in given:
                    if each not in vertex.inputs and each.node.time < vertex.node.time:
                        vertex.inputs.append(each)
                        each.users.append(vertex)

    def forget(self, until: int) -> None:
        """Let go of the stretch up to this time, but for its end, where the other side may still find partners."""
        self.judged_until = until
        count = sum(each.node.time <= until for each in self.vertices) - _MOST_NODES // 4
        gone, self.vertices = self.vertices[: max(0, count)], self.vertices[max(0, count) :]
        for vertex in gone:
            del self._by_number[vertex.samples, vertex.node.number]
        if gone:
            first = self.vertices[0].node.time
            for vertex in self.vertices:
                vertex.inputs = [each for each in vertex.inputs if each.node.time >= first]
            for vertex in gone:
                vertex.inputs, vertex.users = [], []

    def results(self, *kinds: str) -> list[Vertex]:
        """Those of the stretch that are still to be judged."""
        return [each for each in self.vertices if each.node.kind in kinds and each.node.time > self.judged_until]

    def has_detail_of(self, vertex: Vertex) -> bool:
        """Whether the ops that led to it were looked at closely."""
        ops = (each for each in reversed(self.vertices) if each.rank == vertex.rank and each.node.inputs)
        last = next(
            (x for x in ops if x.node.time <= vertex.node.time and not (x.node.kind or x.node.flags & INNER)), None
        )
        return last is None or last.node.sample is not None
