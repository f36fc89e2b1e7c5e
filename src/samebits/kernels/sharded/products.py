"""Matrix products and attention on DTensors."""

from __future__ import annotations

from typing import Any

import torch

from samebits.errors import NotPortableError
from samebits.kernels import parts, relay
from samebits.kernels.ops import attention  # noqa: F401  It defines the two ops.
from samebits.kernels.sharded.placing import along, is_in_optimizer, replicated, sharded_dim, span_of, whole
from samebits.torch_internals.distributed import Handler, is_sharded, local, placed, unhandled

aten = torch.ops.aten


def _product_at(first: int) -> Handler:
    """For an op whose two matrices begin at this argument."""

    def product(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        a, b = args[first : first + 2]
        inner = a.dim() - 1
        if is_sharded(a) and a.device_mesh.ndim > 1 and is_in_optimizer():
            return unhandled(op, [along(each, None) for each in args], kwargs)
        if not (sharded_dim(a) == inner or sharded_dim(b) == inner - 1) or not _fit(a, b):
            return unhandled(op, args, kwargs)
        mesh, terms = a.device_mesh, a.shape[-1]
        before, after = map(whole, args[:first]), map(whole, args[first + 2 :])
        operands = *before, local(along(a, inner)), local(along(b, inner - 1)), *after
        with parts.setting(relay.leg, relay.Leg(mesh.get_group(), span_of(terms, mesh)[0], terms)):
            return replicated(op(*operands, **kwargs), mesh)

    return product


def _fit(a: Any, b: Any) -> bool:
    """If not, DTensor raises its own error, or adds integers."""
    if not (is_sharded(a) and is_sharded(b) and a.is_floating_point()):
        return False
    return bool(a.device_mesh == b.device_mesh and a.dim() == b.dim() and a.shape[-1] == b.shape[-2])


def _attention_at(first: int) -> Handler:
    """For an op whose queries are this argument. Each rank takes the heads of its queries."""

    def by_heads(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        q, k, v, mask = args[first : first + 4]
        if not is_sharded(q) or not all(
            x.is_replicate() or (x.is_shard() and x.dim < q.dim() - 2) for x in q.placements
        ):
            raise NotPortableError(
                "attention has no portable kernel for context parallelism; its queries must be a DTensor that is "
                "sharded by heads or samples"
            )
        mesh, placements = q.device_mesh, q.placements

        def own(x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return x
            x = x if is_sharded(x) else placed(x, mesh, [torch.distributed.tensor.Replicate()] * mesh.ndim, x.shape)
            with torch.no_grad():
                return local(x.redistribute(placements=placements))

        results = op(*map(own, args), **kwargs)
        if not first:
            return placed(results, mesh, placements, (*q.shape[:-1], v.shape[-1]))
        shapes = q.shape, k.shape, v.shape, mask.shape if args[2] else None
        return tuple(
            x if shape is None else placed(x, mesh, placements, shape) for x, shape in zip(results, shapes, strict=True)
        )

    return by_heads


HANDLERS: dict[Any, Handler] = {
    **dict.fromkeys([aten.mm.default, aten.bmm.default, aten._scaled_mm.default], _product_at(0)),
    **dict.fromkeys([aten.addmm.default, aten.baddbmm.default], _product_at(1)),
    torch.ops.samebits.attention.default: _attention_at(0),
    torch.ops.samebits.attention_backward.default: _attention_at(3),
}
