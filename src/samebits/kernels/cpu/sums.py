"""The two ways in which a kernel adds up a row.

`fold` is ordered. Term i goes to accumulator i mod 16, in float64, and the accumulators are then combined from first to
last. Terms that equal the identity change nothing at the end of a row.

`FixedPointSum` has no order. Each term is cut into bins of 23 bits, and each bin adds exactly. Terms of zero change
nothing anywhere in a row.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from samebits.kernels.lang.control import Span, Variable, branches, loop, spans
from samebits.kernels.lang.values import (
    F64,
    Operand,
    Type,
    Value,
    at_least,
    constant,
    integer,
    mask_below,
    where,
)
from samebits.kernels.maths.fixed_point import in_bins
from samebits.kernels.monoids import ADD, Monoid
from samebits.kernels.numerics import BINS, SUM_ACCUMULATORS


def padded(value: Value, span: Span, filler: float) -> Value:
    """`value`, with `filler` in the positions beyond the end of the row."""
    return value if span.count is None else where(mask_below(span.count, span.width), value, filler)


def across(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine the elements of a vector, from first to last."""
    total = vector.at(0)
    for position in range(1, vector.width):
        total = combine(total, vector.at(position))
    return total


def fold(length: Operand, term: Callable[[Span], Value], monoid: Monoid = ADD) -> Value:
    """The float64 total of a row, in the order that is given above."""
    total = Variable(constant(monoid.identity, F64))
    for short in branches(integer(length) < SUM_ACCUMULATORS):
        if short:  # Each accumulator would hold one term.
            for position in loop(0, length):
                total.set(monoid.combine(total.get(), term(Span(position, 1)).to(F64)))
        else:
            accumulators = Variable(constant(monoid.identity, F64, SUM_ACCUMULATORS))
            for span in spans(length, SUM_ACCUMULATORS):
                accumulators.set(monoid.combine(accumulators.get(), padded(term(span), span, monoid.identity).to(F64)))
            total.set(across(accumulators.get(), monoid.combine))
    return total.get()


def largest(length: Operand, term: Callable[[Span], Value], element: Type, width: int) -> Value:
    """The greatest term that is not NaN, or -inf. Zero is always +0."""
    best = Variable(constant(-math.inf, element, 2 * width))
    for span in spans(length, 2 * width):
        best.set(at_least(best.get(), padded(term(span), span, -math.inf)))
    return across(best.get(), at_least) + 0.0


class FixedPointSum:
    """For up to 2^30 terms between -1 and 1. What lies below the last bin is rounded off each term."""

    def __init__(self, element: Type, width: int) -> None:
        self._bins = [Variable(constant(0, F64, width)) for _ in range(BINS[element.bits])]

    def add(self, term: Value) -> None:
        """Add a vector of terms."""
        for total, part in zip(self._bins, in_bins(term), strict=True):
            total.add(part)

    def total(self) -> Value:
        """The sum in float64, from the lowest bin up."""
        result = constant(0, F64)
        for each in reversed(self._bins):
            result = result + across(each.get(), operator.add)
        return result
