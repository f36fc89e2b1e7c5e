"""Sums, extremes, moments, vector norms and scans. Whatever follows the sum is done in float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.kernels.cpu.elementwise import converted, elementwise, require_float
from samebits.kernels.cpu.reduce import Term, itself, reduce, scan
from samebits.kernels.cpu.sums import ADD, LOG_ADD, MAXIMUM, MINIMUM, MULTIPLY, Monoid
from samebits.kernels.lang.values import Value, sqrt, where
from samebits.kernels.maths.exponential import power
from samebits.kernels.ops.arguments import axes, axis, check, is_integral
from samebits.kernels.table import op

Dims = Sequence[int] | int | None
WIDE = torch.float64


def _shaped(result: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    """Without making a view, which autograd would not expect here."""
    return result if keepdim else result.resize_([size for dim, size in enumerate(result.shape) if dim not in dims])


def _input(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """As PyTorch does, convert first. Widening changes nothing, so it is left to the kernel."""
    if dtype is None or (x.is_floating_point() and torch.promote_types(x.dtype, dtype) is dtype):
        require_float(x.dtype)
        return x
    return converted(x, dtype)


def _count(x: Tensor, dims: list[int]) -> int:
    return math.prod(x.shape[dim] for dim in dims)


def _accumulating(name: str, monoid: Monoid, term: Term = itself) -> None:
    @op(name)
    def function(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
        if is_integral(dtype or x):
            return NotImplemented
        dims = axes(dim, x)
        return _shaped(reduce(_input(x, dtype), dims, dtype or x.dtype, monoid, term), dims, keepdim)


_accumulating("sum", ADD)
_accumulating("nansum", ADD, lambda x: where(x != x, 0, x))
_accumulating("prod", MULTIPLY)


def _quotient(total: Value, count: Value) -> Value:
    return total / count


def _finish(formula: Any, total: Tensor, dtype: torch.dtype, *numbers: float) -> Tensor:
    return elementwise(formula, total, *numbers, into=torch.empty_like(total, dtype=dtype))


@op("mean")
def mean(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    if is_integral(dtype or x):
        return NotImplemented  # It raises.
    dims = axes(dim, x)
    total = reduce(_input(x, dtype), dims, WIDE)
    return _shaped(_finish(_quotient, total, dtype or x.dtype, _count(x, dims)), dims, keepdim)


def _extreme(x: Tensor, dim: Dims, keepdim: bool, monoid: Monoid) -> Any:
    if is_integral(x) or not x.numel():
        return NotImplemented
    dims = axes(dim, x)
    return _shaped(reduce(x, dims, x.dtype, monoid), dims, keepdim)


def _extremes(name: str, monoid: Monoid) -> None:
    op(f"a{name}")(lambda x, dim=None, keepdim=False: _extreme(x, dim, keepdim, monoid))
    # With a dimension, the stock kernel returns the first extreme and its index.
    op(name)(lambda x, *dim: NotImplemented if dim else _extreme(x, None, False, monoid))


_extremes("max", MAXIMUM)
_extremes("min", MINIMUM)


@op("aminmax")
def aminmax(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Any:
    low = _extreme(x, dim, keepdim, MINIMUM)
    return low if low is NotImplemented else (low, _extreme(x, dim, keepdim, MAXIMUM))


def _square(x: Value) -> Value:
    return x * x


def _root_of_quotient(total: Value, count: Value) -> Value:
    return sqrt(total / count)


def _moments(name: str, formula: Any) -> None:
    @op(f"{name}_mean")
    def both(x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
        if is_integral(x):
            return NotImplemented  # It raises.
        dims = axes(dim, x)
        centre = mean(x, dim, True, dtype=WIDE)
        squares = reduce(x - centre, dims, WIDE, ADD, _square)
        freedom = max(0, _count(x, dims) - (1 if correction is None else correction))
        results = _finish(formula, squares, x.dtype, freedom), converted(centre, x.dtype)
        return tuple(_shaped(each, dims, keepdim) for each in results)

    op(name)(lambda x, *args, **kwargs: NotImplemented if is_integral(x) else both(x, *args, **kwargs)[0])


_moments("var", _quotient)
_moments("std", _root_of_quotient)

_NORMS: dict[float, tuple[Monoid, Term]] = {
    2: (ADD, _square),
    1: (ADD, abs),
    0: (ADD, lambda x: (x != 0).to(x.element)),
    math.inf: (MAXIMUM, abs),
    -math.inf: (MINIMUM, abs),
}


def _absolute_power(x: Value, exponent: Value) -> Value:
    return power(abs(x), exponent)


def _power_sum(x: Tensor, order: float, dims: list[int]) -> Tensor:
    if order in _NORMS:
        return reduce(x, dims, WIDE, *_NORMS[order])
    return reduce(elementwise(_absolute_power, x, order, dtype=WIDE), dims, WIDE)


@op("linalg_vector_norm", "norm")
def vector_norm(
    x: Tensor, order: float | None = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Any:
    if is_integral(dtype or x) or not x.numel():
        return NotImplemented
    dims, order, result = axes(dim, x), 2 if order is None else order, dtype or x.dtype
    total = _power_sum(_input(x, dtype), order, dims)
    if order == 2:
        return _shaped(_finish(sqrt, total, result), dims, keepdim)
    return _shaped(
        converted(total, result) if order in _NORMS else _finish(power, total, result, 1 / order), dims, keepdim
    )


@op("linalg__powsum")
def power_sum(
    x: Tensor, order: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    dims = axes(dim, x)
    check(math.isfinite(order) and order, "the order of a sum of powers must be finite and not zero")
    return _shaped(converted(_power_sum(_input(x, dtype), order, dims), dtype or x.dtype), dims, keepdim)


def _scanning(name: str, monoid: Monoid) -> None:
    @op(name)
    def function(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
        return NotImplemented if is_integral(dtype or x) else scan(converted(x, dtype or x.dtype), axis(dim, x), monoid)


_scanning("cumsum", ADD)
_scanning("cumprod", MULTIPLY)
_scanning("_logcumsumexp", LOG_ADD)
