"""Gives a node to the part of a tensor that a view picks, so that a wrong slice is blamed on its own line."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from samebits.probe.shadow.graph import Graph
from samebits.probe.shadow.places import Where
from samebits.probe.shadow.twins import Slice, geometry_of
from samebits.recording.nodes import MOVED, SLICE, Node

_MOST_REMEMBERED = 256


def note(graph: Graph, base: torch.Tensor, views: list[torch.Tensor], op: Callable[[], Slice]) -> None:
    """An op has made these views of `base`. One that only rearranges a slice stands for the same."""
    for view in views:
        if geometry := geometry_of(view):
            slices = graph.twins.copy_of(view).slices
            if _distinct(view) < _distinct(base):
                slices[geometry] = op()
            elif same := slices.get(geometry_of(base)):
                slices[geometry] = same
            if len(slices) > _MOST_REMEMBERED:
                del slices[next(iter(slices))]


def _distinct(tensor: torch.Tensor) -> int:
    return math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)


def read(graph: Graph, tensor: torch.Tensor, where: Where) -> tuple[torch.Tensor, list[Node]]:
    """As `Graph.read`, but with the node of the slice, if it is one."""
    twin, writers = graph.read(tensor, where)
    if not (graph.sample_size and writers and tensor.numel()):
        return twin, writers
    part = graph.twins.copy_of(tensor).slices.get(geometry_of(tensor))
    if part is None or (len(writers) == 1 and writers[0].elements == _distinct(tensor)):
        return twin, writers
    if part.node is None or part.node.inputs != [each.number for each in writers]:
        once = tuple(slice(None) if step else slice(1) for step in tensor.stride())
        part.node = graph.add(
            part.op, MOVED | SLICE, writers, part.where, tensor[once], twin[once], scalars=part.scalars
        )
    return twin, [part.node]
