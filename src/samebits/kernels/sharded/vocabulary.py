"""Embeddings, log-softmax and the negative log-likelihood, where the ranks share out the vocabulary.

Softmax's maximum and its sum in fixed point have no order, so each rank takes those of its shard.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from samebits.kernels.backend import converted, elementwise, reduce
from samebits.kernels.broadcasting import Formula
from samebits.kernels.lang.memory import working_dtype
from samebits.kernels.lang.values import F32, Value
from samebits.kernels.maths.fixed_point import in_bins
from samebits.kernels.maths.softmax import LOG_BACKWARD, LOG_SOFTMAX, Recipe
from samebits.kernels.monoids import ADD, MAXIMUM
from samebits.kernels.numerics import BINS
from samebits.kernels.ops.arguments import axis, check_range
from samebits.kernels.sharded.placing import along, merged, replicated, shard, sharded_dim, span_of, stacked, whole
from samebits.torch_internals.distributed import Handler, is_sharded, local, unhandled

aten = torch.ops.aten
_IGNORED = -1


def _own(index: Tensor, count: int, mesh: Any, otherwise: int) -> tuple[Tensor, Tensor]:
    """The indices into this rank's shard, and where they lie in it."""
    start, size = span_of(count, mesh)
    is_own = (index >= start) & (index < start + size)
    return (index.long() - start).where(is_own, otherwise), is_own


def _embedding(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    weight, index = args[:2]
    if sharded_dim(weight) != 0:
        return unhandled(op, args, kwargs)
    mesh, rows, index = weight.device_mesh, local(weight), whole(index)
    check_range(index, 0, len(weight))
    own, is_own = _own(index, len(weight), mesh, 0)
    found = op(rows if len(rows) else rows.new_zeros(1, weight.shape[1]), own)
    return replicated(merged(found, is_own[..., None], mesh), mesh)


def _embedding_backward(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Each rank adds up only its own rows, and one more for all the others."""
    grad, index, count, padding, by_frequency = args
    if grad.device_mesh.ndim > 1 or sharded_dim(grad) == grad.dim() - 1:
        return unhandled(op, args, kwargs)
    mesh, index = grad.device_mesh, whole(index)
    size = span_of(count, mesh)[1]
    own = _own(index.where(index != padding, -1), count, mesh, size)[0]
    return shard(op(whole(grad), own, size + 1, size, by_frequency)[:size], mesh, 0, (count, grad.shape[-1]))


@functools.cache
def _bin(number: int, is_wide: bool) -> Formula:
    return lambda term: in_bins(term if is_wide else term.to(F32))[number]


@functools.cache
def _summary(recipe: Recipe, is_wide: bool) -> Formula:
    def formula(total: Value, by: Value) -> Value:
        return recipe.summary(total, by if is_wide else by.to(F32))

    return formula


def _along_vocabulary(recipe: Recipe, first: Any, second: Any, dim: int) -> Any:
    x, y, mesh = local(along(first, dim)), local(along(second, dim)), first.device_mesh
    working = working_dtype(x.dtype)
    is_wide = working is torch.float64
    sizes = x if recipe is LOG_SOFTMAX else elementwise(recipe.size, x, y, dtype=working)
    tops = stacked(reduce(sizes, [dim], working, MAXIMUM, keepdim=True), mesh)
    by = elementwise(recipe.reference, reduce(tops, [0], working, MAXIMUM))
    terms = elementwise(recipe.term, x, y, by, dtype=working)
    count = BINS[8 * working.itemsize]
    bins = torch.stack(
        [reduce(terms, [dim], torch.float64, ADD, _bin(at, is_wide), keepdim=True) for at in range(count)]
    )
    del sizes, terms
    total = functools.reduce(torch.add, reduce(stacked(bins, mesh), [0], torch.float64).flip(0))
    summary = elementwise(_summary(recipe, is_wide), total, by, dtype=torch.float64, into=torch.empty_like(by))
    # The logarithmic recipes do not need their terms again.
    out = elementwise(recipe.result, x, y, 0.0, by, summary, dtype=working, into=x.new_empty(x.shape))
    return shard(out, mesh, dim, first.shape)


def _log_softmax(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x, dim, half_to_float = args
    if sharded_dim(x) != axis(dim, x):
        return unhandled(op, args, kwargs)
    x = x.float() if half_to_float else x
    return _along_vocabulary(LOG_SOFTMAX, x, x, axis(dim, x))


def _log_softmax_backward(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    grad, y, dim, dtype = args
    if sharded_dim(y) != axis(dim, y):
        return unhandled(op, args, kwargs)
    out = _along_vocabulary(LOG_BACKWARD, grad, y, axis(dim, y))
    return shard(converted(local(out), dtype), y.device_mesh, axis(dim, y), y.shape)


def _nll_loss(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Every rank gets each target's own value, and takes the loss of those as if there were one class."""
    x, target, weight, reduction, ignored = args
    if not is_sharded(x) or x.device_mesh.ndim > 1:
        return unhandled(op, args, kwargs)
    mesh, target = x.device_mesh, whole(target)
    if sharded_dim(x) != 1 or weight is not None:
        return tuple(replicated(each, mesh) for each in op(whole(x), target, whole(weight), reduction, ignored))
    check_range(target[target != ignored], 0, x.shape[1])
    (own, is_own), values = _own(target.unsqueeze(1), x.shape[1], mesh, 0), local(x)
    picked = merged(values.gather(1, own) if values.shape[1] else values.new_zeros(own.shape), is_own, mesh)
    results = op(picked, torch.where(target == ignored, _IGNORED, 0), None, reduction, _IGNORED)
    return tuple(replicated(each, mesh) for each in results)


def _nll_loss_backward(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    grad, x, target, weight, reduction, ignored, total = args
    if not is_sharded(x) or x.device_mesh.ndim > 1:
        return unhandled(op, args, kwargs)
    mesh, (grad, target, weight, total) = x.device_mesh, map(whole, (grad, target, weight, total))
    if sharded_dim(x) != 1 or weight is not None:
        return replicated(op(grad, whole(x), target, weight, reduction, ignored, total), mesh)
    own = _own(target.long().where(target != ignored, -1), x.shape[1], mesh, _IGNORED)[0]
    return shard(op(grad, local(x), own, None, reduction, _IGNORED, total), mesh, 1, x.shape)


HANDLERS: dict[Any, Handler] = {
    aten.embedding.default: _embedding,
    aten.embedding_dense_backward.default: _embedding_backward,
    aten._log_softmax.default: _log_softmax,
    aten._log_softmax_backward_data.default: _log_softmax_backward,
    **dict.fromkeys([aten.nll_loss_forward.default, aten.nll_loss2d_forward.default], _nll_loss),
    **dict.fromkeys([aten.nll_loss_backward.default, aten.nll_loss2d_backward.default], _nll_loss_backward),
}
