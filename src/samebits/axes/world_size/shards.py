"""A checksum of a tensor that is the sum of those of its shards, however it is cut. The ranks need not talk for it.

Each element's bits are multiplied by an odd random number for each of its indices, and all are added modulo 2^64.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from samebits.recording.digest import Quiet
from samebits.torch_internals import inner_tensors
from samebits.torch_internals.distributed import corner_of, is_sharded, local

_BLOCK = 1 << 18
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


@functools.cache
def _factors(dim: int, start: int, size: int) -> Any:
    return np.random.PCG64(dim).advance(start).random_raw(size) | np.uint64(1)


def holders(x: Any, rank: int) -> str:
    """The same on the ranks that hold one copy of the tensor between them."""
    if not is_sharded(x):
        return f"rank {rank}"
    mesh = x.device_mesh
    copy = [at for at, placement in zip(mesh.get_coordinate(), x.placements, strict=True) if placement.is_replicate()]
    return f"copy {copy} from rank {min(mesh.mesh.flatten().tolist())}"


def checksum(x: Any) -> int:
    """Of what this rank holds."""
    own = local(x)
    own = (inner_tensors(own) or [own])[0]
    if not own.numel():
        return 0
    with Quiet():
        corner = [*(corner_of(x) if is_sharded(x) else [0] * own.dim()), 0, 0]
        words = own.detach().cpu().contiguous().view(-1).view(_INTEGERS[min(4, own.element_size())]).numpy()
    words, total = words.reshape(*own.shape, 1, -1), 0
    rows = max(1, _BLOCK * len(words) // words.size)
    for first in range(0, len(words), rows):
        block = words[first : first + rows].astype(np.uint64)
        for dim, size in reversed(list(enumerate(block.shape))):
            factors = _factors(dim, corner[dim] + (0 if dim else first), size)
            block = block[..., 0] if size == 1 and dim >= own.dim() else block @ factors
        total += int(block)
    return total % 2**64
