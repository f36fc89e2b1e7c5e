"""The long tail, through PyTorch's own decompositions onto the other ops."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from samebits import torch_internals
from samebits.kernels.table import composite, decomposed

_PLAIN = "addr glu glu_backward linalg_cross renorm trace mvlgamma max_unpool2d max_unpool3d _addmm_activation"

#: Their gradients have no decomposition, so autograd differentiates that of the op.
_DIFFERENTIATED = """
upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
_upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d grid_sampler_2d
multi_margin_loss multilabel_margin_loss_forward
"""


def _adopt(name: str, above_autograd: bool) -> None:
    def function(*args: Any, **kwargs: Any) -> Any:
        return torch_internals.decomposition(f"aten::{name}")(*args, **kwargs)

    (composite if above_autograd else decomposed)(name)(function)


for _name in _PLAIN.split():
    _adopt(_name, False)
for _name in _DIFFERENTIATED.split():
    _adopt(_name, True)


@composite("cdist")
def cdist(a: Tensor, b: Tensor, order: float = 2, mode: int | None = None) -> Tensor:
    """PyTorch's changes to a matrix product, which rounds differently, from 26 rows on."""
    if order < 0 or min(a.dim(), b.dim()) < 2 or a.shape[-1] != b.shape[-1]:
        return NotImplemented  # type: ignore[no-any-return]  # It raises.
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
