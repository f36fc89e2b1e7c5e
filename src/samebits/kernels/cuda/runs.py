"""Each output takes a run of inputs, one after another. Index accumulation and resampling are both this."""

from __future__ import annotations

import math
from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from samebits import devices
from samebits.kernels.cuda.source import element_of, function_of, raw, reader, storer
from samebits.kernels.lang.values import F64, Value

_BLOCK = 512


@triton.jit
def _kernel(
    x: tensor, out: tensor, bounds: tensor, inputs: tensor, weights: tensor, everything: tensor, size: tensor,
    count: tensor, inner: tensor, read: constexpr, step: constexpr, store: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, output = place < everything, place // inner % count
    first = tl.load(bounds + output, inside, 0)
    length = tl.load(bounds + output + 1, inside, 0) - first
    x += place // inner // count * size * inner + place % inner
    if weights is None:
        inside = length > 0
        total = tl.load(out + place, inside, 0)
    else:
        total = tl.zeros((BLOCK,), tl.float64)
    for tap in range(tl.max(length, 0)):
        taken = tap < length
        value = read(tl.load(x + tl.load(inputs + first + tap, taken, 0) * inner, taken, 0))
        if weights is None:
            total = tl.where(taken, step(total, value), total)
        else:
            total = tl.where(taken, step(tl.load(weights + first + tap, taken, 0), value, total), total)
    tl.store(out + place, store(total), inside)


def take_runs(
    x: Tensor, out: Tensor, dim: int, bounds: Tensor, inputs: Tensor, weights: Tensor | None, step: Callable[..., Value]
) -> None:
    """Output o takes `inputs[bounds[o]:bounds[o + 1]]` along `dim`.

    Without weights it starts from its own value, and goes on by `step(total, x)`. With them it starts from zero, in
    float64, and goes on by `step(weight, x, total)`.
    """
    own = element_of(out.dtype) if weights is None else F64
    parts = reader(x.dtype, own), function_of(step, *[own] * (2 if weights is None else 3)), storer(out.dtype, own)
    sizes = out.numel(), x.shape[dim], out.shape[dim], math.prod(out.shape[dim + 1 :])
    arguments = raw(x.contiguous()), out, bounds, inputs, weights, *sizes, *parts
    devices.launch(_kernel, x.device, triton.cdiv(out.numel(), _BLOCK), *arguments, _BLOCK)
