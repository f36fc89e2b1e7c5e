"""How each tensor of one side stands to the other side."""

from __future__ import annotations

import functools
import heapq
import math

from samebits.analysis.dataflow import FEW, Vertex, reached
from samebits.analysis.match.by_value import EXACT, ByValue
from samebits.commands.compare.overlaps import Overlaps
from samebits.recording.nodes import DRAWN, LOADED, MOVED, SLICE, SOURCE, WEIGHTS, WHOLE

#: Their output may be much smaller than an input, and still depends on all of it.
PRODUCTS = {"mm", "addmm", "bmm", "convolution"}
#: The other side has its values; has not, but has those of something computed from it; has a multiple; has none.
FOUND, HARMLESS, MULTIPLE, LOST = "found", "harmless", "multiple", "lost"


class Agreement:
    """Works each answer out when it is asked for."""

    def __init__(self, pairing: ByValue) -> None:
        self.pairing, self.overlaps = pairing, Overlaps(pairing, self.is_found)
        self._standings: dict[Vertex, str] = {}
        self._beyond_repair: set[Vertex] = set()

    def is_found(self, vertex: Vertex) -> bool:
        """Whether the other side has its values, in whatever tensors."""
        pairing = self.pairing
        if vertex.node.flags & DRAWN and (partners := pairing.partners(vertex)):
            return any(pairing.are_in_order(vertex, each) for each in partners)  # All permutations have the same sums.
        if not vertex.is_telling and any(x.node.flags & DRAWN and not self.is_found(x) for x in vertex.inputs):
            return False
        if vertex.is_void or pairing.partners(vertex):
            return True
        return (vertex.is_telling or vertex.node.base == "arange") and bool(pairing.containers(vertex))

    def is_harmless(self, vertex: Vertex) -> bool:
        """Whether a tensor about as large is computed from it, and is found again."""
        return vertex in self._harmless

    def is_made_up_for(self, vertex: Vertex) -> bool:
        """Whether anything is, even a single number. A mean may be equal by symmetry, so that clears no op."""
        seen, pending = {vertex}, [(0, id(vertex), vertex)]
        while pending:  # The earliest first.
            for user in heapq.heappop(pending)[2].users:
                if user in seen or user in self._beyond_repair or user.node.kind or not user.is_telling:
                    continue
                if not self.is_found(user):
                    seen.add(user)
                    heapq.heappush(pending, (user.node.time, id(user), user))
                elif not user.node.flags & (MOVED | SOURCE):
                    return True
        self._beyond_repair |= seen
        return False

    @functools.cached_property
    def _harmless(self) -> set[Vertex]:
        # An update is small, and Adam's is much the same for any gradient. So equal weights clear only the optimizer.
        vertices = [each for flow in self.pairing.flows for each in flow.vertices]
        updates = [each for each in vertices if each.leads_to(WEIGHTS)]
        harmless = self._leading_to_found(vertices, past=set(updates))
        optimizer = reached(
            filter(self.is_found, updates),
            lambda vertex: [x for x in vertex.inputs if x.node.phase != "backward" and not self.is_found(x)],
        )
        return harmless.union(optimizer)

    def _leading_to_found(self, vertices: list[Vertex], past: set[Vertex]) -> set[Vertex]:
        leading: set[Vertex] = set()
        for vertex in reversed(vertices):
            # Equal choices say little of the scores, and an equal row little of the table that it was copied from.
            inputs = [each for each in vertex.inputs if vertex.is_telling or not each.is_telling]
            if vertex in past:
                leading.discard(vertex)
            elif not (vertex.is_telling and self.is_found(vertex)):
                leading.update(inputs if vertex in leading and not vertex.is_void else [])
            elif not vertex.node.flags & (MOVED | SOURCE) and (self.pairing.partners(vertex) or vertex.is_varied):
                most = math.inf if _is_product(vertex) and vertex.elements >= FEW else 2 * vertex.elements
                leading.update(each for each in inputs if each.elements <= most or not each.is_float)
            elif vertex in leading:
                most = 2 * vertex.elements - bool(vertex.node.flags & SLICE)
                leading.update(each for each in inputs if each.elements <= most or not each.is_float)
        return leading

    def standing(self, vertex: Vertex) -> str:
        """FOUND, HARMLESS, MULTIPLE or LOST."""
        if vertex not in self._standings:
            for each in reached([vertex], self._needed_for):
                if each not in self._standings:
                    self._standings[each] = self._work_out(each)
        return self._standings[vertex]

    def _needed_for(self, vertex: Vertex) -> list[Vertex]:
        if vertex in self._standings:
            return []
        is_mask = not vertex.is_float or vertex.is_void
        return vertex.inputs if is_mask or self._copied_from(vertex) else _masks_of(vertex)

    def _copied_from(self, vertex: Vertex) -> list[Vertex]:
        if not vertex.node.flags & MOVED or vertex in self._standings or self.pairing.partners(vertex):
            return []
        if vertex.node.base in ("tril", "triu") and not vertex.has_data:  # It makes a mask.
            return []
        return [
            each
            for each in vertex.inputs
            if each.is_float == vertex.is_float or not any(x.is_float for x in vertex.inputs)
        ]

    def _work_out(self, vertex: Vertex) -> str:
        sources = self._copied_from(vertex)
        takes = sources or (_adds_mask(vertex) and not self.pairing.partners(vertex))
        if takes and (self._is_misled(vertex) or self.has_rival(vertex)) and not self.is_harmless(vertex):
            return LOST
        is_masked = any(not each.is_void for each in _masks_of(vertex)) or _is_flattened(vertex)
        is_other_choice = is_masked and self.overlaps.has_other_choice(vertex) and not self.is_harmless(vertex)
        if is_other_choice or self._is_other_draw(vertex):
            return LOST
        if vertex.is_void:  # It may be a mask of zeros and -inf.
            return LOST if any(not x.is_telling and self._standings.get(x) == LOST for x in vertex.inputs) else FOUND
        if sources and not vertex.node.kind and all(self._standings[each] == FOUND for each in sources):
            return FOUND
        if any(self._standings[x] == LOST and x.elements == vertex.elements for x in sources) and not vertex.node.kind:
            return HARMLESS if self.is_harmless(vertex) else LOST
        is_filled = not vertex.inputs and vertex.is_constant and not (vertex.is_telling or vertex.node.flags & DRAWN)
        if is_filled or self._is_surely_found(vertex) or vertex.node.position < vertex.flow.detail_from:
            return FOUND
        if self.is_harmless(vertex) or self._is_bookkeeping(vertex) or self.overlaps.is_padded(vertex):
            return HARMLESS
        is_dropped_out = any(each.is_float and self._standings[each] == LOST for each in _masks_of(vertex))
        return MULTIPLE if not is_dropped_out and self.pairing.multiples(vertex) else LOST

    def _is_surely_found(self, vertex: Vertex) -> bool:
        """With a wide tolerance, some large tensor has any single number."""
        may_be_chance = vertex.elements == 1 and vertex.is_telling and self.pairing.floor > EXACT
        return bool(self.pairing.partners(vertex)) if may_be_chance else self.is_found(vertex)

    def _is_other_draw(self, vertex: Vertex) -> bool:
        """A backward pass that draws again may get the numbers that the other side draws in its next step."""
        if vertex.node.phase != "backward":
            return False
        if vertex.node.flags & DRAWN:
            partners = [each for each in self.pairing.partners(vertex) if each.node.step == vertex.node.step]
            return not any(self.pairing.are_in_order(vertex, each) for each in partners)
        return not vertex.is_telling and any(x.node.flags & DRAWN and self._is_other_draw(x) for x in vertex.inputs)

    def _is_misled(self, vertex: Vertex) -> bool:
        """Whether its mask or its indices come from floats that are lost."""

        def lost(vertices: list[Vertex]) -> list[Vertex]:
            return [each for each in vertices if self._standings.get(each) == LOST]

        integers = lost([each for each in vertex.inputs if not each.is_float])
        return any(each.is_float for each in reached(integers, lambda x: [] if x.is_float else lost(x.inputs)))

    def _is_bookkeeping(self, vertex: Vertex) -> bool:
        """Masks, constants and indices have many forms. One is lost only if the other side has another as large."""
        if vertex.node.flags & LOADED and vertex.is_float and vertex.elements < FEW:  # It may be in Python there.
            return all(self.is_found(x) for x in self.pairing.as_large(vertex) if x.node.flags & LOADED)
        if vertex.is_float or vertex.node.flags & SOURCE or vertex.node.kind:
            return False
        if any(self._standings[each] in (LOST, MULTIPLE) for each in vertex.inputs):
            return False
        others = [each for each in self.pairing.as_large(vertex) if each.node.dtype == vertex.node.dtype]
        if vertex.node.dtype == "bool":
            counts = vertex.node.sums.total, vertex.elements - vertex.node.sums.total
            if any(each.node.sums.total == counts[1] for each in others):  # One is the negation of the other.
                return True
            others = [x for x in others if any(abs(x.node.sums.total - n) <= min(counts) / 2 for n in counts)]
        return all(map(self.pairing.partners, others)) or vertex.elements == 1

    def ancestry(self, result: Vertex) -> list[Vertex]:
        """The tensors that lead to it, back to the first ones that are found."""
        return reached(result.inputs, lambda each: [] if each.is_telling and self.is_found(each) else each.inputs)

    def has_rival(self, vertex: Vertex) -> bool:
        """Whether the other side takes as many elements, but others, from the same tensor as this copying op."""
        pairing = self.pairing
        if vertex.node.kind:
            return False

        def takes(each: Vertex) -> bool:
            is_copy = (each.node.flags & MOVED and not each.node.kind) or _adds_mask(each)
            return bool(is_copy) and not pairing.partners(each) and not self.is_harmless(each)

        ours = reached([vertex], lambda x: x.inputs if x is vertex or takes(x) else [])
        sources = [x for x in ours if x is not vertex and x.is_float == vertex.is_float and not x.is_constant]
        partners = [partner for source in sources for partner in pairing.partners(source)]
        theirs = reached(partners, lambda x: filter(takes, x.users))
        return any((x.elements, x.is_float) == (vertex.elements, vertex.is_float) and takes(x) for x in theirs)


def _is_product(vertex: Vertex) -> bool:
    """Of matrices, by one op or written out."""
    is_written_out = vertex.node.base == "sum" and all(each.node.base == "mul" for each in vertex.inputs)
    return is_written_out or vertex.node.base in PRODUCTS


def _masks_of(vertex: Vertex) -> list[Vertex]:
    """And its indices."""
    return [each for each in vertex.inputs if each.elements > 1 and not each.is_telling]


def _is_flattened(vertex: Vertex) -> bool:
    """Whether an op has computed zero or one value for many elements, as a clamp does."""
    sample = vertex.node.sample
    if sample is None or vertex.node.flags & (MOVED | SOURCE):
        return False
    return sample.length * WHOLE < 0.97 * vertex.elements * sample.reach


def _adds_mask(vertex: Vertex) -> bool:
    return vertex.node.base == "add" and not vertex.is_void and any(each.is_void for each in vertex.inputs)
