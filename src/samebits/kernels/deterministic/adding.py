"""The one way in which these ops add terms at indices."""

from __future__ import annotations

import torch
from torch import Tensor


def widened(x: Tensor) -> Tensor:
    """16-bit floats as float32, and anything else as it is."""
    return x.float() if x.dtype in (torch.bfloat16, torch.float16) else x


def added_at(index: Tensor, terms: Tensor, size: int, dim: int = 0) -> Tensor:
    """Sums of the slices of `terms` along `dim`, by a flat index. Under the switch, `index_add_` sorts the index."""
    terms = widened(terms)
    return terms.new_zeros((*terms.shape[:dim], size, *terms.shape[dim + 1 :])).index_add_(dim, index, terms)
