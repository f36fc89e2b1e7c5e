"""The gradients of interpolation and of average pooling, by the same taps as the portable ops."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.kernels.deterministic.adding import added_at, widened
from samebits.kernels.ops.arguments import check, in_format_of
from samebits.kernels.taps import Taps, filters, pools


def _spread(grad: Tensor, maps: Sequence[Taps]) -> Tensor:
    check(list(grad.shape[-len(maps) :]) == [taps.count for taps in maps], f"a gradient of {grad.shape} doesn't fit")
    for dim, taps in enumerate(maps, grad.dim() - len(maps)):
        outputs, inputs, weights = (table.on(grad.device) for table in taps.listed)
        terms = widened(grad).index_select(dim, outputs)
        grad = added_at(
            inputs, terms.mul_(weights.to(terms.dtype).view(-1, *[1] * (grad.dim() - dim - 1))), taps.size, dim
        )
    return grad


def _interpolation(name: str, grad: Tensor, sizes: Sequence[int], shape: Sequence[int], *settings: Any) -> Tensor:
    """A factor such as 1.1 can leave a size as it is. Whether it then applies differs by device, mode and release, so
    the forward op is asked.
    """

    def is_copied(dim: int) -> bool:
        """Whether stripes across that dimension stay as they are."""
        stripes = (torch.arange(sizes[dim], device=grad.device) % 2).float().view(-1, *[1] * (len(sizes) - dim - 1))
        resized = getattr(torch.ops.aten, name)(stripes.expand(1, 1, *shape[2:]).contiguous(), sizes, *settings)
        return bool((resized - stripes).abs().max() < 1e-5)

    return in_format_of(_spread(grad, filters.maps(name, shape, sizes, settings, is_copied)).to(grad.dtype), grad)


def _unpool(grad: Tensor, x: Tensor, found: list[pools.Windows]) -> Tensor:
    shares = widened(grad) / pools.divisors_of(found, x.device)
    return in_format_of(_spread(shares, [each.taps for each in found]).to(x.dtype), x)


def _adaptive(count: int, grad: Tensor, x: Tensor) -> Tensor:
    return _unpool(grad, x, pools.adaptive(x, count, grad.shape[-count:]))


KERNELS: dict[str, Any] = {
    **{
        f"{name}_backward": functools.partial(_interpolation, name)
        for name, (mode, _) in filters.OPS.items()
        if not mode.startswith("nearest")
    },
    "avg_pool3d_backward": lambda grad, x, *settings: _unpool(grad, x, pools.fixed(x, 3, *settings)),
    "_adaptive_avg_pool2d_backward": functools.partial(_adaptive, 2),
    "_adaptive_avg_pool3d_backward": functools.partial(_adaptive, 3),
    "adaptive_avg_pool3d_backward": functools.partial(_adaptive, 3),
}
