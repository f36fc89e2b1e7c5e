"""Random sampling. Each call takes a 64-bit key from PyTorch's generator, and then each element is a function of that
key and of its row-major position (see `maths.random`). So saving and restoring the generator's state works as usual.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits import devices
from samebits.kernels import parts, table
from samebits.kernels.backend import converted, elementwise, scan
from samebits.kernels.broadcasting import POSITION, Bits, Formula
from samebits.kernels.lang.memory import working_dtype
from samebits.kernels.lang.values import F64, Value, at_least, floor, fma, where
from samebits.kernels.maths import random, rejection
from samebits.kernels.maths.exponential import exp, log, log1p
from samebits.kernels.maths.trigonometric import tan
from samebits.kernels.monoids import ADD
from samebits.kernels.operands import FLOATS, AttentionOptions, broadcast_shape, require_float
from samebits.kernels.ops.arguments import check
from samebits.kernels.refusal import Unsupported
from samebits.kernels.table import decomposed, op

Generator = torch.Generator | None


# As a real op, it is seen by the compiler's recorder, which draws a new key at each run.
_library = torch.library.Library("samebits", "FRAGMENT")
_library.define("draw_key(Generator? generator) -> int")


def draw_key(generator: Generator) -> int:
    """The next two words of the Mersenne Twister. The CPU's is the default for every device, so that they agree."""
    if devices.is_capturing():
        raise Unsupported("has no portable kernel in a CUDA graph, where every replay would draw the same numbers")
    return int(torch.ops.samebits.draw_key.default(generator))


def _next_key(generator: Generator) -> int:
    holder = torch.empty((), dtype=torch.int64, device="cpu" if generator is None else generator.device)
    return int(table.stock("aten::random_.from", holder)(holder, -(1 << 63), None, generator=generator))


_library.impl("draw_key", _next_key, "CompositeExplicitAutograd")


def _filled(x: Tensor, formula: Formula, generator: Generator, *parameters: Any) -> Tensor:
    key, part = draw_key(generator), parts.drawn.get()
    return _drawn(x, formula, key, part.cuts if part else (), parameters)


def _drawn(x: Tensor, formula: Formula, key: int, cuts: Sequence[parts.Cut], parameters: Sequence[Any]) -> Tensor:
    operands = Bits(key), POSITION, *(Bits(each) for cut in cuts for each in cut), *parameters
    formula = _in_whole(formula, len(cuts)) if cuts else formula
    if x.dtype in FLOATS:
        return elementwise(formula, *operands, dtype=x.dtype, into=x)
    if x.is_floating_point() or x.is_complex():
        require_float(x.dtype)
    return x.copy_(elementwise(formula, *operands, dtype=torch.float64, into=x.new_empty(x.shape, dtype=torch.float64)))


@functools.cache
def _in_whole(formula: Formula, cuts: int) -> Formula:
    """For a shard. The numbers of its cuts come before the parameters."""

    def of_shard(key: Value, position: Value, *rest: Value) -> Any:
        for at in range(0, 3 * cuts, 3):
            position = parts.in_whole(position, *rest[at : at + 3])
        return formula(key, position, *rest[3 * cuts :])

    return of_shard


@op("random_")
def random_integers(x: Tensor, *bounds: int, generator: Generator = None) -> Any:
    """The stock kernel is exact, but fills in the order of memory. It draws in sequence, so a shard draws the whole."""
    if part := parts.drawn.get():
        positions = torch.arange(x.numel(), device=x.device).view(x.shape)
        for cut in part.cuts:
            positions = parts.in_whole(positions, *cut)
        with parts.setting(parts.drawn, None):
            return x.copy_(x.new_empty(part.count).random_(*bounds, generator=generator)[positions])
    return NotImplemented if x.is_contiguous() else x.copy_(x.new_empty(x.shape).random_(*bounds, generator=generator))


@functools.cache
def _uniform(bits: int) -> Formula:
    """With no more bits than the dtype has, the unit interval never rounds up to 1."""

    def formula(key: Value, position: Value, low: Value, high: Value, last: Value) -> Value:
        u = floor(random.uniform(key, position, low.element) * 2.0**bits) * 2.0**-bits
        value = fma(u, high - low, low)
        return where(value > last, last, value)

    return formula


