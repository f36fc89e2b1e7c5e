"""Average pooling. Windows are summed one dimension at a time, the first first, and then divided."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.kernels.cpu.elementwise import converted, require_float
from samebits.kernels.cpu.reduce import windows
from samebits.kernels.lang.memory import working_dtype
from samebits.kernels.ops.arguments import check, for_each, in_format_of, is_integral
from samebits.kernels.table import op

Sizes = Sequence[int]


class _Windows(NamedTuple):
    """Along one dimension. Both ends only ever move forward."""

    starts: Tensor
    stops: Tensor
    divisors: Tensor


def _fixed(
    x: Tensor, count: int, taps: Sizes, stride: Sizes = (), padding: Sizes = (0,), ceil_mode: bool = False,
    count_padding: bool = True, divisor: int | None = None,
) -> list[_Windows]:  # fmt: skip
    check(divisor != 0, "divisor must be not zero")
    settings = (
        for_each(*pair)
        for pair in ((taps, count, "kernel_size"), (stride or taps, count, "stride"), (padding, count, "padding"))
    )
    found: list[_Windows] = []
    for size, width, step, pad in zip(x.shape[-count:], *settings, strict=True):
        check(width > 0 and step > 0, "kernel size and stride should be greater than zero")
        check(0 <= pad <= width // 2, f"pad should be between 0 and half of kernel size, but got {pad} and {width}")
        outputs = (size + 2 * pad - width + (step - 1 if ceil_mode else 0)) // step + 1
        outputs -= ceil_mode and (outputs - 1) * step >= size + pad
        check(outputs > 0, f"Given input size {list(x.shape)}, the output size is too small")
        first = torch.arange(-pad, outputs * step - pad, step, device=x.device)
        starts, stops = first.clamp(0, size), (first + width).clamp(0, size)
        divisors = (first + width).clamp(max=size + pad) - first if count_padding else stops - starts
        found.append(
            _Windows(starts, stops, divisors if divisor is None else torch.full_like(first, 1 if found else divisor))
        )
    return found


def _adaptive(x: Tensor, count: int, outputs: Sizes) -> list[_Windows]:
    check(len(outputs) == count and min(outputs) >= 0, f"output_size must be {count} sizes, but got {list(outputs)}")
    found = []
    for size, parts in zip(x.shape[-count:], outputs, strict=True):
        bounds = torch.arange(parts + 1, device=x.device) * size
        starts, stops = bounds[:-1] // (parts or 1), (bounds[1:] + (parts - 1)) // (parts or 1)
        found.append(_Windows(starts, stops, stops - starts))
    return found


def _divisors(found: list[_Windows], dtype: torch.dtype) -> Tensor:
    product = found[0].divisors
    for each in found[1:]:
        product = product[..., None] * each.divisors
    return product.to(dtype)


def _check_input(x: Tensor, count: int) -> None:
    require_float(x.dtype)
    check(
        x.dim() - count in (1, 2) and all(x.shape[-count:]), f"cannot pool {count} dimensions of size {list(x.shape)}"
    )


def _pool(x: Tensor, found: list[_Windows]) -> Tensor:
    total, working = x, working_dtype(x.dtype)
    for dim, each in enumerate(found, x.dim() - len(found)):
        total = windows(total, dim, each.starts, each.stops, working)
    return in_format_of(converted(total.div_(_divisors(found, working)), x.dtype), x)


def _unpool(grad: Tensor, x: Tensor, found: list[_Windows]) -> Tensor:
    """The windows that hold a position are neighbours, so the gradient is a sum of windows too."""
    shape, working = (*x.shape[: -len(found)], *(len(each.starts) for each in found)), working_dtype(x.dtype)
    check(grad.shape == shape, f"expected a gradient of size {list(shape)}, but got {list(grad.shape)}")
    total = grad.to(working) / _divisors(found, working)
    for dim, each in reversed(list(enumerate(found, x.dim() - len(found)))):
        positions = torch.arange(x.shape[dim], device=x.device)
        starts, stops = (torch.searchsorted(ends, positions, right=True) for ends in (each.stops, each.starts))
        total = windows(total, dim, starts, stops, working)
    return in_format_of(converted(total, x.dtype), x)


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
