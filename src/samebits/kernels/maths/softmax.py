"""Softmax and its gradient in steps. Each back end takes the maximum and the sum of a row in its own way."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from samebits.kernels.lang.values import F64, Value, fma, where
from samebits.kernels.maths.exponential import exp, log
from samebits.kernels.maths.fixed_point import scale_for


class Recipe(NamedTuple):
    """For rows x and y, with `by = reference(max(size(x, y)))` and `t = term(x, y, by)`.

    An output is `result(x, y, t, by, summary(sum(t), by))`.
    """

    size: Callable[..., Value]
    reference: Callable[..., Value]
    term: Callable[..., Value]
    summary: Callable[..., Value]
    result: Callable[..., Value]


SOFTMAX = Recipe(
    lambda x, _: x,
    lambda top: where(top == -math.inf, 0, top + 0.0),
    lambda x, _, top: exp(x - top),
    lambda total, top: total.to(top.element),
    lambda x, _, e, top, total: e / total,
)
EXPONENTIALS = SOFTMAX._replace(result=lambda x, _, e, top, total: e)
LOG_SOFTMAX = SOFTMAX._replace(
    summary=lambda total, top: log(total).to(top.element), result=lambda x, _, e, top, total: (x - top) - total
)
BACKWARD = Recipe(
    lambda grad, y: abs(grad * y),
    scale_for,
    lambda grad, y, scale: grad * y * scale,
    lambda total, scale: (total / scale.to(F64)).to(scale.element),
    lambda grad, y, t, scale, total: y * (grad - total),
)
LOG_BACKWARD = BACKWARD._replace(
    size=lambda grad, _: abs(grad),
    term=lambda grad, _, scale: grad * scale,
    result=lambda grad, y, t, scale, total: fma(-exp(y), total, grad),
)
