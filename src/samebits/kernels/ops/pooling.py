"""Average pooling. Windows are summed one dimension at a time, and then divided."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from samebits.kernels.backend import converted, resampled, resampled_back
from samebits.kernels.lang.memory import working_dtype
from samebits.kernels.operands import require_float
from samebits.kernels.ops.arguments import check, in_format_of, is_integral
from samebits.kernels.table import op
from samebits.kernels.taps import pools

Sizes = Sequence[int]


def _check_input(x: Tensor, count: int) -> None:
    require_float(x.dtype)
    check(
        x.dim() - count in (1, 2) and all(x.shape[-count:]), f"cannot pool {count} dimensions of size {list(x.shape)}"
    )


def _pool(x: Tensor, found: list[pools.Windows]) -> Tensor:
    total = resampled(x, [each.taps for each in found])
    return in_format_of(converted(total.div_(pools.divisors_of(found, x.device)), x.dtype), x)


def _unpool(grad: Tensor, x: Tensor, found: list[pools.Windows]) -> Tensor:
    shape = (*x.shape[: -len(found)], *(each.taps.count for each in found))
    check(grad.shape == shape, f"expected a gradient of size {list(shape)}, but got {list(grad.shape)}")
    shares = grad.to(working_dtype(x.dtype)) / pools.divisors_of(found, x.device)
    return in_format_of(converted(resampled_back(shares, [each.taps for each in found]), x.dtype), x)


def _pools(count: int) -> None:
    @op(f"avg_pool{count}d")
    def fixed(x: Tensor, *settings: Any) -> Any:
        if is_integral(x):
            return NotImplemented
        _check_input(x, count)
        return _pool(x, pools.fixed(x, count, *settings))

    @op(f"avg_pool{count}d_backward")
    def fixed_backward(grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
        _check_input(x, count)
        return _unpool(grad, x, pools.fixed(x, count, *settings))

    @op(f"adaptive_avg_pool{count}d", f"_adaptive_avg_pool{count}d")
    def adaptive(x: Tensor, outputs: Sizes) -> Tensor:
        _check_input(x, count)
        return _pool(x, pools.adaptive(x, count, outputs))

    @op(f"adaptive_avg_pool{count}d_backward", f"_adaptive_avg_pool{count}d_backward")
    def adaptive_backward(grad: Tensor, x: Tensor) -> Tensor:
        _check_input(x, count)
        return _unpool(grad, x, pools.adaptive(x, count, grad.shape[-count:]))


_pools(2)
_pools(3)
