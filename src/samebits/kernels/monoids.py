"""The ways to combine the terms of a reduction."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from samebits.kernels.lang.values import Value
from samebits.kernels.maths import basic
from samebits.kernels.maths.exponential import logaddexp


class Monoid(NamedTuple):
    combine: Callable[[Value, Value], Value]
    identity: float


ADD = Monoid(operator.add, 0.0)
MULTIPLY = Monoid(operator.mul, 1.0)
MAXIMUM = Monoid(basic.maximum, -math.inf)
MINIMUM = Monoid(basic.minimum, math.inf)
LOG_ADD = Monoid(logaddexp, -math.inf)
