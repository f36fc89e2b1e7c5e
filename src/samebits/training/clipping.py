"""The norm of all gradients, to the same bits however they are sharded.

Each square is scaled by a power of two that follows from the greatest magnitude, and cut to an integer of up to 52
bits. Integers add alike in any order, on any device. That loses less than 2^-50 of the greatest square an element.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from samebits import torch_internals as internals
from samebits.training.ranks import greatest
from samebits.training.shards import is_sharded, local

_BITS, _BLOCK = 26, 1 << 16
_BLOCK_ON_DEVICE = 1 << 24


@torch.no_grad()
def clip(gradients: list[Any], max_norm: float) -> float:
    """As `torch.nn.utils.clip_grad_norm_`. Returns the norm before."""
    norm = _norm(gradients)
    if not (factor := max_norm / (norm + 1e-6)) >= 1:
        for gradient in gradients:
            local(gradient).mul_(factor)
    return norm


def _norm(gradients: list[Any]) -> float:
    plain = [each for each in gradients if not is_sharded(each)]
    sharded = [each for each in gradients if is_sharded(each)]
    own = [
        local(each) for each in sharded if not any(each.device_mesh.get_coordinate()[:-1])
    ]  # Of replicas, the first.
    with internals.no_dispatch_modes():  # Every op here is exact.
        peaks = [block.abs().amax().double().cpu() for block in _blocks(plain + own)]
        peak = torch.stack(peaks).amax().item() if peaks else 0.0
        if sharded:  # As integers, magnitudes keep their order, and a NaN is the greatest.
            [peak] = struct.unpack(
                "d", struct.pack("q", *greatest(list(struct.unpack("q", struct.pack("d", abs(peak))))))
            )
        if not 0 < peak < math.inf:
            return peak
        shift = min(_BITS - math.frexp(peak)[1], 1000)
        high, low = _squares(plain, shift)
        if sharded:
            dist.all_reduce(sums := torch.tensor(_squares(own, shift), device=sharded[0].device_mesh.device_type))
            high, low = high + int(sums[0]), low + int(sums[1])
    return math.ldexp(math.sqrt((high << _BITS) + low), -shift)


def _blocks(tensors: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    for tensor in (each for each in tensors if each.numel()):
        flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
        yield from flat.split(_BLOCK if flat.is_cpu else _BLOCK_ON_DEVICE)


def _squares(tensors: list[torch.Tensor], shift: int) -> tuple[int, int]:
    """The sums of their upper and of their lower bits, each of which has room for 2^37 elements."""
    sums = []
    for block in _blocks(tensors):
        scaled = block.to(torch.float64, copy=True).mul_(2.0**shift)
        squares = scaled.mul_(scaled).long()
        sums.append(torch.stack([(squares >> _BITS).sum(), squares.bitwise_and_((1 << _BITS) - 1).sum()]))
    pairs = [each.tolist() for each in sums]
    return sum(high for high, _ in pairs), sum(low for _, low in pairs)
