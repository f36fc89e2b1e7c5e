"""The long tail, through PyTorch's own decompositions onto the other ops."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from samebits import torch_internals
from samebits.kernels.deterministic import grid_sampling
from samebits.kernels.ops.arguments import check_range, reduced_loss
from samebits.kernels.table import composite, decomposed

_WITHOUT_MATMUL = 2  # As PyTorch numbers the modes of cdist.
_PLAIN = "addr glu glu_backward linalg_cross renorm trace max_unpool2d max_unpool3d _addmm_activation"


def _adopted(name: str, *args: Any, **kwargs: Any) -> Any:
    return torch_internals.decomposition(f"aten::{name}")(*args, **kwargs)


for _name in _PLAIN.split():
    decomposed(_name)(functools.partial(_adopted, _name))

# Only its `out=` form has a kernel of its own.
decomposed("mvlgamma")(torch.mvlgamma)

decomposed("grid_sampler_2d", "grid_sampler_3d")(grid_sampling.sampled)
decomposed("grid_sampler_2d_backward", "grid_sampler_3d_backward")(grid_sampling.gradients)


# The gradients of these have no decomposition, so autograd differentiates those of the ops.
@composite("multi_margin_loss")
def multi_margin_loss(x: Tensor, target: Tensor, *settings: Any) -> Any:
    loss = _adopted("multi_margin_loss", x, target, *settings)
    return loss if target.dim() else loss.squeeze()


@composite("multilabel_margin_loss_forward")
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> Any:
    """PyTorch's decomposition also counts the targets after the first -1."""
    if x.dim() > 2 or x.shape != target.shape or not x.numel():
        return NotImplemented
    rows, labels = torch.atleast_2d(x, target)
    check_range(labels, -1, rows.shape[1])
    counts, labels = (labels >= 0).long().cumprod(1), labels.clamp(min=0)
    is_target = torch.zeros_like(counts).scatter_add_(1, labels, counts) > 0
    margins = (1 - rows.gather(1, labels)[:, :, None] + rows[:, None]).relu()
    loss = margins.where((counts[:, :, None] > 0) & ~is_target[:, None], 0).sum((1, 2)) / rows.shape[1]
    return reduced_loss(loss.reshape(x.shape[:-1]), reduction), is_target.to(x.dtype).reshape(target.shape)


def _euclidean(a: Tensor, b: Tensor) -> Tensor:
    """By a matrix product in float64. What is within its rounding error counts as zero."""
    wide_a, wide_b = a.double(), b.double()
    lengths = wide_a.square().sum(-1).unsqueeze(-1) + wide_b.square().sum(-1).unsqueeze(-2)
    squares = lengths.add(wide_a @ wide_b.mT, alpha=-2)
    equal = (squares <= lengths * 2.0**-49) & squares.isfinite()
    return squares.masked_fill(equal, 1).sqrt().masked_fill(equal, 0).to(a.dtype)


@composite("cdist")
def cdist(a: Tensor, b: Tensor, order: float = 2, mode: int | None = None) -> Any:
    """PyTorch's changes its method at 26 rows."""
    if order < 0 or min(a.dim(), b.dim()) < 2 or a.shape[-1] != b.shape[-1] or a.dtype is not b.dtype:
        return NotImplemented  # It raises.
    if order == 2 and mode != _WITHOUT_MATMUL and a.is_floating_point() and a.dtype is not torch.float64:
        return _euclidean(a, b)
    rows = max(1, (1 << 22) // max(b.numel(), 1))
    parts = [torch.linalg.vector_norm(part.unsqueeze(-2) - b.unsqueeze(-3), order, -1) for part in a.split(rows, -2)]
    return torch.cat(parts, -2)


@composite("pdist")
def pdist(x: Tensor, order: float = 2) -> Any:
    if order < 0 or x.dim() != 2:
        return NotImplemented  # It raises.
    return cdist(x, x, order)[torch.triu_indices(len(x), len(x), 1, device=x.device).unbind()]


@composite("max_pool1d")
def max_pool1d(*args: Any) -> Tensor:
    """PyTorch's has a second kernel for when no gradient is needed."""
    return torch.max_pool1d_with_indices(*args)[0]
