"""Weights that one side stores less a constant, as the gain of a norm that is used as `1 + weight`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from samebits.analysis.dataflow import Dataflow, Vertex
from samebits.analysis.match.by_value import ByValue
from samebits.recording.nodes import START

#: By label, the one value that a weight begins with in all its elements.
Starts = dict[str, float]


def constant_starts(flow: Dataflow) -> Starts:
    """Those that its stretch shows."""
    starts = (x for x in flow.results(START) if x.elements and x.is_constant)
    return {x.node.label: x.node.sums.total / x.elements for x in starts if _has_one_sign(x)}


def _has_one_sign(vertex: Vertex) -> bool:
    return math.isclose(abs(vertex.node.sums.total), vertex.node.sums.absolute)


def moved_alike(pairing: ByValue, updates: Sequence[list[Vertex]], starts: tuple[Starts, Starts]) -> set[Vertex]:
    """The weights of each side's update that began with constants, if those differ and they have moved equally."""
    weights = [[x for x in side if x.node.label in own] for side, own in zip(updates, starts, strict=True)]
    if not all(weights):
        return set()
    ours, theirs = (_movement(side, own) for side, own in zip(weights, starts, strict=True))
    both = weights[0] + weights[1]
    limit = pairing.tolerance(*both) * math.fsum(x.node.sums.absolute + x.node.sums.squares for x in both)
    is_alike = ours[0] != theirs[0] and all(abs(a - b) <= limit for a, b in zip(ours[1:], theirs[1:], strict=True))
    return set(both) if is_alike else set()


def _movement(weights: list[Vertex], starts: Starts) -> list[float]:
    """The sum that they began with, and that of the ways they have come since, and of the squares of those."""
    rows = []
    for weight in weights:
        start, count, sums = starts[weight.node.label], weight.elements, weight.node.sums
        rows.append(
            (start * count, sums.total - start * count, sums.squares - start * (2 * sums.total - start * count))
        )
    return list(map(math.fsum, zip(*rows, strict=True)))
