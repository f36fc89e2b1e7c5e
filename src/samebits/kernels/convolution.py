"""Convolution as a matrix product whose right-hand operand is read through tables of offsets.

Padding takes part as zeros. The terms of an output are in the order (input channel, tap). Those of an input's gradient
are in the order (output channel, tap), over the taps that reach it. Those of a weight's gradient are in the order
(sample, output position). Both gradients have chains of 64. For the weight's, the batch is first cut into the smallest
equal parts that have at least 2,048 terms, and the parts' results are added as `reduce` adds.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from samebits import devices
from samebits.kernels.backend import reduce, table_product
from samebits.kernels.cpu import channelwise
from samebits.kernels.lang.memory import working_dtype
from samebits.kernels.numerics import CHAIN, GRADIENT_CHAIN, WEIGHT_PART
from samebits.kernels.offsets import Table, TableProduct, offsets

_FEWEST_CHANNELS, _FEW_POSITIONS = 4, 160


class Geometry(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int


def _is_depthwise(x: Tensor, outputs: int, groups: int) -> bool:
    """Then the channels are laid last, so that vectors can run across them."""
    return groups == x.shape[1] == outputs >= _FEWEST_CHANNELS and x.numel() > 0 and not devices.uses_triton(x)


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int], channels_last: bool) -> Tensor:
    pads = [each for pair in zip(before[::-1], after[::-1], strict=True) for each in pair]
    if channels_last:
        return torch.constant_pad_nd(x.movedim(1, -1), [0, 0, *pads]).contiguous().movedim(-1, 1)
    return (torch.constant_pad_nd(x, pads) if any(pads) else x).contiguous()


def _tables(
    x: Tensor, groups: int, taps: Sequence[int], tap_steps: Sequence[int], starts: Sequence[int],
    sizes: Sequence[int], steps: Sequence[int], samples: int,
) -> tuple[Table, Table]:  # fmt: skip
    """The offsets of (channel, tap) and of (sample, position)."""
    sample, channel, *spatial = x.stride()

    def scaled(counts: Sequence[int]) -> list[int]:
        return [count * stride for count, stride in zip(counts, spatial, strict=True)]

    of_taps = offsets((x.shape[1] // groups, *taps), (channel, *scaled(tap_steps)), sum(scaled(starts)))
    return of_taps, offsets((samples, *sizes), (sample, *scaled(steps)))


def _correlate(
    x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, tap_steps: Sequence[int], starts: Sequence[int],
    sizes: Sequence[int], steps: Sequence[int], chain: int,
) -> Tensor:  # fmt: skip
    """The result may have any layout. Samples with few positions go side by side, so that they fill the tiles."""
    m, k, n, sample = len(weight) // groups, math.prod(weight.shape[1:]), math.prod(sizes), math.prod(x.shape[1:])
    is_depthwise = _is_depthwise(x, len(weight), groups)
    together = len(x) if is_depthwise or n < _FEW_POSITIONS else 1
    tables = _tables(x, groups, weight.shape[2:], tap_steps, starts, sizes, steps, together)
    if is_depthwise:
        rows = channelwise.product(weight.flatten(1).T.contiguous()[None], x, bias, *tables, len(x) * n, chain)
        return rows.view(len(x), *sizes, groups).movedim(-1, 1)
    shape = (len(x), len(weight), *sizes) if together == 1 else (len(weight), len(x), *sizes)
    batches, strides = (len(x) if together == 1 else 1, groups), (0, m * k, sample, sample // groups)
    layout = TableProduct(shape, (m, together * n, k), k, batches, strides, "j", chain)
    out = table_product(weight.contiguous(), x, bias, *tables, layout)
    return out if together == 1 else out.transpose(0, 1)


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, sizes: Sequence[int]) -> Tensor:
    x = _padded(x, geometry.padding, geometry.padding, _is_depthwise(x, len(weight), geometry.groups))
    return _correlate(
        x, weight, bias, geometry.groups, geometry.dilation, [0] * len(sizes), sizes, geometry.stride, CHAIN
    )


class _Phase(NamedTuple):
    """Along one dimension, the inputs whose positions are equal modulo the stride, and the taps that reach them."""

    positions: slice
    size: int
    taps: slice
    tap_count: int
    start: int  # The output that the first tap pairs with the first position. Each further tap moves it by `step`.
    step: int


def _phases(size: int, taps: int, stride: int, padding: int, dilation: int) -> list[_Phase]:
    found = []
    every = stride // math.gcd(stride, dilation)
    for first in range(min(stride, size)):
        own = [tap for tap in range(taps) if (first + padding - tap * dilation) % stride == 0]
        tap = own[0] if own else taps
        start, step = (first + padding - tap * dilation) // stride if own else 0, -every * dilation // stride
        positions = range(first, size, stride)
        found.append(_Phase(slice(first, None, stride), len(positions), slice(tap, None, every), len(own), start, step))
    return found


def to_input(grad: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, sizes: Sequence[int]) -> Tensor:
    """The gradient of the input, which is also the transposed convolution."""
    groups = geometry.groups
    weight = weight.unflatten(0, (groups, weight.shape[0] // groups)).transpose(1, 2).flatten(0, 1)
    phases = [_phases(*each) for each in zip(sizes, weight.shape[2:], *geometry[:3], strict=True)]
    before = [max([0] + [-(p.start + p.step * max(p.tap_count - 1, 0)) for p in own]) for own in phases]
    after = [
        max([0] + [p.start + p.size - size for p in own]) for own, size in zip(phases, grad.shape[2:], strict=True)
    ]
    grad = _padded(grad, before, after, _is_depthwise(grad, len(weight), groups))
    out = grad.new_empty((grad.shape[0], weight.shape[0], *sizes)) if math.prod(map(len, phases)) != 1 else None
    for chosen in itertools.product(*phases):
        positions, counts, taps, _, starts, steps = zip(*chosen, strict=True)
        shifted = [start + pad for start, pad in zip(starts, before, strict=True)]
        own = weight[(..., *taps)]
        part = _correlate(grad, own, bias, groups, steps, shifted, counts, [1] * len(sizes), GRADIENT_CHAIN)
        if out is None:
            return part
        out[(..., *positions)] = part
    assert out is not None
    return out


def to_weight(grad: Tensor, x: Tensor, geometry: Geometry, shape: Sequence[int]) -> Tensor:
    dtype, working, groups, sizes = x.dtype, working_dtype(x.dtype), geometry.groups, grad.shape[2:]
    is_depthwise = _is_depthwise(x, shape[0], groups)
    x, grad = _padded(x.to(working), geometry.padding, geometry.padding, is_depthwise), grad.to(working)
    samples, length, sample = len(x), math.prod(sizes), math.prod(x.shape[1:])
    each = next((n for n in range(1, samples) if samples % n == 0 and n * length >= WEIGHT_PART), samples)
    taps, positions = _tables(x, groups, shape[2:], geometry.dilation, [0] * len(sizes), sizes, geometry.stride, each)
    parts, m, k = samples // each if each else 1, shape[0] // groups, each * length
    if is_depthwise:
        rows = grad.movedim(1, -1).contiguous().view(parts, k, groups)
        sums = channelwise.product(rows, x, None, positions, taps, math.prod(shape[2:]), GRADIENT_CHAIN)
        return reduce(sums, [0], dtype).T.contiguous().resize_(shape)
    counts, strides = (m, math.prod(shape[1:]), k), (k, m * parts * k, each * sample, sample // groups)
    layout = TableProduct((parts, *shape), counts, parts * k, (parts, groups), strides, "p", GRADIENT_CHAIN)
    sums = table_product(grad.transpose(0, 1).contiguous(), x, None, positions, taps, layout)
    return reduce(sums, [0], dtype)
