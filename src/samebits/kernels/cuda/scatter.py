"""Accumulating rows at indices. A stable sort of the index gives each destination its terms in order."""

from __future__ import annotations

import torch
from torch import Tensor

from samebits.kernels.cuda.runs import take_runs
from samebits.kernels.monoids import Monoid


def accumulate(out: Tensor, dim: int, index: Tensor, source: Tensor, monoid: Monoid) -> None:
    places, order = index.long().contiguous().sort(stable=True)
    bounds = torch.searchsorted(places, torch.arange(out.shape[dim] + 1, device=out.device))
    take_runs(source, out, dim, bounds, order, None, monoid.combine)
