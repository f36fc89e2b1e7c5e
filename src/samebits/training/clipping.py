"""The norm of all gradients, to the same bits however they are sharded.

Each square is scaled by a power of two that follows from the greatest magnitude, and cut to an integer of up to 52
bits. Integers add alike in any order, on any device. That loses less than 2^-50 of the greatest square an element.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from samebits import torch_internals as internals
from samebits.torch_internals.distributed import is_sharded, local
from samebits.training.ranks import greatest, reduced

_BITS, _BLOCK = 26, 1 << 16
_BLOCK_ON_DEVICE = 1 << 24
_DIGITS = range(0, 128, 32)


@torch.no_grad()
def clip(gradients: list[Any], max_norm: float, ranks: int) -> float:
    """As `torch.nn.utils.clip_grad_norm_`. Returns the norm before.

    `ranks` is how many have these same parameters, or shards of them. It is 0 if this one has the whole model.
    """
    norm = _norm(gradients, ranks)
    if not (factor := max_norm / (norm + 1e-6)) >= 1:
        for gradient in gradients:
            local(gradient).mul_(factor)
    return norm


def _norm(gradients: list[Any], ranks: int) -> float:
    with internals.no_dispatch_modes():  # Every op here is exact.
        peaks = [block.abs().amax().double().cpu() for each in gradients for block in _blocks(local(each))]
        peak = torch.stack(peaks).amax().item() if peaks else 0.0
        if ranks:  # As integers, magnitudes keep their order, and a NaN is the greatest.
            [bits] = greatest(list(struct.unpack("q", struct.pack("d", abs(peak)))))
            [peak] = struct.unpack("d", struct.pack("q", bits))
        if not 0 < peak < math.inf:
            return peak
        shift = min(_BITS - math.frexp(peak)[1], 1000)
        total = sum(_squares(local(each), shift) * (_shards_of(each) if ranks else 1) for each in gradients)
        if ranks:  # One of n shards has been counted n times, on each of the ranks / n that hold it.
            digits = reduced([total >> at & 0xFFFFFFFF for at in _DIGITS], dist.ReduceOp.SUM)
            total = sum(digit << at for digit, at in zip(digits, _DIGITS, strict=True)) // ranks
    return math.ldexp(math.sqrt(total), -shift)


def _shards_of(x: Any) -> int:
    sizes = zip(x.device_mesh.shape, x.placements, strict=True) if is_sharded(x) else ()
    return math.prod(size for size, placement in sizes if not placement.is_replicate())


def _blocks(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    return flat.split(_BLOCK if flat.is_cpu else _BLOCK_ON_DEVICE) if len(flat) else ()


def _squares(tensor: torch.Tensor, shift: int) -> int:
    sums = []
    for block in _blocks(tensor):
        scaled = block.to(torch.float64, copy=True).mul_(2.0**shift)
        squares = scaled.mul_(scaled).long()
        sums.append(torch.stack([(squares >> _BITS).sum(), squares.bitwise_and_((1 << _BITS) - 1).sum()]))
    return sum((high << _BITS) + low for high, low in map(torch.Tensor.tolist, sums))
