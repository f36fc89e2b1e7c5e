"""The shuffled order of an epoch, of which any stretch can be computed alone, in constant memory.

Up to 4,096 samples are sorted by a keyed hash. More go through eight rounds of a Feistel network over the next even
number of bits, again and again until the value is in range, which makes a permutation of the range. The order for a
seed and an epoch must never change between releases.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from samebits.training import streams

_BLOCK, _ROUNDS = 4096, 8


def shuffled(count: int, seed: int, epoch: int, start: int = 0) -> Iterator[int]:
    """The indices from position `start` on."""
    keys = np.frombuffer(streams.words(("order", seed, epoch), 8 * _ROUNDS), dtype="<u8")
    if count <= _BLOCK:
        hashes = _mixed(_mixed(np.arange(count, dtype=np.uint64) ^ keys[0]) ^ keys[1])
        yield from np.argsort(hashes, kind="stable")[start:].tolist()
        return
    half = ((count - 1).bit_length() + 1) // 2
    for first in range(start, count, _BLOCK):
        values = _feistel(np.arange(first, min(first + _BLOCK, count), dtype=np.uint64), half, keys)
        while (outside := np.flatnonzero(values >= np.uint64(count))).size:
            values[outside] = _feistel(values[outside], half, keys)
        yield from values.tolist()


def _feistel(values: Any, half: int, keys: Any) -> Any:
    shift, mask = np.uint64(half), np.uint64((1 << half) - 1)
    left, right = values >> shift, values & mask
    for key in keys:
        left, right = right, left ^ (_mixed(right ^ key) & mask)
    return (left << shift) | right


def _mixed(values: Any) -> Any:
    """The finaliser of SplitMix64, a bijection in which every bit of the output depends on every bit of the input."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))
