"""The default process group, or a world of one where there is none. Only collectives that NCCL has too are used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def world() -> tuple[int, int]:
    """This rank, and how many there are."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def gathered(value: T) -> list[T]:
    """The value of each rank."""
    values: list[Any] = [value] * world()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def from_first(work: Callable[[], T]) -> T:
    """Rank 0 does the work. All get its result, or its error."""
    rank, size = world()
    box = [None if rank else _attempt(work)]
    if size > 1:
        dist.broadcast_object_list(box)
    return _settled(box)[0]  # type: ignore[no-any-return]


def from_each(work: Callable[[], T]) -> list[T]:
    """Every rank does the work. If one fails they all raise its error, so that none is left waiting."""
    return _settled(gathered(_attempt(work)))


def _attempt(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return None, error


def _settled(outcomes: list[Any]) -> list[Any]:
    for _, error in outcomes:
        if error is not None:
            raise error
    return [value for value, _ in outcomes]
