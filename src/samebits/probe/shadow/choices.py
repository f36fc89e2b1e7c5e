"""Ops that choose, such as argmax, topk, a comparison or floor.

The float64 values decide, and the real run is made to follow. Two equivalent programs then take the same path, so all
that comes after a choice that rounding would have flipped can still be compared. The flip is kept, with its margin.
"""

from __future__ import annotations

from typing import Any

import torch

_ORDERING = {"argmax", "argmin", "max", "min", "topk", "sort", "kthvalue"}
_COMPARING = {"eq", "ne", "lt", "le", "gt", "ge"}
#: Their output is a float, but jumps.
ROUNDING = {"floor", "ceil", "round", "trunc", "sign", "floor_divide"}
#: The ops whose input is a result, since only what they pick of it may be read out.
SCORED = _ORDERING | {"multinomial"}
#: The ops whose flips are reported.
CHOOSING = _ORDERING | _COMPARING | ROUNDING | {"_to_copy"}
#: These choose by the sign of their second argument, and the real op gets the twin's.
KINKED = {"threshold_backward", "hardtanh_backward", "leaky_relu_backward"}

_DROPPED_BITS = 14


def coarse(twin: torch.Tensor) -> torch.Tensor:
    """Without the bits in which two equivalent programs may differ, so that a tie is a tie in both."""
    if twin.dtype != torch.float64:
        return twin
    bits = twin.resolve_neg().view(torch.int64) + (1 << _DROPPED_BITS - 1)
    return bits.bitwise_and_(-1 << _DROPPED_BITS).view(torch.float64)


def profile(name: str, twins: dict[str, Any]) -> float | None:
    """Equal for scores that rank alike whatever the data, as distances do with and without a term that a row shares."""
    scores, dim = twins["self"], twins.get("dim")
    if name not in _ORDERING or scores.layout != torch.strided or not scores.dim():
        return None
    if (scores.numel() if dim is None else scores.size(dim)) < 3:  # Any two numbers are a shift and a factor apart.
        return None
    spread, mean = torch.std_mean(scores, dim, keepdim=True)
    return float(((scores - mean) / spread).abs().sum())


def impose(
    name: str, named: dict[str, Any], twins: dict[str, Any], real: torch.Tensor, exact: torch.Tensor
) -> tuple[int, float]:
    """Write the `exact` output to the `real` one. Returns how many elements that flips, and the greatest margin.

    `named` has the op's arguments, and `twins` their twins.
    """
    flipped = real != exact.to(real.dtype)
    if name in _COMPARING:
        gap = (twins["self"] - twins["other"]).abs()
        flipped &= named["self"].isfinite()  # An overflow is for the program to see.
        if not isinstance(named["other"], torch.Tensor):  # The real op has rounded that number, as the tensor's may be.
            flipped &= gap > abs(named["other"]) * 2**-23
    elif real.is_floating_point():
        flipped &= exact.isfinite()
    if not (count := int(flipped.sum())):
        return 0, 0.0
    if name in _COMPARING:
        gaps = gap[flipped]
    elif name in _ORDERING:
        gaps = (_picked(twins, real) - _picked(twins, exact)).abs()
    elif name in CHOOSING and twins["self"].shape == flipped.shape:
        doubled = 2 * twins["self"][flipped]
        gaps = (doubled - doubled.round()).abs() / 2
    else:
        count, gaps = 0, torch.zeros(1)
    real.copy_(torch.where(flipped, exact.to(real.dtype), real))
    return count, gaps.nan_to_num(0.0).max().item()


def _picked(twins: dict[str, Any], indices: torch.Tensor) -> torch.Tensor:
    scores: torch.Tensor = twins["self"]
    dim = twins.get("dim")
    if dim is None or not scores.dim():
        return scores.reshape(-1)[indices]
    return scores.gather(dim, indices if indices.dim() == scores.dim() else indices.unsqueeze(dim))
