"""Checks that all ranks hold the same model, and names the rank and the tensor where they don't."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Hashable, Sequence
from typing import Any

import torch

from samebits import torch_internals as internals
from samebits.errors import ReplicaMismatchError
from samebits.listing import listed
from samebits.recording.device import digest_later, settled
from samebits.torch_internals.distributed import local
from samebits.training.ranks import gathered, members


def digests(model: torch.nn.Module, but: Container[int] = ()) -> dict[str, str]:
    """Of what this rank holds of its persistent buffers and its parameters, by name, `but` for those with these ids."""
    buffers = ((path, getattr(module, name)) for path, module, name in internals.persistent_buffers(model))
    tensors = (*model.named_parameters(), *buffers)
    begun = {name: digest_later(local(x)) for name, x in tensors if id(x) not in but}  # All before any is waited for.
    return {name: settled(found[1]) for name, found in begun.items() if found}


def odd_one_out(values: Sequence[Hashable]) -> tuple[int, int] | None:
    """A rank that departs from the most common value, and one that has it."""
    usual = Counter(values).most_common(1)[0][0]
    return next(((rank, values.index(usual)) for rank, value in enumerate(values) if value != usual), None)


def insist_on_same(ours: dict[str, str], situation: str, advice: str, group: Any = None) -> None:
    """All ranks of the group call it, and all raise if any differs."""
    theirs = gathered(ours, group)
    if ranks := odd_one_out([tuple(each.items()) for each in theirs]):
        odd, usual = (theirs[rank] for rank in ranks)
        names = [name for name in usual | odd if odd.get(name) != usual.get(name)] or ["the order of the parameters"]
        where = f"rank {members(group)[ranks[0]]} differs from rank {members(group)[ranks[1]]} in {listed(names, 1)}"
        raise ReplicaMismatchError(f"{situation}: {where}; {advice}")
