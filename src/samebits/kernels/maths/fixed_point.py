"""Sums without an order. Each term is cut into bins of 23 bits, and each bin adds exactly in float64."""

from __future__ import annotations

import math

from samebits.kernels.lang.values import F64, Value, at_least
from samebits.kernels.numerics import BIN_BITS, BINS


def in_bins(term: Value) -> tuple[Value, ...]:
    """The highest first. The term lies between -1 and 1."""
    fraction_bits, parts = 23 if term.bit_width == 32 else 52, []
    for index in range(BINS[term.bit_width]):
        shifter = math.ldexp(1.5, fraction_bits + 1 - (index + 1) * BIN_BITS)
        part = (term + shifter) - shifter
        parts.append(part.to(F64))
        term = term - part
    return tuple(parts)


def scale_for(largest: Value) -> Value:
    """The power of two that brings terms of up to this size between -1 and 1."""
    exponent_only = (largest.bits() & largest.like(math.inf).bits()).viewed_as(largest.element)
    return 0.5 / at_least(exponent_only, 2.0**-126 if largest.bit_width == 32 else 2.0**-1022)
