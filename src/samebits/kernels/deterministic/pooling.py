"""The gradients of max pooling and of padding, where each output is a copy of one input.

The terms are listed in the row-major order of the outputs, which is the order of PyTorch's kernels for the CPU.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.kernels.deterministic.adding import added_at
from samebits.kernels.ops.arguments import check, in_format_of


def _to_maxima(count: int, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    picks, planes, size = settings[-1], x.shape[:-count], math.prod(x.shape[-count:])
    check(grad.shape == picks.shape and picks.shape[:-count] == planes, f"a gradient of {grad.shape} doesn't fit")
    starts = torch.arange(math.prod(planes), device=x.device).view(*planes, *[1] * count) * size
    return in_format_of(added_at((picks + starts).flatten(), grad.flatten(), x.numel()).view(x.shape).to(x.dtype), x)


def _to_unpadded(name: str, count: int, grad: Tensor, x: Tensor, padding: Sequence[int]) -> Tensor:
    size = math.prod(x.shape[-count:])
    positions = torch.arange(size, device=x.device).view(1, *x.shape[-count:])
    sources = getattr(torch.ops.aten, name)(positions, padding)[0]
    check(grad.shape == x.shape[:-count] + sources.shape, f"a gradient of {grad.shape} doesn't fit")
    sums = added_at(sources.flatten(), grad.flatten(-count), size, x.dim() - count)
    return in_format_of(sums.view(x.shape).to(x.dtype), x)


_POOLS = ("max_pool{}d_with_indices", "adaptive_max_pool{}d", "fractional_max_pool{}d")
_PADS = {f"{kind}_pad{count}d": count for kind in ("reflection", "replication") for count in (1, 2, 3)}

ALL: dict[str, Any] = {
    **{f"{name.format(count)}_backward": functools.partial(_to_maxima, count) for name in _POOLS for count in (2, 3)},
    **{f"{name}_backward": functools.partial(_to_unpadded, name, count) for name, count in _PADS.items()},
}
KERNELS = {name: kernel for name, kernel in ALL.items() if name != "max_pool2d_with_indices_backward"}
