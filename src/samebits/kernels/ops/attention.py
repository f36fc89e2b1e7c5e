"""`scaled_dot_product_attention`. On the CPU, 16-bit inputs are computed in float32 and rounded once."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from samebits import devices, torch_internals
from samebits.kernels import backend, parts
from samebits.kernels.backend import reduce
from samebits.kernels.lang.memory import working_dtype
from samebits.kernels.operands import AttentionOptions, broadcast_shape
from samebits.kernels.ops.arguments import check, same_float
from samebits.kernels.ops.sampling import draw_key, kept_at_random
from samebits.kernels.refusal import Unsupported
from samebits.kernels.table import op

# As real ops, the kernels are seen by dispatch modes: profilers, selective checkpointing and `samebits check`.
_library = torch.library.Library("samebits", "FRAGMENT")
_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float scale, float dropout, int key, int[] heads"
_library.define(f"attention({_ARGUMENTS}) -> Tensor")
_library.define(
    f"attention_backward(Tensor grad, Tensor out, bool to_mask, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)"
)


def _forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *options: Any) -> Tensor:
    return backend.attention(q, k, v, mask, AttentionOptions(*options))


def _backward(
    grad: Tensor, out: Tensor, to_mask: bool, q: Tensor, k: Tensor, v: Tensor, mask: Any, *options: Any
) -> Any:
    deltas = reduce(grad.to(working_dtype(out.dtype)) * out, [out.dim() - 1], torch.float64)
    return (
        *backend.attention_backward(grad, deltas, q, k, v, mask, AttentionOptions(*options), to_mask),
        q.new_empty(0),
    )[:4]


for _key in ("CPU", "CUDA"):
    _library.impl("attention", _forward, _key)
    _library.impl("attention_backward", _backward, _key)


def _form(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    """For `torch.compile`'s front end, which needs the shape."""
    return torch.empty_like(q) if q.shape[-1] == v.shape[-1] else q.new_empty((*q.shape[:-1], v.shape[-1]))


torch.library.register_fake("samebits::attention", _form, lib=_library)


def _unfused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: AttentionOptions) -> Tensor:
    scores = q @ k.mT * options.scale
    if options.causal:
        scores = scores.where(scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    if mask is not None:
        scores = scores + mask.to(q.dtype) if mask.is_floating_point() else scores.where(mask, -math.inf)
    weights: Tensor = torch.ops.aten._safe_softmax(scores, -1)
    if options.dropout:
        weights = weights * kept_at_random(weights, options) / (1 - options.dropout or 1)
    return weights @ v


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: AttentionOptions, *inputs: Any) -> Any:
        out = torch.ops.samebits.attention.default(*inputs, *options)
        ctx.options = options
        ctx.save_for_backward(out, *inputs)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        out, *inputs = ctx.saved_tensors
        return None, *_Gradients.apply(ctx.options, ctx.needs_input_grad[4], out.detach(), grad, *inputs)  # type: ignore[no-untyped-call]


class _Gradients(torch.autograd.Function):
    """A second derivative is taken through the unfused form."""

    @staticmethod
    def forward(ctx: Any, options: AttentionOptions, to_mask: bool, out: Tensor, grad: Tensor, *inputs: Any) -> Any:
        ctx.options, ctx.count = options, 3 + to_mask
        ctx.save_for_backward(grad, *inputs)
        results = torch.ops.samebits.attention_backward.default(grad, out, to_mask, *inputs, *options)
        return results if to_mask else (*results[:3], None)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *directions: Any) -> Any:
        grad, *inputs = ctx.saved_tensors
        with torch.enable_grad():
            grad, *free = (each.detach().requires_grad_() for each in (grad, *inputs[: ctx.count]))
            q, k, v, mask = free + inputs[ctx.count :]
            first = torch.autograd.grad(_unfused(q, k, v, mask, ctx.options), free, grad, create_graph=True)
            second = torch.autograd.grad(first, (grad, *free), directions[: ctx.count], allow_unused=True)
        return None, None, None, *(*second, None)[:5]


@op("scaled_dot_product_attention", composite=True)
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, dropout: float = 0.0, causal: bool = False,
    *, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    same_float(q, k, v)
    if torch_internals.under_transform() or torch_internals.in_forward_mode():
        raise Unsupported("has no portable kernel under torch.func or forward-mode differentiation")
    check(min(q.dim(), k.dim(), v.dim()) >= 2, "Expected query, key, and value to all be at least 2 dimensional")
    check(
        q.shape[-1] == k.shape[-1] and k.shape[-2] == v.shape[-2], f"sizes don't fit: {q.shape}, {k.shape}, {v.shape}"
    )
    check(0 <= dropout <= 1, f"dropout probability has to be between 0 and 1, but got {dropout}")
    dtype, working = q.dtype, working_dtype(q.dtype)
    if mask is not None and mask.dtype is not torch.bool:
        check(mask.dtype in (dtype, torch.float32), f"attn_mask must be bool, float32 or {dtype}, but is {mask.dtype}")
        mask = mask.to(working)
    if not devices.uses_triton(q):
        q, k, v = q.to(working), k.to(working), v.to(working)
    groups = 0
    if enable_gqa and not q.shape[-3] == k.shape[-3] == v.shape[-3]:
        heads, groups = q.shape[-3], math.lcm(k.shape[-3], v.shape[-3])
        check(heads % groups == 0, "Number of heads in key and value must divide the number of heads in query")
        k, v = (x if x.shape[-3] == groups else x.repeat_interleave(groups // x.shape[-3], -3) for x in (k, v))
        if mask is not None:
            mask = mask.expand(*mask.shape[:-3], heads, q.shape[-2], k.shape[-2]).unflatten(-3, (groups, -1))
        q, k, v = q.unflatten(-3, (groups, -1)), k.unsqueeze(-3), v.unsqueeze(-3)
    batch = broadcast_shape(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    q, k, v = (x if list(x.shape[:-2]) == batch else x.expand(*batch, -1, -1) for x in (q, k, v))
    mask = None if mask is None else mask.expand(*batch, q.shape[-2], k.shape[-2])
    scale = 1 / math.sqrt(q.shape[-1] or 1) if scale is None else scale
    options = AttentionOptions(
        causal, scale, dropout, draw_key(None) if dropout and not torch_internals.is_building_graph() else 0
    )
    if dropout and (cut := parts.cut_of_heads(q)):
        options = options._replace(heads=cut)
    with torch_internals.no_autocast():
        out: Tensor = _Attention.apply(options, q, k, v, mask)  # type: ignore[no-untyped-call]
    return (out.flatten(-4, -3) if groups else out).to(dtype)