_PRECISION = {torch.bfloat16: 8, torch.float16: 11, torch.float32: 24, torch.float64: 53}


@op("uniform_")
def uniform(x: Tensor, low: float = 0.0, high: float = 1.0, *, generator: Generator = None) -> Tensor:
    require_float(x.dtype)
    check(low <= high, f"uniform_ expects to return a [from, to) range, but found from={low} > to={high}")
    check(max(high - low, high, -low) <= torch.finfo(x.dtype).max, f"the range of uniform_ is too wide for {x.dtype}")
    bounds = torch.tensor([low, high], dtype=working_dtype(x.dtype), device=x.device).to(x.dtype)
    return _filled(x, _uniform(_PRECISION[x.dtype]), generator, low, high, bounds[1].nextafter(bounds[0]).item())


def _normal(key: Value, position: Value, mean: Value, std: Value) -> Value:
    return fma(random.normal(key, position, mean.element), std, mean)


@op("normal_")
def normal_(x: Tensor, mean: Any = 0.0, std: Any = 1.0, *, generator: Generator = None) -> Tensor:
    require_float(x.dtype)
    check(torch.all(std >= 0) if isinstance(std, Tensor) else std >= 0, "normal expects all elements of std >= 0.0")
    return _filled(x, _normal, generator, mean, std)


@op("normal")
def normal(mean: Any, std: Any = 1.0, *, generator: Generator = None) -> Tensor:
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    return normal_(
        tensors[0].new_empty(broadcast_shape(*(each.shape for each in tensors))), mean, std, generator=generator
    )


def _bernoulli(key: Value, position: Value, probability: Value) -> Value:
    return random.happens(key, position, probability).to(probability.element)


@op("bernoulli_")
def bernoulli_(x: Tensor, probability: Any = 0.5, *, generator: Generator = None) -> Tensor:
    valid = (probability >= 0) & (probability <= 1)
    check(valid.all() if isinstance(valid, Tensor) else valid, "bernoulli_ expects p to be in [0, 1]")
    return _filled(x, _bernoulli, generator, probability)


@op("bernoulli")
def bernoulli(probability: Tensor, *, generator: Generator = None) -> Tensor:
    return bernoulli_(probability.new_empty(probability.shape), probability, generator=generator)


def kept_at_random(weights: Tensor, options: AttentionOptions) -> Tensor:
    """The mask of ones and zeros that attention's dropout uses."""
    wide = weights.new_empty(weights.shape, dtype=torch.float64)
    cut = parts.Cut(*(each * math.prod(weights.shape[-2:]) for each in options.heads))
    return _drawn(wide, _bernoulli, options.key, [cut], [1 - options.dropout]).to(weights.dtype)


def _exponential(key: Value, position: Value, rate: Value) -> Value:
    return -log(random.open_uniform(key, position)) / rate.to(F64)


@op("exponential_")
def exponential(x: Tensor, rate: float = 1.0, *, generator: Generator = None) -> Tensor:
    require_float(x.dtype)
    check(rate > 0, f"exponential_ expects lambda > 0.0, but found lambda={rate}")
    return _filled(x, _exponential, generator, rate)


def _cauchy(key: Value, position: Value, median: Value, sigma: Value) -> Value:
    return fma(tan(math.pi * (random.open_uniform(key, position) - 0.5)), sigma.to(F64), median.to(F64))


@op("cauchy_")
def cauchy(x: Tensor, median: float = 0.0, sigma: float = 1.0, *, generator: Generator = None) -> Tensor:
    require_float(x.dtype)
    check(sigma > 0, f"cauchy_ expects sigma > 0.0, but found sigma={sigma}")
    return _filled(x, _cauchy, generator, median, sigma)


def _log_normal(key: Value, position: Value, mean: Value, std: Value) -> Value:
    return exp(_normal(key, position, mean, std))


@op("log_normal_")
def log_normal(x: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Generator = None) -> Tensor:
    require_float(x.dtype)
    check(std > 0, f"log_normal_ expects std > 0.0, but found std={std}")
    return _filled(x, _log_normal, generator, mean, std)


