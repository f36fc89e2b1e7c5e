"""Looks the tensors of one side up by their sums and by their values, for `by_value`."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy

from samebits.analysis.dataflow import Dataflow, Vertex
from samebits.recording.nodes import MOVED

_MOST_HITS = 64
#: A multiple of a part is looked for only among this many values.
_MOST_SCALED = 1 << 20


def _shape_of(vertex: Vertex) -> float:
    """A number that no factor changes."""
    sums = vertex.node.sums
    return sums.absolute**2 / sums.squares if sums.squares else 0.0


class ValueIndex:
    """The vertices of one side, sorted by what they can be found by."""

    def __init__(self, flow: Dataflow) -> None:
        self._vertices = [each for each in flow.vertices if not each.is_void]
        self._absolutes = self._sorted([each.node.sums.absolute for each in self._vertices])

    @staticmethod
    def _sorted(keys: Any) -> tuple[Any, Any]:
        order = numpy.argsort(keys := numpy.asarray(keys))
        return keys[order], order

    def _near(self, index: tuple[Any, Any], key: float, width: float) -> list[Vertex]:
        first, last = index[0].searchsorted([key * (1 - width), math.nextafter(key * (1 + width), math.inf)])
        return [self._vertices[at] for at in sorted(index[1][first:last].tolist())]

    def with_size(self, vertex: Vertex, width: float) -> list[Vertex]:
        return self._near(self._absolutes, vertex.node.sums.absolute, width)

    @functools.cached_property
    def _shapes(self) -> tuple[Any, Any]:
        return self._sorted([_shape_of(each) for each in self._vertices])

    def with_shape(self, vertex: Vertex, width: float) -> list[Vertex]:
        return self._near(self._shapes, _shape_of(vertex), width)

    @functools.cached_property
    def by_count(self) -> dict[int, list[Vertex]]:
        found: dict[int, list[Vertex]] = {}
        for each in self._vertices:
            found.setdefault(each.elements, []).append(each)
        return found

    @functools.cached_property
    def _elements(self) -> tuple[Any, Any]:
        samples = [each.values() for each in self._vertices]
        magnitudes, order = self._sorted(numpy.abs(numpy.concatenate([numpy.empty(0), *samples])))
        owners = numpy.repeat(numpy.arange(len(samples), dtype="i4"), [len(each) for each in samples])
        return magnitudes, owners[order]

    @functools.cached_property
    def _whole_magnitudes(self) -> Any:
        samples, count = [numpy.empty(0)], 0
        for each in self._vertices:
            if each.is_kept_whole and each.is_float and not each.node.flags & MOVED and count < _MOST_SCALED:
                samples.append(numpy.abs(each.values()))
                count += len(samples[-1])
        magnitudes = numpy.unique(numpy.concatenate(samples))
        return magnitudes[magnitudes > 1e-100]

    def factors(self, magnitudes: Any, tolerance: float) -> Any:
        """The numbers by which these can all be divided to give values of this side."""
        keys = firsts = self._whole_magnitudes
        for ratio in magnitudes[1:] / magnitudes[0]:
            above = keys[keys.searchsorted(firsts * (ratio * (1 - tolerance))).clip(max=len(keys) - 1)]
            firsts = firsts[abs(above - firsts * ratio) <= firsts * (ratio * tolerance)]
        return magnitudes[0] / firsts[numpy.diff(firsts, prepend=0) > tolerance * firsts]

    def holders(self, magnitudes: Any, widths: Any) -> dict[Vertex, Any]:
        """For each vertex whose sample has some of these, the positions of those."""
        keys, owners = self._elements
        firsts, lasts = keys.searchsorted(magnitudes - widths), keys.searchsorted(magnitudes + widths, "right")
        counts = numpy.minimum(lasts - firsts, max(_MOST_HITS, (1 << 16) // len(magnitudes)))
        positions = numpy.repeat(numpy.arange(len(magnitudes)), counts)
        found = owners[numpy.arange(len(positions)) + numpy.repeat(firsts - (counts.cumsum() - counts), counts)]
        order = numpy.argsort(found, kind="stable")
        distinct, starts = numpy.unique(found[order], return_index=True)
        pieces = numpy.split(positions[order], starts[1:])
        return {self._vertices[at]: piece for at, piece in zip(distinct.tolist(), pieces, strict=False)}
