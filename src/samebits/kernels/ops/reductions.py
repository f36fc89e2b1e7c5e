"""Sums, extremes, moments, vector norms and scans. Whatever follows the sum is done in float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import truediv
from typing import Any

import torch
from torch import Tensor

from samebits.kernels.backend import converted, elementwise, reduce, scan
from samebits.kernels.lang.values import Value, sqrt, where
from samebits.kernels.maths.basic import square
from samebits.kernels.maths.exponential import power
from samebits.kernels.monoids import ADD, LOG_ADD, MAXIMUM, MINIMUM, MULTIPLY, Monoid
from samebits.kernels.operands import require_float
from samebits.kernels.ops.arguments import axes, axis, is_integral
from samebits.kernels.passes import Finish, Term, itself
from samebits.kernels.table import op

Dims = Sequence[int] | int | None
WIDE = torch.float64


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
        return reduce(_input(x, dtype), axes(dim, x), dtype or x.dtype, monoid, term, keepdim=keepdim)


_accumulating("sum", ADD)
_accumulating("nansum", ADD, lambda x: where(x != x, 0, x))
_accumulating("prod", MULTIPLY)


@op("mean")
def mean(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    if is_integral(dtype or x):
        return NotImplemented  # It raises.
    dims = axes(dim, x)
    return reduce(_input(x, dtype), dims, dtype or x.dtype, ADD, itself, truediv, _count(x, dims), keepdim=keepdim)


def _extreme(x: Tensor, dim: Dims, keepdim: bool, monoid: Monoid) -> Any:
    if is_integral(x) or not x.numel():
        return NotImplemented
    return reduce(x, axes(dim, x), x.dtype, monoid, keepdim=keepdim)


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


def _root_of_quotient(total: Value, count: Value) -> Value:
    return sqrt(total / count)


def _moments(name: str, finish: Finish) -> None:
    @op(f"{name}_mean")
    def both(x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
        if is_integral(x):
            return NotImplemented  # It raises.
        dims = axes(dim, x)
        centre = mean(x, dim, True, dtype=WIDE)
        freedom = max(0, _count(x, dims) - (1 if correction is None else correction))
        spread = reduce(x - centre, dims, x.dtype, ADD, square, finish, freedom, keepdim=keepdim)
        return spread, converted(centre, x.dtype).resize_(spread.shape)

    op(name)(lambda x, *args, **kwargs: NotImplemented if is_integral(x) else both(x, *args, **kwargs)[0])


_moments("var", truediv)
_moments("std", _root_of_quotient)

EUCLIDEAN: tuple[Monoid, Term, Finish] = (ADD, square, lambda total, _: sqrt(total))
_NORMS: dict[float, tuple[Any, ...]] = {
    2: EUCLIDEAN,
    1: (ADD, abs),
    0: (ADD, lambda x: (x != 0).to(x.element)),
    math.inf: (MAXIMUM, abs),
    -math.inf: (MINIMUM, abs),
}


def _absolute_power(x: Value, exponent: Value) -> Value:
    return power(abs(x), exponent)


@op("linalg_vector_norm", "norm")
def vector_norm(
    x: Tensor, order: float | None = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Any:
    if is_integral(dtype or x) or not x.numel():
        return NotImplemented
    dims, order, result = axes(dim, x), 2 if order is None else order, dtype or x.dtype
    if order in _NORMS:
        return reduce(_input(x, dtype), dims, result, *_NORMS[order], keepdim=keepdim)
    powers = elementwise(_absolute_power, _input(x, dtype), order, dtype=WIDE)
    return reduce(powers, dims, result, ADD, itself, power, 1 / order, keepdim=keepdim)


@op("linalg__powsum")
def power_sum(
    x: Tensor, order: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    powers = elementwise(_absolute_power, _input(x, dtype), order, dtype=WIDE)
    return reduce(powers, axes(dim, x), dtype or x.dtype, keepdim=keepdim)


def _scanning(name: str, monoid: Monoid) -> None:
    @op(name)
    def function(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
        return NotImplemented if is_integral(dtype or x) else scan(converted(x, dtype or x.dtype), axis(dim, x), monoid)


_scanning("cumsum", ADD)
_scanning("cumprod", MULTIPLY)
_scanning("_logcumsumexp", LOG_ADD)
