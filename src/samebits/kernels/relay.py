"""A matrix product whose terms are shared out among ranks, to the bits of one process.

Chains are added in sequence, so the ranks cannot sum their terms independently. Instead each hands the next the sum of
the finished chains and the chain that is still open, in the working precision. The output is cut into blocks, so that
a rank works on one while the next rank works on the one before. The last rank adds the bias, rounds and broadcasts.
"""

from __future__ import annotations

import operator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from samebits import devices
from samebits.kernels import backend
from samebits.kernels.lang.memory import working_dtype
from samebits.kernels.numerics import CHAIN
from samebits.kernels.passes import itself
from samebits.kernels.refusal import Unsupported

#: More blocks leave the ranks less idle, and cost more messages.
_BLOCKS_PER_RANK, _LEAST_WORK, _ALIGNMENT = 2, 1 << 23, 64
#: The tensor cores take this many terms at a step.
_STEP = 64


class Leg(NamedTuple):
    """A rank's share of the terms: its group, the number of its first term, and how many all ranks have."""

    group: Any
    start: int
    terms: int


#: While a product runs on shards.
leg: ContextVar[Leg | None] = ContextVar("leg", default=None)


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `backend.product`. During a relay, every rank gets the whole result."""
    if (own := leg.get()) is None:
        return backend.product(a, b, bias)
    rank, last = own.group.rank(), own.group.size() - 1
    out, chain = a.new_empty((*a.shape[:-1], b.shape[-1])), _chain_length(a, own)
    blocks = [(rows, columns, out[..., rows, columns]) for rows, columns in _blocks(out, own)]
    shape = (1 + (own.start % chain > 0),)
    states = [out.new_empty(shape + block.shape, dtype=working_dtype(a.dtype)) for _, _, block in blocks]
    arrivals = [dist.irecv(each, group=own.group, group_src=rank - 1) if rank else None for each in states]
    departures = []
    for (rows, columns, block), state, arrival in zip(blocks, states, arrivals, strict=True):
        if arrival is None:
            state.zero_()
        else:
            arrival.wait()
        state = _advanced(state, a[..., rows, :], b[..., columns], -own.start % chain, chain, ends=rank == last)
        if rank < last:
            departures.append((state, dist.isend(state, group=own.group, group_dst=rank + 1)))
        elif bias is None:
            backend.elementwise(itself, state[0], dtype=state.dtype, into=block)
        else:
            backend.elementwise(operator.add, state[0], bias[columns], dtype=state.dtype, into=block)
    for _, departure in departures:
        departure.wait()  # type: ignore[union-attr]
    dist.broadcast(out, group=own.group, group_src=last)
    return out


def _chain_length(a: Tensor, own: Leg) -> int:
    """The tensor cores make one uncut sum, which is handed on as it is after any whole step."""
    if not (devices.uses_triton(a) and a.dtype.itemsize == 2):
        return CHAIN
    if -(-own.terms // own.group.size()) % _STEP:
        raise Unsupported(f"has no portable kernel in 16 bits on a GPU for shards that are no multiple of {_STEP}")
    return 1


def _blocks(out: Tensor, own: Leg) -> list[tuple[slice, slice]]:
    """The rows and columns of each. They are the same on all ranks."""
    if not out.numel():
        return []
    (rows, columns), ranks = out.shape[-2:], own.group.size()
    count = min(_BLOCKS_PER_RANK * (ranks - 1), out.numel() * own.terms // (ranks * _LEAST_WORK)) or 1
    length = max(rows, columns)
    step = -(-length // (count * _ALIGNMENT)) * _ALIGNMENT
    spans = [slice(start, start + step) for start in range(0, length, step)]
    return [(span, slice(None)) if rows > columns else (slice(None), span) for span in spans]


def _advanced(state: Tensor, a: Tensor, b: Tensor, room: int, chain: int, *, ends: bool) -> Tensor:
    """`state` holds the sums, and then the open chains if those have `room` for more terms. So does the result."""
    terms = a.shape[-1]
    head = min(room, terms)
    if head:
        backend.go_on(state[1], a[..., :head], b[..., :head, :], True)
    if head < room and not ends:
        return state
    if room:
        backend.elementwise(operator.add, state[0], state[1], into=state[0])
    stop = terms if ends else terms - (terms - head) % chain
    if stop > head:
        backend.go_on(state[0], a[..., head:stop], b[..., head:stop, :], False)
    if stop == terms:
        return state[:1]
    state = state if room else torch.cat([state, state])
    backend.go_on(state[1].zero_(), a[..., stop:], b[..., stop:, :], False)
    return state
