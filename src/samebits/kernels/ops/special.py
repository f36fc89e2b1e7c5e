"""The rarer special functions, in float64."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits.kernels.backend import converted
from samebits.kernels.lang.control import Variable, as_long_as, loop
from samebits.kernels.lang.values import Value, any_of, at_most, sqrt, trunc, where
from samebits.kernels.maths import bessel, incomplete
from samebits.kernels.maths.basic import in_double
from samebits.kernels.maths.exponential import log
from samebits.kernels.maths.special import erfcx, erfinv, log_ndtr
from samebits.kernels.maths.trigonometric import sin
from samebits.kernels.ops.arguments import check
from samebits.kernels.ops.functions import pointwise
from samebits.kernels.table import decomposed

_GREATEST_DEGREE = 2.0**24

pointwise("igamma", incomplete.lower_gamma)
pointwise("igammac", incomplete.upper_gamma)
pointwise("_standard_gamma_grad", incomplete.gamma_sample_gradient)
pointwise("_dirichlet_grad", incomplete.dirichlet_sample_gradient)
for _name in ("i0", "special_modified_bessel_i0"):
    pointwise(_name, lambda x: bessel.modified(0, False, x))
for _name in ("special_i1", "special_modified_bessel_i1"):
    pointwise(_name, lambda x: bessel.modified(1, False, x))
pointwise("special_i0e", lambda x: bessel.modified(0, True, x))
pointwise("special_i1e", lambda x: bessel.modified(1, True, x))
pointwise(
    "special_spherical_bessel_j0", in_double(lambda x: where(x == 0, 1, where(abs(x) == math.inf, 0, sin(x) / x)))
)


@in_double
def _normal_quantile(p: Value) -> Value:
    """In the tails, by seven steps of Newton's method on the logarithm."""
    tail = at_most(p, 1 - p)
    root = Variable(-sqrt(-2 * log(tail)))
    for _ in loop(0, 7):
        x = root.get()
        root.set(x - (log_ndtr(x) - log(tail)) * (math.sqrt(math.pi / 2) * erfcx(x * -math.sqrt(0.5))))
    far = where(tail == 0, -math.inf, root.get())
    return where(tail > 0.25, math.sqrt(2) * erfinv(2 * p - 1), where(p < 0.5, far, -far))


pointwise("special_ndtri", _normal_quantile)


def _polynomials(name: str, first: Callable[[Value], Value], following: Callable[..., Value]) -> None:
    """By their recurrence. `following` takes x, k, and those of degree k and k - 1."""

    @in_double
    def formula(x: Value, n: Value) -> Value:
        degree = where(n < _GREATEST_DEGREE, trunc(n), 0)
        k, before, current = Variable(x.like(1)), Variable(x.like(1)), Variable(first(x))
        with as_long_as(lambda: any_of(k.get() < degree)):
            old = current.get()
            current.set(where(k.get() < degree, following(x, k.get(), old, before.get()), old))
            before.set(old)
            k.add(1)
        result = where(degree < 0, 0, where(degree == 0, 1, current.get()))
        return where(n < _GREATEST_DEGREE, result, math.nan)

    pointwise(f"special_{name}", formula)


def _chebyshev(kind: str, slope: int, offset: int) -> None:
    _polynomials(f"chebyshev_polynomial_{kind}", lambda x: slope * x + offset, lambda x, k, p, q: 2 * x * p - q)
    _polynomials(
        f"shifted_chebyshev_polynomial_{kind}",
        lambda x: slope * (2 * x - 1) + offset,
        lambda x, k, p, q: 2 * (2 * x - 1) * p - q,
    )


for _kind in (("t", 1, 0), ("u", 2, 0), ("v", 2, -1), ("w", 2, 1)):
    _chebyshev(*_kind)
_polynomials("hermite_polynomial_h", lambda x: 2 * x, lambda x, k, p, q: 2 * (x * p - k * q))
_polynomials("hermite_polynomial_he", lambda x: x, lambda x, k, p, q: x * p - k * q)
_polynomials("laguerre_polynomial_l", lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1))
_polynomials("legendre_polynomial_p", lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1))


@decomposed("kaiser_window")
def kaiser_window(length: int, periodic: bool = True, beta: float = 12.0, *, dtype: Any = None, **place: Any) -> Tensor:
    check(length >= 0, f"kaiser_window requires non-negative window_length, got window_length={length}")
    device, half = place.get("device") or "cpu", (length - 1 + periodic) / 2
    steps = torch.arange(length, dtype=torch.float64, device=device)
    inside = (1 - (steps / half - 1).square()).sqrt() if length > 1 else torch.ones_like(steps)
    return converted((beta * inside).i0() / steps.new_full((), beta).i0(), dtype or torch.get_default_dtype())
