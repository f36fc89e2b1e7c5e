"""Nearest, linear, cubic and antialiased resizing, one dimension at a time.

PyTorch's decompositions are ten times slower, and don't always pick the pixels that its kernels do.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.kernels.backend import converted, resampled, resampled_back
from samebits.kernels.operands import require_float
from samebits.kernels.ops.arguments import check, in_format_of
from samebits.kernels.table import op
from samebits.kernels.taps import filters

Sizes = Sequence[int]


def _resizing(name: str) -> None:
    @op(name)
    def forward(x: Tensor, sizes: Sizes, *settings: Any) -> Tensor:
        if x.dtype is torch.uint8:
            return forward(x.float(), sizes, *settings).round_().clamp_(0, 255).to(x.dtype)
        require_float(x.dtype)
        return in_format_of(converted(resampled(x, filters.maps(name, x.shape, sizes, settings)), x.dtype), x)

    @op(f"{name}_backward")
    def backward(grad: Tensor, sizes: Sizes, shape: Sizes, *settings: Any) -> Tensor:
        require_float(grad.dtype)
        check(grad.shape == (*shape[:2], *sizes), f"a gradient of size {list(grad.shape)} doesn't fit")
        return in_format_of(
            converted(resampled_back(grad, filters.maps(name, shape, sizes, settings)), grad.dtype), grad
        )


for _name in filters.OPS:
    _resizing(_name)
