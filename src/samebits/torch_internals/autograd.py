"""The private parts of autograd's engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C

#: Inside, ops make no graph, no views that autograd knows of, and no new versions.
bypassed = _C._AutoDispatchBelowADInplaceOrView
keeps_graph = _C._autograd._get_current_graph_task_keep_graph
will_run: Callable[[Any], bool] = _C._will_engine_execute_node


def edge_of(x: torch.Tensor) -> tuple[Any, int]:
    """As it stands in the `next_functions` of the nodes that use the tensor."""
    edge = torch.autograd.graph.get_gradient_edge(x)
    return edge.node, edge.output_nr


def is_cast_once(x: torch.Tensor) -> bool:
    """Whether autocast keeps its cast of this tensor until its outermost region ends."""
    return x.requires_grad and x.is_leaf and not x._is_view()


def run_just_after(node: Any, other: Any) -> None:
    """Of the nodes that are ready, the engine runs the one with the highest number."""
    node._set_sequence_nr(max(other._sequence_nr() - 1, 0))


def has_saving_hooks() -> bool:
    """As activation checkpointing and offloading set them."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None
