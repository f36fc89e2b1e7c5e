"""Finds a number of one side as the sum or the mean of numbers of the other, as over micro-batches or ranks."""

from __future__ import annotations

from typing import Any

import numpy

from samebits.analysis.dataflow import Dataflow, Vertex, reached
from samebits.recording.model import READOUT
from samebits.recording.nodes import INNER

#: Runs of up to this many are tried wherever they begin. Longer ones must be all that a line makes in a step.
_LONGEST_RUN = 32
_MOST_CHANCE = 1e-3


class Totals:
    """Of the numbers that each op of a line makes in a row, on any ranks."""

    def __init__(self, flow: Dataflow) -> None:
        by_line: dict[tuple[Any, ...], list[Vertex]] = {}
        for each in sorted(flow.vertices, key=lambda each: each.node.step):
            node = each.node
            is_computed = node.phase in ("forward", "setup") and not (node.kind or node.flags & INNER)
            if each.elements == 1 and is_computed and (each.is_telling or each.is_void):
                by_line.setdefault((node.file, node.line, node.op), []).append(each)
        self._lines = list(by_line.values())
        pieces = [numpy.empty((4, 0))]
        for number, line in enumerate(self._lines):
            running = numpy.cumsum([0, *(each.node.sums.total for each in line)], dtype=numpy.longdouble)
            edges = numpy.flatnonzero(numpy.diff([each.node.step for each in line], prepend=-1, append=-1))
            runs: list[tuple[Any, Any]] = [
                (numpy.arange(len(line) - n + 1), n) for n in range(2, min(len(line), _LONGEST_RUN) + 1)
            ]
            for firsts, counts in [*runs, (edges[:-1], numpy.diff(edges))]:
                sums = abs(running[firsts + counts] - running[firsts]).astype(float)
                for totals in (sums, sums / counts):
                    pieces.append(numpy.stack(numpy.broadcast_arrays(totals, number, firsts, counts)))
        table = numpy.concatenate(pieces, axis=1)
        self._table = table[:, numpy.argsort(table[0])]

    def parts_of(self, result: Vertex, tolerance: float) -> list[Vertex]:
        """Those of every run whose sum or mean it is. Or it is a mean of more, and Python divides their sum."""
        if parts := self._adding_up_to(abs(result.node.sums.total), result, tolerance):
            return parts
        for total in _undivided(result):
            parts = self._adding_up_to(abs(total), result, tolerance)
            if read_out := [each for each in parts if each.leads_to(READOUT)]:
                return read_out
        return []

    def _adding_up_to(self, wanted: float, result: Vertex, tolerance: float) -> list[Vertex]:
        first, last = self._table[0].searchsorted([wanted * (1 - tolerance), wanted * (1 + tolerance)])
        runs = [
            self._lines[int(line)][int(at) : int(at + count)] for _, line, at, count in self._table[:, first:last].T
        ]
        if self._table.shape[1] * tolerance > _MOST_CHANCE:  # Among so many, one far away may be equal by chance.
            runs = [run for run in runs if run[0].node.step == run[-1].node.step == result.maker.node.step]
        return [each for run in runs if len(run) > 1 for each in run]


def _undivided(result: Vertex) -> list[float]:
    """The sum that it is the mean of, if it is one."""
    totals = []
    for vertex in reached(
        [result], lambda x: x.inputs if x.elements == 1 and x.node.base not in ("sum", "mean") else []
    ):
        if vertex.elements == 1 and vertex.is_telling and vertex.node.base in ("sum", "mean"):
            totals += [each.node.sums.total for each in vertex.inputs]
    return totals if len(totals) == 1 else []
