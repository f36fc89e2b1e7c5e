"""Sums over a sharded dimension, as in the gradient of a norm's weight under sequence parallelism.

The ranks first trade that dimension for one that is kept, so that each has all the terms of some of the sums.
"""

from __future__ import annotations

from typing import Any

import torch

from samebits import torch_internals
from samebits.kernels import backend
from samebits.kernels.ops.arguments import axes
from samebits.kernels.sharded.placing import (
    along,
    is_called_from,
    is_cut_in,
    is_in_optimizer,
    shard,
    sharded_dim,
    whole,
)
from samebits.torch_internals.distributed import Handler, local, unhandled

aten = torch.ops.aten


def _reduction_over(at: int) -> Handler:
    """For an op whose dimensions are this argument."""

    def reduction(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x, *rest = args
        dims = axes(args[at] if at < len(args) else None, x)
        if not (is_cut_in(x, dims) and x.is_floating_point() and _do_all_ranks_ask(x)):
            return unhandled(op, args, kwargs)
        kept = [dim for dim in range(x.dim()) if dim not in dims and x.shape[dim] >= x.device_mesh.size()]
        traded = along(x, kept[-1] if kept and x.device_mesh.ndim == 1 else None)
        return along(unhandled(op, (traded, *rest), kwargs), None)

    return reduction


def _do_all_ranks_ask(x: Any) -> bool:
    """Outside a pass and a step, one rank may look at the sum of a weight by itself, and must not be left waiting."""
    is_in_graph = x.grad_fn is not None or torch_internals.running_backward_node() is not None
    return is_in_graph or torch_internals.is_in_module_call() or is_in_optimizer() or is_called_from(torch.nn.init)


def _number(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """DTensor would read this rank's term alone. `trunc_normal_` asks so whether it must draw again."""
    [x] = args
    if any(each.is_partial() for each in x.placements) and _do_all_ranks_ask(x):
        return op(whole(x))
    return unhandled(op, args, kwargs)


def _layer_norm_backward(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    grad, x, normalized, mean, rstd, weight, bias, wanted = args
    dim, leading = sharded_dim(mean), x.dim() - len(normalized)
    if dim is None or dim >= leading:
        return unhandled(op, args, kwargs)
    mesh, width = x.device_mesh, x.shape[leading:].numel()
    grad, own, mean, rstd = (local(along(each, dim)) for each in (grad, x, mean, rstd))
    rows = 1, own.shape[:leading].numel(), width
    to_x, *terms = backend.norm_backward(grad.expand_as(own), own, rows, whole(weight), mean, rstd, by_row=False)

    def total(each: torch.Tensor, parameter: Any) -> Any:
        spread = shard(each.view(*own.shape[:leading], width), mesh, dim, (*x.shape[:leading], width))
        sums = backend.reduce(local(along(spread, leading)).flatten(0, -2), [0], parameter.dtype)
        return along(shard(sums, mesh, 0, [width]), None).view(normalized)

    sums = (total(*pair) if asked else None for *pair, asked in zip(terms, (weight, bias), wanted[1:], strict=True))
    return shard(to_x, mesh, dim, x.shape) if wanted[0] else None, *sums


HANDLERS: dict[Any, Handler] = {
    **dict.fromkeys([aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim], _reduction_over(1)),
    aten.linalg_vector_norm.default: _reduction_over(2),
    **dict.fromkeys([aten._local_scalar_dense.default, aten.is_nonzero.default], _number),
    aten.native_layer_norm_backward.default: _layer_norm_backward,
}
