"""What matrix products are made of: a tile of outputs in registers, and the packing of the right-hand operand.

Each output of a tile is one chain of fused multiply-adds, in the order of its terms.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from samebits.kernels.cpu.target import target, width_of
from samebits.kernels.lang.control import Span, Variable, branches, loop, when
from samebits.kernels.lang.memory import Pointer
from samebits.kernels.lang.values import Value, at_most, fma, integer, joined, shuffle, where

ROWS = 6


def tile_width(dtype: torch.dtype) -> int:
    """How many columns a tile has, so that its sums fit the registers."""
    return max(8, target().vector_bytes * (target().registers // 8) // dtype.itemsize)


def tile_spans(dtype: torch.dtype) -> list[Span]:
    """The vectors of one row of a tile."""
    return [Span(start, width_of(dtype)) for start in range(0, tile_width(dtype), width_of(dtype))]


def run_chains(
    sums: Sequence[Sequence[Variable]],
    depth: Value,
    left: Callable[[int, Value], Value],
    right: Callable[[Value], Sequence[Value]],
    skip_zeros: bool = False,
) -> None:
    """For p below `depth`: sums[i][j] += left(i, p) * right(p)[j]."""

    def step(p: Value) -> None:
        columns = right(p)
        for i, row in enumerate(sums):
            factor = left(i, p)
            for total, column in zip(row, columns, strict=True):
                added = fma(factor, column, total.get())
                total.set(where(factor == 0, total.get(), added) if skip_zeros else added)

    even = depth & -2
    for p in loop(0, even, 2):
        step(p)
        step(p + 1)
    with when(even != depth):
        step(even)


class Matrix:
    """An operand, whose element (p, j) is `data[row(p) + column(j)]`.

    `runs` says along which index neighbours tend to be neighbours in memory: "j", "p" or "". With strides that is
    certain. With tables of offsets, which must then increase along that index, it is checked as we go.
    """

    def __init__(self, data: Pointer, rows: Value | Pointer, columns: Value | Pointer, runs: str) -> None:
        self.data, self.rows, self.columns, self.runs = data, rows, columns, runs
        self.strided = isinstance(rows, Value)

    def row(self, p: Value) -> Value:
        """The offset of row p."""
        return self.rows[p] if isinstance(self.rows, Pointer) else p if self.runs == "p" else p * self.rows

    def column(self, j: Value) -> Value:
        """The offset of column j."""
        return self.columns[j] if isinstance(self.columns, Pointer) else j if self.runs == "j" else j * self.columns


def transposed(groups: Sequence[Value]) -> list[Value]:
    """From four values of p for each of n columns, four vectors over the columns."""
    count = len(groups)
    a, b, c, d = (joined(groups[first::4]) for first in range(4))

    def mix(x: Value, y: Value, picks: tuple[int, ...]) -> Value:
        return shuffle(x, y, [base + pick % 4 + pick // 4 * count for base in range(0, count, 4) for pick in picks])

    pairs = [(mix(a, b, picks), mix(c, d, picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mix(x, y, picks) for x, y in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


def pack(packed: Pointer, b: Matrix, p0: Value, depth: Value, j0: Value, width: Value) -> None:
    """Copy a block into panels of `tile_width` columns. The last panel is filled up with the last column."""
    count, tile = width_of(packed.dtype), tile_width(packed.dtype)
    full = integer(0)
    if b.runs == "j" and b.strided:  # Row by row, as the source lies in memory.
        full = width - width % tile
        for p in loop(0, depth):
            for j in loop(0, full, tile):
                for span in tile_spans(packed.dtype):
                    (packed + (j * depth + p * tile))[span] = (b.data + (b.row(p0 + p) + j0 + j))[span]
    for j in loop(full, (width + (tile - 1)) // tile * tile, count):
        panel = packed + (j // tile * tile * depth + j % tile)
        columns = [b.column(j0 + at_most(j + position, width - 1)) for position in range(count)]

        def copy(first: Value | int, last: Value, whole: bool = False) -> None:
            for p in loop(first, last):
                row = b.data + b.row(p0 + p)
                panel[Span(p * tile, count)] = row[Span(columns[0], count)] if whole else row.gather(columns)

        if b.runs == "j":
            for whole in branches((columns[-1] - columns[0] == count - 1) & (j + count <= width)):
                copy(0, depth, whole)
        elif b.runs == "p":
            for p in loop(0, depth & -4, 4):
                start = b.row(p0 + p)
                for together in branches(b.row(p0 + p + 3) - start == 3):
                    if together:
                        groups = [b.data[Span(start + column, 4)] for column in columns]
                        for step, vector in enumerate(transposed(groups)):
                            panel[Span((p + step) * tile, count)] = vector
                    else:
                        copy(p, p + 4)
            copy(depth & -4, depth)
        else:
            copy(0, depth)
