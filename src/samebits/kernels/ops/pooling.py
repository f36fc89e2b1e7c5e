"""Average pooling. Windows are summed one dimension at a time, and then divided."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samebits.kernels.cpu import resample
from samebits.kernels.cpu.elementwise import converted
from samebits.kernels.cpu.resample import Taps
from samebits.kernels.lang.memory import working_dtype
from samebits.kernels.operands import require_float
from samebits.kernels.ops.arguments import check, for_each, in_format_of, is_integral
from samebits.kernels.table import op

Sizes = Sequence[int]


class _Windows(NamedTuple):
    """Along one dimension."""

    taps: Taps
    divisors: Any


@functools.lru_cache(maxsize=256)
def _sliding(size: int, width: int, step: int, pad: int, ceil_mode: bool, count_padding: bool) -> _Windows:
    check(width > 0 and step > 0, "kernel size and stride should be greater than zero")
    check(0 <= pad <= width // 2, f"pad should be between 0 and half of kernel size, but got {pad} and {width}")
    outputs = (size + 2 * pad - width + (step - 1 if ceil_mode else 0)) // step + 1
    outputs -= ceil_mode and (outputs - 1) * step >= size + pad
    check(outputs > 0, f"a size of {size} is too small for a kernel of size {width}")
    first = np.arange(outputs) * step - pad
    starts, stops = np.clip(first, 0, size), np.clip(first + width, 0, size)
    divisors = np.minimum(first + width, size + pad) - first if count_padding else stops - starts
    return _Windows(Taps.of_windows(size, starts, stops), divisors)


@functools.lru_cache(maxsize=256)
def _parts(size: int, count: int) -> _Windows:
    bounds = np.arange(count + 1) * size
    starts, stops = bounds[:-1] // (count or 1), -(-bounds[1:] // (count or 1))
    return _Windows(Taps.of_windows(size, starts, stops), stops - starts)


def _fixed(
    x: Tensor, count: int, taps: Sizes, stride: Sizes = (), padding: Sizes = (0,), ceil_mode: bool = False,
    count_padding: bool = True, divisor: int | None = None,
) -> list[_Windows]:  # fmt: skip
    check(divisor != 0, "divisor must be not zero")
    settings = (
        for_each(*pair)
        for pair in ((taps, count, "kernel_size"), (stride or taps, count, "stride"), (padding, count, "padding"))
    )
    found = [_sliding(*each, ceil_mode, count_padding) for each in zip(x.shape[-count:], *settings, strict=True)]
    if divisor is None:
        return found
    return [each._replace(divisors=np.array([1 if i else divisor])) for i, each in enumerate(found)]


def _adaptive(x: Tensor, count: int, outputs: Sizes) -> list[_Windows]:
    check(len(outputs) == count and min(outputs) >= 0, f"output_size must be {count} sizes, but got {list(outputs)}")
    return [_parts(*pair) for pair in zip(x.shape[-count:], outputs, strict=True)]


def _divisors(found: list[_Windows]) -> Tensor:
    return torch.from_numpy(functools.reduce(np.multiply.outer, [each.divisors for each in found]))


def _check_input(x: Tensor, count: int) -> None:
    require_float(x.dtype)
    check(
        x.dim() - count in (1, 2) and all(x.shape[-count:]), f"cannot pool {count} dimensions of size {list(x.shape)}"
    )


def _pool(x: Tensor, found: list[_Windows]) -> Tensor:
    total = resample.forward(x, [each.taps for each in found])
    return in_format_of(converted(total.div_(_divisors(found)), x.dtype), x)


def _unpool(grad: Tensor, x: Tensor, found: list[_Windows]) -> Tensor:
    shape = (*x.shape[: -len(found)], *(each.taps.count for each in found))
    check(grad.shape == shape, f"expected a gradient of size {list(shape)}, but got {list(grad.shape)}")
    shares = grad.to(working_dtype(x.dtype)) / _divisors(found)
    return in_format_of(converted(resample.backward(shares, [each.taps for each in found]), x.dtype), x)


def _pools(count: int) -> None:
    @op(f"avg_pool{count}d")
    def fixed(x: Tensor, *settings: Any) -> Any:
        if is_integral(x):
            return NotImplemented
        _check_input(x, count)
        return _pool(x, _fixed(x, count, *settings))

    @op(f"avg_pool{count}d_backward")
    def fixed_backward(grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
        _check_input(x, count)
        return _unpool(grad, x, _fixed(x, count, *settings))

    @op(f"adaptive_avg_pool{count}d", f"_adaptive_avg_pool{count}d")
    def adaptive(x: Tensor, outputs: Sizes) -> Tensor:
        _check_input(x, count)
        return _pool(x, _adaptive(x, count, outputs))

    @op(f"adaptive_avg_pool{count}d_backward", f"_adaptive_avg_pool{count}d_backward")
    def adaptive_backward(grad: Tensor, x: Tensor) -> Tensor:
        _check_input(x, count)
        return _unpool(grad, x, _adaptive(x, count, grad.shape[-count:]))


_pools(2)
_pools(3)
