"""The order of a reduction.

It takes the dimensions one at a time, the last first, and keeps float64 in between. Along one dimension it folds each
block of 4,096 terms, and then reduces the blocks' results in the same way. A fold deals term i to accumulator i mod 16,
and combines the accumulators from first to last.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from samebits.kernels.lang.values import Value
from samebits.kernels.numerics import SUM_BLOCK

Term = Callable[[Value], Value]
Finish = Callable[[Value, Value], Value]


def itself(x: Value) -> Value:
    return x


def as_it_is(total: Value, parameter: Value) -> Value:
    return total


def passes(sizes: Sequence[int], axes: Sequence[int], keepdim: bool) -> tuple[list[int], list[tuple[int, ...]]]:
    """The result's shape, and passes that each take (outer, length, inner) to (outer, blocks, inner).

    A pass is (outer, length, blocks, inner).
    """
    shape, found = list(sizes), list[tuple[int, ...]]()
    for axis in reversed(axes):
        while shape[axis] != 1:
            length, shape[axis] = shape[axis], max(1, -(-shape[axis] // SUM_BLOCK))
            found.append((math.prod(shape[:axis]), length, shape[axis], math.prod(shape[axis + 1 :])))
    shape = [size for axis, size in enumerate(shape) if keepdim or axis not in axes]
    return shape, found or [(1, 1, 1, math.prod(shape))]
