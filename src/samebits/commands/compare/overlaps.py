"""What it means that a tensor has some of the other side's values, and is no partner of any of its tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from samebits.analysis.dataflow import Vertex
from samebits.analysis.match.by_value import ByValue, added, distance
from samebits.recording.nodes import MOVED, SOURCE, WEIGHTS, Sums


class Overlaps:
    """`is_found` tells whether the other side has all the values of a tensor."""

    def __init__(self, pairing: ByValue, is_found: Callable[[Vertex], bool]) -> None:
        self._pairing, self._is_found = pairing, is_found

    def has_other_choice(self, vertex: Vertex) -> bool:
        """Whether the other side has as many elements here and many of these values, but keeps or masks others.

        It may have all of them somewhere else, as in the tensor that it masks or in the steps of a running sum.
        """
        pairing = self._pairing
        if not vertex.is_telling or vertex.node.kind or pairing.partners(vertex) or not self._is_found(vertex):
            return False
        ours, holders = self._calls[_call_key(vertex)], pairing.holders(vertex)
        count = sum(each.elements for each in ours)
        sizes = {sum(each.elements for each in self._calls[_call_key(holder)]) for holder in holders}
        if not sizes & {count, count / 2}:  # It may stand for two tensors.
            return False
        larger = {each for each in holders if each.node.op == vertex.node.op and each.elements > vertex.elements}
        if not vertex.node.flags & MOVED and pairing.containers_among(vertex, larger):
            return False
        inside = {each for each in holders if pairing.containers_among(each, set(ours))}
        return not pairing.containers_among(vertex, inside)

    def is_padded(self, vertex: Vertex) -> bool:
        """Whether it has all that the other side computes here, in however many calls, and only something more."""
        if vertex.node.flags & SOURCE or vertex.node.phase in ("backward", "optimizer") or self._is_found(vertex):
            return False
        sharers = [] if vertex.leads_to(WEIGHTS) else self._pairing.sharers(vertex)
        alike = [each for sharer in sharers for each in self._calls[_call_key(sharer)]]
        # It may stand for several ops on one input, as fused projections do.
        for sharer in sharers:
            users = (user for source in sharer.inputs for user in source.users)
            alike += [each for each in users if (each.node.op, each.node.step) == (sharer.node.op, sharer.node.step)]
        ours = set(self._calls[_call_key(vertex)])
        if not all(
            self._pairing.containers_among(each, ours) for each in sharers if each.node.base == vertex.node.base
        ):
            return False
        return bool(sharers) and all(map(self._is_found, alike))

    def has_partner_together(self, vertex: Vertex, among: Iterable[Vertex]) -> bool:
        """Whether the calls of its line in this step make the same elements as those of one of these."""

        def together(each: Vertex) -> Sums:
            return added([call.node.sums for call in self._calls[_call_key(each)]])

        ours, others = together(vertex), {_call_key(each): each for each in among}.values()
        return any(distance(ours, together(each)) <= self._pairing.tolerance(vertex, each) for each in others)

    @functools.cached_property
    def _calls(self) -> dict[tuple[object, ...], list[Vertex]]:
        calls: dict[tuple[object, ...], list[Vertex]] = {}
        for vertex in (each for flow in self._pairing.flows for each in flow.vertices):
            calls.setdefault(_call_key(vertex), []).append(vertex)
        return calls

    def share_right(self, vertex: Vertex) -> int:
        """How many of the values that a lost tensor computes the other side has in one of its own."""
        is_computed = vertex.is_telling and not vertex.node.flags & SOURCE
        by_call: dict[tuple[object, ...], int] = {}
        for each, count in self._pairing.sharers(vertex).items() if is_computed else ():
            key = each.node.site, each.node.op, each.node.step
            by_call[key] = by_call.get(key, 0) + count
        return max(by_call.values(), default=0)


def _call_key(vertex: Vertex) -> tuple[object, ...]:
    """Equal for the calls that a loop over examples makes in one layer."""
    return vertex.flow, vertex.node.site, vertex.node.op, vertex.node.step, vertex.depth
