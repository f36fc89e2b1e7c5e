"""Where the elements of a rank's shard lie in the whole tensor, so that it can draw their random numbers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from samebits.kernels import refusal
from samebits.runtime.pieces import splits
from samebits.torch_internals.distributed import corner_of, is_sharded, local

T = TypeVar("T")


class Cut(NamedTuple):
    """In row-major order, of each `whole` elements the shard has `run`, from `offset` on."""

    run: int
    whole: int
    offset: int


class Part(NamedTuple):
    """The number of elements in the whole, and the cuts that lead there, the last dimension's first."""

    count: int  # type: ignore[assignment]
    cuts: tuple[Cut, ...]


#: While a random op runs on a shard.
drawn: ContextVar[Part | None] = ContextVar("drawn", default=None)


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def in_whole(position: Any, run: Any, whole: Any, offset: Any) -> Any:
    """Takes a position through a cut. They are integers, as numbers, tensors or a kernel's values."""
    return position + position // run * (whole - run) + offset


def part_of(x: Any) -> Part | None:
    """None if this rank has all of it. It warns if the shard's place is unknown."""
    if is_sharded(x):
        return _of_dtensor(x)
    if (split := splits.get(x)) is None:
        return None
    if split.dim is not None and x.numel():
        outer = math.prod(x.shape[: split.dim]) * split.runs
        run = x.numel() // outer
        if run * split.total % split.size == run * split.start % split.size == 0:
            whole = run * split.total // split.size
            return Part(outer * whole, (Cut(run, whole, run * split.start // split.size),))
    warn_of_unknown_place()
    return None


def warn_of_unknown_place() -> None:
    refusal.warn_once(
        "this draws random numbers for a shard whose place in the whole tensor samebits cannot tell, so they depend "
        "on the layout; draw with torch.rand_like, or keep the activation a DTensor with use_local_output=False"
    )


def _of_dtensor(x: Any) -> Part | None:
    if all(each.is_replicate() for each in x.placements):
        return None
    if any(each.is_partial() for each in x.placements) or not any(each.is_shard() for each in x.placements):
        warn_of_unknown_place()  # The latter has strided shards alone, which are no boxes.
        return None
    cuts, inner = [], 1
    for size, own, start in reversed(list(zip(x.shape, local(x).shape, corner_of(x), strict=True))):
        if own != size:
            cuts.append(Cut(max(1, own * inner), size * inner, start * inner))
        inner *= size
    return Part(x.numel(), tuple(cuts))


def cut_of_heads(q: Any) -> Cut | None:
    """Where this rank's matrices of queries lie among those of all ranks."""
    if (part := part_of(q)) is None or not part.cuts:
        return None
    matrix = math.prod(q.shape[-2:])
    if len(part.cuts) > 1 or any(each % matrix for each in part.cuts[0]):
        warn_of_unknown_place()
        return None
    return Cut(*(each // matrix for each in part.cuts[0]))
