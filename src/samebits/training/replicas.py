"""Checks that all ranks hold the same model, and names the rank and the tensor where they don't."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

import torch

from samebits import torch_internals as internals
from samebits.errors import ReplicaMismatchError
from samebits.listing import listed
from samebits.recording.digest import digest_tensor
from samebits.training.ranks import gathered
from samebits.training.shards import is_sharded


def digests(model: torch.nn.Module) -> dict[str, str]:
    """Of its persistent buffers and of the parameters that are not sharded, by name."""
    buffers = ((path, getattr(module, name)) for path, module, name in internals.persistent_buffers(model))
    tensors = (*model.named_parameters(), *buffers)
    return {name: found[1] for name, tensor in tensors if not is_sharded(tensor) and (found := digest_tensor(tensor))}


def odd_one_out(values: Sequence[Hashable]) -> tuple[int, int] | None:
    """A rank that departs from the most common value, and one that has it."""
    usual = Counter(values).most_common(1)[0][0]
    return next(((rank, values.index(usual)) for rank, value in enumerate(values) if value != usual), None)


def insist_on_same(ours: dict[str, str], situation: str, advice: str) -> None:
    """All ranks call it, and all raise if any differs."""
    theirs = gathered(ours)
    if ranks := odd_one_out([tuple(each.items()) for each in theirs]):
        odd, usual = (theirs[rank] for rank in ranks)
        names = [name for name in usual | odd if odd.get(name) != usual.get(name)] or ["the order of the parameters"]
        where = f"rank {ranks[0]} differs from rank {ranks[1]} in {listed(names, 1)}"
        raise ReplicaMismatchError(f"{situation}: {where}; {advice}")
