"""The windows of average pooling."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samebits.kernels.ops.arguments import check, for_each
from samebits.kernels.taps import Taps

Sizes = Sequence[int]


class Windows(NamedTuple):
    """Along one dimension."""

    taps: Taps
    divisors: Any


@functools.lru_cache(maxsize=256)
def _sliding(size: int, width: int, step: int, pad: int, ceil_mode: bool, count_padding: bool) -> Windows:
    check(width > 0 and step > 0, "kernel size and stride should be greater than zero")
    check(0 <= pad <= width // 2, f"pad should be between 0 and half of kernel size, but got {pad} and {width}")
    outputs = (size + 2 * pad - width + (step - 1 if ceil_mode else 0)) // step + 1
    outputs -= ceil_mode and (outputs - 1) * step >= size + pad
    check(outputs > 0, f"a size of {size} is too small for a kernel of size {width}")
    first = np.arange(outputs) * step - pad
    starts, stops = np.clip(first, 0, size), np.clip(first + width, 0, size)
    divisors = np.minimum(first + width, size + pad) - first if count_padding else stops - starts
    return Windows(Taps.of_windows(size, starts, stops), divisors)


@functools.lru_cache(maxsize=256)
def _parts(size: int, count: int) -> Windows:
    bounds = np.arange(count + 1) * size
    starts, stops = bounds[:-1] // (count or 1), -(-bounds[1:] // (count or 1))
    return Windows(Taps.of_windows(size, starts, stops), stops - starts)


def fixed(
    x: Tensor, count: int, taps: Sizes, stride: Sizes = (), padding: Sizes = (0,), ceil_mode: bool = False,
    count_padding: bool = True, divisor: int | None = None,
) -> list[Windows]:  # fmt: skip
    check(divisor != 0, "divisor must be not zero")
    settings = (
        for_each(*pair)
        for pair in ((taps, count, "kernel_size"), (stride or taps, count, "stride"), (padding, count, "padding"))
    )
    found = [_sliding(*each, ceil_mode, count_padding) for each in zip(x.shape[-count:], *settings, strict=True)]
    if divisor is None:
        return found
    return [each._replace(divisors=np.array([1 if i else divisor])) for i, each in enumerate(found)]


def adaptive(x: Tensor, count: int, outputs: Sizes) -> list[Windows]:
    check(len(outputs) == count and min(outputs) >= 0, f"output_size must be {count} sizes, but got {list(outputs)}")
    return [_parts(*pair) for pair in zip(x.shape[-count:], outputs, strict=True)]


def divisors_of(found: list[Windows], device: torch.device) -> Tensor:
    return torch.from_numpy(functools.reduce(np.multiply.outer, [each.divisors for each in found])).to(device)
