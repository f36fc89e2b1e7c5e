"""Samples that take several draws, in float64. Draw i has the key plus i times a constant for its key.

Gamma is by Marsaglia and Tsang (2000). Poisson and binomial are by inversion below a mean of 10, and from there by
Hörmann's transformed rejection (1993), whose constants these are.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from samebits.kernels.lang.control import Variable, as_long_as
from samebits.kernels.lang.values import F64, Value, any_of, at_most, floor, fma, sqrt, where
from samebits.kernels.maths.exponential import exp, log, log1p
from samebits.kernels.maths.random import normal, open_uniform
from samebits.kernels.maths.special import lgamma

_NEXT = 0x9E3779B97F4A7C15
_SMALL_MEAN, _MOST_EVENTS = 10, 200


def _first_accepted(key: Value, is_wanted: Value, attempt: Callable[[Value, Value], tuple[Value, Value]]) -> Value:
    """`attempt` takes the keys of two draws, and gives a candidate and whether it is accepted. Draw 0 is left out."""
    result, is_open, last = Variable(key.like(0).to(F64)), Variable(is_wanted), Variable(key)
    with as_long_as(lambda: any_of(is_open.get())):
        candidate, is_accepted = attempt(last.get() + _NEXT, last.get() + 2 * _NEXT)
        result.set(where(is_open.get(), candidate, result.get()))
        is_open.set(is_open.get() & ~is_accepted)
        last.add(2 * _NEXT)
    return result.get()


def log_gamma(key: Value, position: Value, shape: Value) -> Value:
    """The logarithm of a sample, which does not underflow for a small shape."""
    a = shape.to(F64)
    d, is_usual = where(a < 1, a + 1, a) - 1 / 3, (a > 0) & (a < math.inf)

    def attempt(first: Value, second: Value) -> tuple[Value, Value]:
        x = normal(first, position, F64)
        step = x / sqrt(9 * d)
        log_cube = 3 * log1p(step)
        bound = fma(d, log_cube - step * fma(step, step + 3, 3), 0.5 * x * x)
        return log_cube, (step > -1) & ~(log(open_uniform(second, position)) >= bound)

    boost = where(a < 1, log(open_uniform(key, position)) / a, 0)
    return where(is_usual, log(d) + _first_accepted(key, is_usual, attempt) + boost, log(a))


def _by_inversion(u: Value, is_wanted: Value, first: Value, ratio: Callable[[Value], Value]) -> Value:
    """`first` is the probability of 0, and `ratio` that of k over that of k - 1."""
    count, chance, rest = Variable(u.like(0)), Variable(first), Variable(where(is_wanted, u - first, 0))
    with as_long_as(lambda: any_of(rest.get() > 0)):
        is_going = rest.get() > 0
        count.add(is_going.to(F64))
        chance.set(chance.get() * ratio(count.get()))
        rest.set(where(is_going & (count.get() < _MOST_EVENTS), rest.get() - chance.get(), 0))
    return count.get()


def _by_rejection(
    key: Value, position: Value, is_wanted: Value, hat: tuple[Value, ...], log_chance: Callable[[Value], Value]
) -> Value:
    a, b, centre, safe, height, greatest = hat

    def attempt(first: Value, second: Value) -> tuple[Value, Value]:
        u, v = open_uniform(first, position) - 0.5, open_uniform(second, position)
        edge = 0.5 - abs(u)
        k = floor(fma(2 * a / edge + b, u, centre))
        is_under = ((edge >= 0.07) & (v <= safe)) | (log(v * height / (a / (edge * edge) + b)) <= log_chance(k))
        return k, (k >= 0) & (k <= greatest) & is_under

    return _first_accepted(key, is_wanted, attempt)


def poisson(key: Value, position: Value, rate: Value) -> Value:
    mean = rate.to(F64)
    b, is_small, is_large = fma(sqrt(mean), 2.53, 0.931), mean < _SMALL_MEAN, (mean >= _SMALL_MEAN) & (mean < math.inf)
    hat = 0.02483 * b - 0.059, b, mean + 0.43, 0.9277 - 3.6224 / (b - 2), 1.1239 + 1.1328 / (b - 3.4), b.like(math.inf)
    small = _by_inversion(open_uniform(key, position), is_small, exp(-mean), lambda k: mean / k)
    large = _by_rejection(key, position, is_large, hat, lambda k: k * log(mean) - mean - lgamma(k + 1))
    return where(is_small, small, where(is_large, large, mean))


def binomial(key: Value, position: Value, count: Value, probability: Value) -> Value:
    n, chance = count.to(F64), probability.to(F64)
    p = at_most(chance, 1 - chance)
    mean, odds, mode = n * p, p / (1 - p), floor((n + 1) * p)
    is_small, is_large = (n > 0) & (p > 0) & (mean < _SMALL_MEAN), (p > 0) & (mean >= _SMALL_MEAN) & (n < math.inf)
    spread = sqrt(mean * (1 - p))
    b, at_mode = fma(spread, 2.53, 1.15), lgamma(mode + 1) + lgamma(n - mode + 1)
    hat = 0.0248 * b + 0.01 * p - 0.0873, b, mean + 0.5, 0.92 - 4.2 / b, (2.83 + 5.1 / b) * spread, n
    small = _by_inversion(open_uniform(key, position), is_small, exp(n * log1p(-p)), lambda k: (n - k + 1) / k * odds)
    large = _by_rejection(
        key, position, is_large, hat, lambda k: at_mode - lgamma(k + 1) - lgamma(n - k + 1) + (k - mode) * log(odds)
    )
    drawn = where(is_small, at_most(small, n), large)
    return where((n != n) | (p != p), math.nan, where(n > 0, where(chance > 0.5, n - drawn, drawn), 0))
