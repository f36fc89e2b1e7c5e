"""What the handlers share. They serve DTensors on a mesh of one dimension, as tensor parallelism makes them."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Container, Sequence
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import Replicate, Shard

from samebits.torch_internals.distributed import is_sharded, local, placed


def sharded_dim(x: Any) -> int | None:
    """The dimension that the ranks share out, if it is such a DTensor and there are several of them."""
    if is_sharded(x) and len(x.placements) == 1 and type(x.placements[0]) is Shard and x.device_mesh.size() > 1:
        return int(x.placements[0].dim)
    return None


def is_cut_in(x: Any, dims: Container[int]) -> bool:
    """Whether ranks share out any of these dimensions, on a mesh of any shape."""
    pairs = zip(x.device_mesh.shape, x.placements, strict=True) if is_sharded(x) else ()
    return any(size > 1 and getattr(placement, "dim", None) in dims for size, placement in pairs)


def is_called_from(module: ModuleType) -> bool:
    return any(frame.f_globals is vars(module) for frame, _ in traceback.walk_stack(sys._getframe()))


def is_in_optimizer() -> bool:
    """One that multiplies or reduces its tensors, as Muon does, gets them whole where they cannot be relayed."""
    return is_called_from(sys.modules[torch.optim.Optimizer.__module__])


def span_of(length: int, mesh: Any) -> tuple[int, int]:
    """The start and the size of this rank's shard of a dimension, as `torch.chunk` cuts it."""
    step = -(-length // mesh.size())
    start = min(length, step * mesh.get_local_rank())
    return start, min(step, length - start)


def along(x: Any, dim: int | None) -> Any:
    """The DTensor sharded along this dimension, or replicated for None. Anything else stays as it is."""
    placement = Replicate() if dim is None else Shard(dim)
    if not is_sharded(x) or set(x.placements) == {placement}:
        return x
    with torch.no_grad():
        return x.redistribute(placements=[placement] * x.device_mesh.ndim)


def whole(x: Any) -> Any:
    """As a plain tensor."""
    return local(along(x, None))


def replicated(x: Tensor, mesh: Any) -> Any:
    return placed(x, mesh, [Replicate()], x.shape)


def shard(x: Tensor, mesh: Any, dim: int, shape: Sequence[int]) -> Any:
    return placed(x, mesh, [Shard(dim)], shape)


def merged(x: Tensor, is_own: Tensor, mesh: Any) -> Tensor:
    """Each element from the one rank that owns it. The others add zeros to its bits, which keeps even a -0."""
    values = x.where(is_own, 0).contiguous()
    bits = values.view(-1).view(torch.int32 if x.dtype.itemsize >= 4 else torch.uint8)
    dist.all_reduce(bits, group=mesh.get_group())
    return values


def stacked(x: Tensor, mesh: Any) -> Tensor:
    """That of each rank, along a new first dimension."""
    out = x.new_empty((mesh.size(), *x.shape))
    dist.all_gather(list(out), x.contiguous(), group=mesh.get_group())
    return out
