"""The gradient of an embedding, and the ops that reduce runs of rows."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits.kernels.operands import require_float
from samebits.kernels.ops.arguments import check, check_range
from samebits.kernels.ops.indexing import MONOIDS, reduced_at
from samebits.kernels.table import composite, decomposed, op


@op("embedding_dense_backward")
def embedding_backward(grad: Tensor, index: Tensor, count: int, padding: int, by_frequency: bool) -> Tensor:
    require_float(grad.dtype)
    index, rows = index.reshape(-1), grad.reshape(index.numel(), grad.shape[-1])
    out = grad.new_zeros((count, grad.shape[-1]))
    reduced_at(out, 0, index, rows, "mean" if by_frequency else "sum", not by_frequency, into=out)
    if 0 <= padding < count:
        out[padding] = 0
    return out


@decomposed("embedding_renorm_")
def embedding_renorm(weight: Tensor, index: Tensor, limit: float, order: float) -> Tensor:
    check_range(index, -len(weight), len(weight))
    used = index.long().remainder(len(weight)).unique()
    rows = weight[used]
    norms = torch.linalg.vector_norm(rows, order, 1, True)
    return weight.index_copy_(0, used, torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows))


@composite("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    weight: Tensor, index: Tensor, offsets: Tensor, by_frequency: bool = False, mode: int = 0, sparse: bool = False,
    factors: Tensor | None = None, include_last_offset: bool = False, padding: int = -1,
) -> Any:  # fmt: skip
    """The three further results serve only the stock gradient, which never runs for this graph."""
    check(index.dim() == offsets.dim() == 1 and weight.dim() == 2, "expected flat indices and offsets, and a 2D weight")
    check(not len(offsets) or offsets[0] == 0, "offsets[0] has to be 0")
    check(not len(offsets) or offsets[-1] <= len(index), f"offsets[-1] can not be greater than {len(index)}")
    check_range(index, 0, len(weight))
    count = len(offsets) - include_last_offset
    bags = torch.searchsorted(offsets.contiguous(), torch.arange(len(index), device=index.device), right=True) - 1
    used = (index != padding) & (bags >= 0) & (bags < count)
    if not used.all():
        index, bags, factors = index[used], bags[used], None if factors is None else factors[used]
    rows = F.embedding(index, weight, scale_grad_by_freq=by_frequency, sparse=sparse)
    rows = rows if factors is None else rows * factors[:, None]
    out, sizes = weight.new_zeros((count, weight.shape[1])), torch.bincount(bags, minlength=count)
    if mode == 0 or (mode == 1 and weight.itemsize > 2):  # The same bits as below, with a quicker gradient.
        out = out.index_add_(0, bags, rows)
        out = out / sizes.clamp(min=1)[:, None] if mode else out
    else:
        out = out.scatter_reduce(0, bags[:, None].expand_as(rows), rows, ("mean", "amax")[mode - 1], include_self=False)
    return out, bags, sizes, bags.new_zeros(count)


@composite("segment_reduce")
def segment_reduce(
    x: Tensor, name: str, *, lengths: Any = None, indices: Any = None, offsets: Any = None, axis: int = 0,
    unsafe: bool = False, initial: float | None = None,
) -> Tensor:  # fmt: skip
    check((lengths is None) != (offsets is None), "segment_reduce(): Either lengths or offsets must be defined.")
    starts = (lengths.cumsum(-1) - lengths if offsets is None else offsets[..., :-1]).long().contiguous()
    stops = (lengths.cumsum(-1) if offsets is None else offsets[..., 1:]).long().contiguous()
    axis, count = axis % x.dim(), stops.shape[-1]
    check(axis == stops.dim() - 1, "segment_reduce(): Expected axis to be the last dimension of lengths or offsets")
    check(((starts <= stops) & (stops <= x.shape[axis])).all(), "segment_reduce(): the segments don't fit the data")
    check(unsafe or offsets is not None or (lengths.sum(-1) == x.shape[axis]).all(), "the lengths must sum to the size")
    positions = torch.arange(x.shape[axis], device=x.device).expand(x.shape[: axis + 1]).contiguous()
    segments = torch.searchsorted(stops, positions, right=True).where(positions >= starts[..., :1], count)
    spread = (..., *[None] * (x.dim() - axis - 1))
    name = {"max": "amax", "min": "amin", "mean": "sum"}.get(original := name, name)
    check(name in MONOIDS, f"segment_reduce(): unknown reduction {name}")
    start = x.new_full(
        (*x.shape[:axis], count + 1, *x.shape[axis + 1 :]), MONOIDS[name].identity if initial is None else initial
    )
    out = start.scatter_reduce(axis, segments[spread].expand_as(x), x, name).narrow(axis, 0, count)
    return out / (stops - starts).clamp(min=initial is not None)[spread] if original == "mean" else out.contiguous()
