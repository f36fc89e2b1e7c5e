"""The order in which the micro-batches of a batch are added up, which depends on nothing but their number.

Node k of level l covers the micro-batches from ceil(k M / 2^l) up to ceil((k + 1) M / 2^l), and its sum is that of its
two halves. Rank r of R computes those from ceil(r M / R) on. So with a power of two for R each rank has one whole node,
and otherwise at most 2 log2(M / R) + 2 of them. Ranks that shard the model take the micro-batches in turn instead,
which changes who computes what, and no sum. This order must never change between releases.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")
#: The first micro-batch, and the one after the last.
Span = tuple[int, int]


def share(count: int, part: int, parts: int) -> Span:
    """Of `count` micro-batches, those of one rank, or of one node of a level."""
    return -(-part * count // parts), -(-(part + 1) * count // parts)


def indices(count: int, rank: int, ranks: int, *, in_turn: bool) -> range:
    """The micro-batches that one rank computes."""
    return range(rank, count, ranks) if in_turn else range(*share(count, rank, ranks))


@functools.lru_cache(maxsize=8)
def _nodes(count: int) -> frozenset[Span]:
    levels = range((count - 1).bit_length() + 1)
    return frozenset(share(count, node, 1 << level) for level in levels for node in range(1 << level))


class Sums(Generic[T]):
    """Takes the sums of nodes from left to right, and adds two as soon as they make up their parent."""

    def __init__(self, count: int, add: Callable[[T, T], T]) -> None:
        self._nodes, self._add = _nodes(count), add
        self.spans: list[Span] = []
        self.values: list[T] = []

    def push(self, span: Span, value: T) -> None:
        while self.spans and self.spans[-1][1] == span[0] and (self.spans[-1][0], span[1]) in self._nodes:
            span, value = (self.spans.pop()[0], span[1]), self._add(self.values.pop(), value)
        self.spans.append(span)
        self.values.append(value)


@functools.lru_cache(maxsize=8)
def spans_by_rank(count: int, ranks: int, *, in_turn: bool = False) -> list[list[Span]]:
    """The nodes that each rank is left with when it has added up all that it can."""
    found = []
    for rank in range(ranks):
        sums: Sums[None] = Sums(count, lambda left, right: None)
        for index in indices(count, rank, ranks, in_turn=in_turn):
            sums.push((index, index + 1), None)
        found.append(sums.spans)
    return found