def _geometric(key: Value, position: Value, probability: Value) -> Value:
    return floor(_exponential(key, position, -log1p(-probability.to(F64)))) + 1


@op("geometric_")
def geometric(x: Tensor, probability: float, *, generator: Generator = None) -> Tensor:
    check(0 < probability < 1, f"geometric_ expects p to be in (0, 1), but got p={probability}")
    return _filled(x, _geometric, generator, probability)


def _gamma(key: Value, position: Value, shape: Value, least: Value) -> Value:
    return at_least(exp(rejection.log_gamma(key, position, shape)), least.to(F64))


@op("_standard_gamma")
def gamma(shape: Tensor, generator: Generator = None) -> Tensor:
    require_float(shape.dtype)
    return _filled(shape.new_empty(shape.shape), _gamma, generator, shape, torch.finfo(shape.dtype).tiny)


@op("_sample_dirichlet")
def dirichlet(shapes: Tensor, generator: Generator = None) -> Tensor:
    """The softmax of the logarithms of gamma samples. As in PyTorch, no share is 0 or 1."""
    require_float(shapes.dtype)
    logs = _filled(shapes.new_empty(shapes.shape, dtype=torch.float64), rejection.log_gamma, generator, shapes)
    limits = torch.finfo(shapes.dtype)
    return converted(logs.softmax(-1).clamp(limits.tiny, 1 - limits.eps / 2), shapes.dtype)


@op("poisson")
def poisson(rate: Tensor, generator: Generator = None) -> Tensor:
    check(rate.is_floating_point(), f"poisson is not implemented for {rate.dtype}")
    require_float(rate.dtype)
    check((rate >= 0).all(), "invalid Poisson rate, expected rate to be non-negative")
    return _filled(rate.new_empty(rate.shape), rejection.poisson, generator, rate)


@op("binomial")
def binomial(count: Tensor, probability: Tensor, generator: Generator = None) -> Tensor:
    check(
        count.is_floating_point() and count.dtype is probability.dtype, "binomial needs two tensors of one float dtype"
    )
    require_float(count.dtype)
    out = count.new_empty(broadcast_shape(count.shape, probability.shape))
    return _filled(out, rejection.binomial, generator, count, probability)


@op("multinomial")
def multinomial(weights: Tensor, count: int, replacement: bool = False, *, generator: Generator = None) -> Tensor:
    """By the inverse of the running sum. Without replacement, by a race of exponential variables."""
    require_float(weights.dtype)
    check(weights.dim() in (1, 2) and count > 0, "multinomial takes 1 or 2 dimensions, and at least one sample")
    check(replacement or count <= weights.shape[-1], "cannot sample more samples than categories without replacement")
    wide = weights.double()
    check(((wide >= 0) & (wide < math.inf)).all(), "probability tensor contains either `inf`, `nan` or element < 0")
    check((wide > 0).any(-1).all(), "invalid multinomial distribution (sum of probabilities <= 0)")
    if not replacement and count > 1:
        return (wide / exponential(wide.new_empty(wide.shape), generator=generator)).topk(count).indices
    bounds = scan(wide, wide.dim() - 1, ADD)
    draws = uniform(wide.new_empty((*wide.shape[:-1], count)), generator=generator) * bounds[..., -1:]
    return torch.searchsorted(bounds, draws.minimum(bounds[..., -1:].nextafter(wide.new_zeros(()))), right=True)


@decomposed("native_dropout")
def dropout(x: Tensor, probability: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = bernoulli_(torch.empty_like(x), 1 - probability)
    return dropout_backward(x, kept, 1 / (1 - probability) if probability < 1 else 0), kept.bool()


@decomposed("native_dropout_backward")
def dropout_backward(grad: Tensor, kept: Tensor, scale: float) -> Tensor:
    return grad * kept * scale


@decomposed("rrelu_with_noise")
def rrelu(
    x: Tensor,
    noise: Tensor,
    low: float = 1 / 8,
    high: float = 1 / 3,
    training: bool = False,
    generator: Generator = None,
) -> Tensor:
    if not training:
        return torch.nn.functional.leaky_relu(x, (low + high) / 2)
    return x * noise.copy_(uniform(x.new_empty(x.shape), low, high, generator=generator).where(x <= 0, 1))
