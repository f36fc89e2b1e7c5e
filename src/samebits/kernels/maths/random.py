"""Random numbers as a function of a key and a position: Threefry-2x32 with 20 rounds (Salmon et al., SC 2011)."""

from __future__ import annotations

import math

from samebits.kernels.lang.values import F32, F64, I32, I64, Type, Value, intrinsic, sqrt
from samebits.kernels.maths.exponential import log
from samebits.kernels.maths.trigonometric import cos

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def threefry(key: Value, position: Value) -> tuple[Value, Value]:
    """Two int32 words from two int64s, each of which is taken low word first."""
    keys = [key.to(I32), (key >> 32).to(I32)]
    keys.append(keys[0] ^ keys[1] ^ _PARITY)
    a, b = position.to(I32) + keys[0], (position >> 32).to(I32) + keys[1]
    for turn in range(20):
        a = a + b
        b = intrinsic("fshl", b, b, _ROTATIONS[turn % 8]) ^ a
        if turn % 4 == 3:
            count = turn // 4 + 1
            a, b = a + keys[count % 3], b + (keys[(count + 1) % 3] + count)
    return a, b


def uniform(key: Value, position: Value, element: Type) -> Value:
    """In [0, 1): the top 24 bits of the first word, or for float64 the top 53 bits of both."""
    a, b = threefry(key, position)
    if element == F32:
        return a.unsigned_shift(8).to(F32) * 2.0**-24
    return ((a.unsigned_to(I64) << 21) | b.unsigned_shift(11).unsigned_to(I64)).to(F64) * 2.0**-53


def open_uniform(key: Value, position: Value) -> Value:
    """A float64 that is neither 0 nor 1: the middle of one of 2^52 intervals."""
    a, b = threefry(key, position)
    fraction = (a.unsigned_to(I64) << 20) | b.unsigned_shift(12).unsigned_to(I64)
    return (fraction | (1023 << 52)).viewed_as(F64) - (1 - 2.0**-53)


def happens(key: Value, position: Value, probability: Value) -> Value:
    """True with this probability, taken to 31 bits."""
    return threefry(key, position)[0].unsigned_shift(1).to(F64) < probability.to(F64) * 2.0**31


def normal(key: Value, position: Value, element: Type) -> Value:
    """Box and Muller's transform. A float64 takes its angle from the complement of the position."""
    if element == F32:
        a, b = threefry(key, position)
        radius, turn = (a.unsigned_shift(1).to(F32) + 0.5) * 2.0**-31, b.to(F32) * 2.0**-32
    else:
        radius, turn = open_uniform(key, position), open_uniform(key, ~position)
    return sqrt(-2 * log(radius)) * cos(turn * (2 * math.pi))
