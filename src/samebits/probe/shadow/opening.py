"""Runs a composite op, such as attention, piece by piece in float64, so that a written-out version finds partners."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from samebits import torch_internals as internals
from samebits.probe.shadow.graph import Graph
from samebits.probe.shadow.kinds import kind_of, tensors_in
from samebits.probe.shadow.places import Where
from samebits.recording.nodes import INNER, Node

#: PyTorch's own definitions of these are as people write them out.
_DECOMPOSED = {
    *("addmm", "baddbmm", "silu", "gelu", "mse_loss", "nll_loss_forward", "binary_cross_entropy_with_logits"),
    *("native_layer_norm", "native_batch_norm", "native_group_norm", "native_layer_norm_backward"),
    *("_softmax_backward_data", "_log_softmax_backward_data", "nll_loss2d_forward"),
}


def _softmax(self: torch.Tensor, dim: int, **_: object) -> list[torch.Tensor]:
    top = self.amax(dim, keepdim=True)
    shifted = self - top
    powers = shifted.exp()
    total = powers.sum(dim, keepdim=True)
    return [powers / total, top + total.log()]


def _log_softmax(self: torch.Tensor, dim: int, **_: object) -> list[torch.Tensor]:
    return [self - _softmax(self, dim)[1]]


def _attention(
    query: torch.Tensor, key: torch.Tensor, is_causal: bool, attn_mask: Any, scale: float | None, **_: object
) -> list[torch.Tensor]:
    key = key.repeat_interleave(query.size(-3) // key.size(-3), -3)
    scores = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    return _softmax(scores if attn_mask is None else scores + attn_mask, -1)


def _attention_backward(grad_out: torch.Tensor, value: torch.Tensor, **others: Any) -> list[torch.Tensor]:
    shares, _ = _attention(**others)
    by_share = grad_out @ value.repeat_interleave(grad_out.size(-3) // value.size(-3), -3).mT
    return [shares * (by_share - (by_share * shares).sum(-1, keepdim=True))] * 2


_OURS: dict[str, Callable[..., list[torch.Tensor]]] = {
    "_softmax": _softmax,
    "_safe_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
}


def can_open(name: str) -> bool:
    """For the name of an op, without namespace and overload."""
    return name in _OURS or name in _DECOMPOSED


def open_op(
    graph: Graph, op: Any, twins: dict[str, Any], read: list[tuple[torch.Tensor, list[Node]]], where: Where
) -> list[list[Node]]:
    """Add the nodes inside an op. Returns the last ones for its first outputs.

    `read` has each twin with the nodes that wrote it.
    """
    kind, pieces = kind_of(op), _Pieces(graph, where, read)
    with contextlib.suppress(RuntimeError, KeyError), pieces.entered():  # The op has run, so it is merely not opened.
        if kind.base in _OURS:
            outputs = _OURS[kind.base](**twins)
        else:
            copies = {name: twins[name].clone() for name in kind.side_effects if twins[name] is not None}
            values = [(twins | copies)[name] for name in kind.positional]
            outputs = internals.decomposition(op.name())(*values, **{name: twins[name] for name in kind.keywords})
        return [pieces.writers(tensor) for tensor in tensors_in(outputs)]
    return []


class _Pieces(internals.DispatchMode):
    def __init__(self, graph: Graph, where: Where, read: list[tuple[torch.Tensor, list[Node]]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._graph, self._where = graph, where
        self._writers: dict[torch.UntypedStorage, list[Node]] = {}
        for twin, nodes in read:
            self._writers.setdefault(twin.untyped_storage(), []).extend(nodes)

    def writers(self, tensor: torch.Tensor) -> list[Node]:
        return self._writers.get(tensor.untyped_storage(), [])

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = kind_of(op), kwargs or {}
        if kind.is_composite:
            with self.entered():
                return internals.run_composite(op, *args, **kwargs)
        result = op(*args, **kwargs)
        if not (kind.is_view or kind.is_fresh):
            inputs = [node for tensor in tensors_in([*args, *kwargs.values()]) for node in self.writers(tensor)]
            for tensor in tensors_in(result):
                scalars = kind.scalars(args, kwargs)
                node = self._graph.add(
                    kind.name, kind.flags | INNER, inputs, self._where, None, tensor, scalars=scalars
                )
                self._writers[tensor.untyped_storage()] = [node]
        return result
