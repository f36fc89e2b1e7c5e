"""Pairs the tensors of two different programs by their values in float64, whatever their names, shapes and order."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import Any

import numpy

from samebits.analysis.dataflow import Dataflow, Vertex
from samebits.analysis.match.value_index import ValueIndex
from samebits.recording.nodes import WHOLE, Sums, rank_of

#: How far apart equal values may be, for each rounding that their error is worth: if all was computed in float64, and
#: if one side has a constant in float32 that the other has as a Python number.
EXACT, AS_FLOAT32 = 2e-11, 2e-7
_WIDEST = 1e-3
_MOST_FACTORS, _SEVERAL = 16, 4


def distance(a: Sums, b: Sums) -> float:
    """An estimate of how far apart two tensors are, relative to their size, if their elements are lined up."""
    if bool(a.odd) != bool(b.odd):
        return math.inf
    if not (a.squares and b.squares):
        return float(a.absolute != b.absolute)
    return max(
        abs(a.absolute - b.absolute) / max(a.absolute, b.absolute),
        abs(a.squares - b.squares) / max(a.squares, b.squares) / 2,
        abs(a.total - b.total) / (math.sqrt(a.squares) + abs(a.total)),
    )


def added(sums: Sequence[Sums]) -> Sums:
    """Those of all these tensors together."""
    total, absolute, squares, odd = map(math.fsum, zip(*sums, strict=True))
    return Sums(total, absolute, squares, int(odd))


def _magnitudes(vertex: Vertex) -> Any:
    """Those of its sample, less the small ones, which may have few good digits."""
    if vertex.is_void or vertex.node.sums.odd:
        return numpy.empty(0)
    values = numpy.abs(vertex.values())
    if not (vertex.is_float and len(values)):
        return values
    return values[values >= math.sqrt(values.dot(values) / len(values)) / 100]


def _may_be_multiple(vertex: Vertex, other: Vertex, factor: float) -> bool:
    """The sums of a few values that lie close together have the right ratios by chance."""
    if not (vertex.is_kept_whole and other.is_kept_whole):
        return True
    ours, theirs = (numpy.abs(each.values()).max(initial=0) for each in (vertex, other))
    return math.isclose(ours, theirs * abs(factor), rel_tol=1e-5)


class ByValue:
    """The stretches that the two sides hold just now."""

    def __init__(self, flows: tuple[Dataflow, Dataflow]) -> None:
        self.flows, self.floor = flows, EXACT
        self._others = {flows[0]: ValueIndex(flows[1]), flows[1]: ValueIndex(flows[0])}
        self._partners: dict[Vertex, list[Vertex]] = {}
        self._containers: dict[Vertex, list[Vertex]] = {}
        self._sharers: dict[Vertex, dict[Vertex, int]] = {}
        self._multiples: dict[Vertex, list[tuple[Vertex, float]]] = {}

    def with_floor(self, floor: float) -> ByValue:
        """The same, with another tolerance."""
        other = object.__new__(ByValue)
        vars(other).update(vars(self), floor=floor, _partners={}, _containers={}, _sharers={}, _multiples={})
        return other

    def tolerance(self, *vertices: Vertex) -> float:
        """It grows with what the run has made of its own rounding, since it makes as much of float64's."""
        if not any(each.is_float for each in vertices):
            return 1e-14
        return min(max(_WIDEST, 4 * self.floor), self.floor * max(each.gain for each in vertices))

    def are_equal(self, a: Vertex, b: Vertex) -> bool:
        """Whether they have the same elements, in any order and with any number of zeros."""
        return (a.is_void and b.is_void) or distance(a.node.sums, b.node.sums) <= self.tolerance(a, b)

    def are_in_order(self, a: Vertex, b: Vertex) -> bool:
        """Whether two equal ones also have them in one order, as far as that is known."""
        if a.node.order is None or b.node.order is None or a.is_void:
            return True
        return abs(a.node.order - b.node.order) <= 8 * self.tolerance(a, b) * math.sqrt(a.node.sums.squares)

    def partners(self, vertex: Vertex) -> list[Vertex]:
        """Those of the other side that are equal to it."""
        if vertex not in self._partners:
            width = max(self.tolerance(vertex), min(_WIDEST, self.floor * 1e4))
            near = self._others[vertex.flow].with_size(vertex, width) if not vertex.is_void else []
            self._partners[vertex] = [each for each in near if self.are_equal(vertex, each)]
        return self._partners[vertex]

    def containers(self, vertex: Vertex) -> list[Vertex]:
        """Those of the other side that together have all its elements, but for signs, as far as the samples show."""
        if vertex not in self._containers:
            self._containers[vertex] = self.containers_among(vertex, None)
        return self._containers[vertex]

    def containers_among(self, vertex: Vertex, among: Container[Vertex] | None) -> list[Vertex]:
        """The same, if only these count."""
        magnitudes = _magnitudes(vertex)
        is_found, kept = numpy.zeros(len(magnitudes), bool), []
        for holder, positions in self._holders(vertex, magnitudes).items():
            if among is None or holder in among:
                if self._differs_in_few(vertex, holder, len(positions) / len(magnitudes)):
                    return []
                is_found[positions] = True
                kept.append(holder)
        if not kept or is_found.all():
            return kept
        ranks = rank_of(magnitudes.view("u4")[1::2])
        reach = min(each.node.sample.reach for each in kept if each.node.sample)
        is_inside = (ranks > 1) & (ranks < reach - 2)  # At an edge, the other sample may just have missed it.
        is_shown = reach < WHOLE and is_found[is_inside].all() and is_found[is_inside].sum() >= 3
        return kept if is_shown else []

    def _holders(self, vertex: Vertex, magnitudes: Any) -> dict[Vertex, Any]:
        """Those of the other side that have more of these values of it than by chance, and the positions of those."""
        sample, found = vertex.node.sample, dict[Vertex, Any]()
        if sample is None or not len(magnitudes):
            return found
        tolerance, size = self.tolerance(vertex), math.sqrt(magnitudes.dot(magnitudes) / len(magnitudes))
        widths = tolerance * numpy.maximum(magnitudes, size / 3)
        # Values that cluster, as the exponentials of small numbers do, meet by chance more often.
        clustering = max(1.0, size / (2 * magnitudes.std() or size)) if len(magnitudes) >= 2 * _SEVERAL else 1.0
        for holder, positions in self._others[vertex.flow].holders(magnitudes, widths).items():
            assert holder.node.sample is not None
            # The smaller the samples' reach, the closer their values lie together.
            crowding = WHOLE / max(1, sample.reach, holder.node.sample.reach)
            by_chance = len(magnitudes) * holder.node.sample.length * tolerance * crowding * clustering
            is_evident = len(positions) >= min(2, len(magnitudes), holder.elements) or by_chance < 1e-4
            if is_evident and len(positions) > 8 * by_chance:
                found[holder] = positions
        return found

    def sharers(self, vertex: Vertex) -> dict[Vertex, int]:
        """Those of the other side that have several of the values that it has and its inputs lack, and how many."""
        if vertex not in self._sharers:
            new = _magnitudes(vertex)
            for each in vertex.inputs:
                new = new[~numpy.isin(new, numpy.abs(each.values()))]
            self._sharers[vertex] = {x: len(at) for x, at in self._holders(vertex, new).items() if len(at) >= _SEVERAL}
        return self._sharers[vertex]

    def repeats(self, vertex: Vertex) -> bool:
        """Whether earlier ops of its own side have made all its values."""
        magnitudes = _magnitudes(vertex)
        if not len(magnitudes):
            return vertex.is_void
        own = self._others[self.flows[vertex.flow is self.flows[0]]]
        holders = own.holders(magnitudes, self.tolerance(vertex) * magnitudes)
        earlier = [at for each, at in holders.items() if each.node.position < vertex.node.position]
        return bool(earlier) and len(numpy.unique(numpy.concatenate(earlier))) == len(magnitudes)

    def holders(self, vertex: Vertex) -> list[Vertex]:
        """Those of the other side that have several of its values."""
        return [each for each, at in self._holders(vertex, _magnitudes(vertex)).items() if len(at) >= _SEVERAL]

    def have_equal_elements(self, vertex: Vertex, other: Vertex) -> bool:
        """Whether most are, as far as the samples show. After a softmax or a norm the sums may hardly move."""
        magnitudes, theirs = _magnitudes(vertex), numpy.sort(numpy.abs(other.values()))
        if not (len(magnitudes) and len(theirs)):
            return True
        widths = self.tolerance(vertex, other) * numpy.maximum(magnitudes, vertex.size / 3)
        is_near = theirs.searchsorted(magnitudes + widths, "right") > theirs.searchsorted(magnitudes - widths)
        return bool(2 * is_near.sum() >= min(len(magnitudes), len(theirs)))

    def _differs_in_few(self, vertex: Vertex, holder: Vertex, share: float) -> bool:
        """Whether the holder is its counterpart, and the samples miss where they differ."""
        ours, theirs = vertex.node.sums.absolute, holder.node.sums.absolute
        is_sampled = vertex.node.sample is not None and vertex.node.sample.reach < WHOLE
        gap = abs(ours - theirs) / max(ours, theirs)
        return (
            is_sampled
            and share > 0.9
            and holder.elements == vertex.elements
            and self.tolerance(vertex, holder) < gap < 0.01
        )

    def counterparts(self, vertex: Vertex) -> list[Vertex]:
        """Its partners, or else its containers."""
        return self.partners(vertex) or self.containers(vertex)

    def multiples(self, vertex: Vertex) -> list[tuple[Vertex, float]]:
        """Those of the other side of which, or of whose parts, it is a multiple, each with the factor."""
        if not vertex.is_telling or vertex.is_constant:
            return []
        if vertex not in self._multiples:
            self._multiples[vertex] = self._whole_multiples(vertex) or self._multiples_of_parts(vertex)
        return self._multiples[vertex]

    def _multiples_of_parts(self, vertex: Vertex) -> list[tuple[Vertex, float]]:
        """A factor changes which values a sample keeps, so this works only for tensors that are kept whole."""
        magnitudes, tolerance = numpy.unique(_magnitudes(vertex)), 4 * self.tolerance(vertex)
        if len(magnitudes) < 2 * _SEVERAL or not vertex.is_kept_whole:
            return []
        found = []
        for factor in self._others[vertex.flow].factors(magnitudes[: -_SEVERAL - 2 : -1], tolerance)[:_MOST_FACTORS]:
            holders = self._holders(vertex, magnitudes / factor)
            is_covered = holders and len(numpy.unique(numpy.concatenate(list(holders.values())))) == len(magnitudes)
            if is_covered and abs(factor - 1) > 100 * tolerance:
                found += [(holder, float(factor)) for holder in holders]
        return found

    def _whole_multiples(self, vertex: Vertex) -> list[tuple[Vertex, float]]:
        found, ours = [], vertex.node.sums
        for other in self._others[vertex.flow].with_shape(vertex, 4 * self.tolerance(vertex)):
            theirs = other.node.sums
            factor = math.copysign(ours.absolute / theirs.absolute, ours.total * theirs.total)
            scaled = Sums(theirs.total * factor, theirs.absolute * abs(factor), theirs.squares * factor**2, theirs.odd)
            tolerance = 4 * self.tolerance(vertex, other)
            is_near = tolerance < abs(abs(factor) - 1) < 100 * tolerance  # Then any small change looks like a factor.
            if distance(ours, scaled) <= tolerance and not is_near and _may_be_multiple(vertex, other, factor):
                found.append((other, factor))
        return found

    def as_large(self, vertex: Vertex) -> list[Vertex]:
        """Those of the other side that have as many elements."""
        return self._others[vertex.flow].by_count.get(vertex.elements, [])

    def nearest(self, vertex: Vertex) -> tuple[Vertex | None, float]:
        """The closest of those, and its distance."""
        alike = [each for each in self.as_large(vertex) if each.is_float == vertex.is_float]
        distances = [(each, distance(vertex.node.sums, each.node.sums)) for each in alike]
        return min(distances, key=lambda pair: pair[1], default=(None, math.inf))
