"""The default process group, or a world of one where there is none. Only collectives that NCCL has too are used."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from samebits.errors import ReplicaMismatchError
from samebits.training import streams

T = TypeVar("T")
_PAUSE_SECONDS = 0.1


def world() -> tuple[int, int]:
    """This rank, and how many there are."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def members(group: Any = None) -> list[int]:
    """The ranks of a process group. None is the default one, here and below."""
    return list(range(world()[1])) if group is None else dist.get_process_group_ranks(group)


@functools.cache
def _pause_at_exit() -> None:
    """A thread of gloo's takes the GIL to let go of its last tensors, which aborts a Python that is ending by then.

    `destroy_process_group` would wait for it, but not once an optimizer has made PyTorch keep the group alive.
    """
    atexit.register(time.sleep, _PAUSE_SECONDS)


def gathered(value: T, group: Any = None) -> list[T]:
    """The value of each rank."""
    values: list[Any] = [value] * len(members(group))
    if len(values) > 1:
        _pause_at_exit()
        with _on_own_gpu(group):
            dist.all_gather_object(values, value, group)
    return values


def device_for(group: Any = None) -> str:
    """The CPU if the group serves it. A group that was given no backend serves only the machine's accelerator."""
    devices = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return "cpu" if "cpu" in devices else devices[0]


def _on_own_gpu(group: Any = None) -> contextlib.AbstractContextManager[Any]:
    """Small messages go through the current device, and NCCL refuses ranks that have the same one."""
    return torch.cuda.device(_own_gpu()) if device_for(group) == "cuda" else contextlib.nullcontext()


@functools.cache
def _own_gpu() -> int:
    """A program that never calls `set_device`, and only moves its model, leaves every rank on the first."""
    if (bound := dist.GroupMember.WORLD.bound_device_id) is not None:  # type: ignore[union-attr]
        return int(bound.index)
    count = torch.cuda.device_count()
    usual = int(os.environ.get("LOCAL_RANK", dist.get_rank())) % count
    if not torch.cuda.is_initialized():
        return usual
    used = [index for index in range(count) if torch.cuda.memory_reserved(index)]
    return torch.cuda.current_device() or (usual if usual in used else min(used, default=0))


def copy_from_first(tensor: torch.Tensor) -> None:
    """Give it the values that it has on rank 0. They travel as bytes, since no backend has every dtype."""
    with _on_own_gpu():
        whole = tensor.detach().to(tensor.device if tensor.is_cuda else device_for()).contiguous()
    dist.broadcast(whole.view(-1).view(torch.uint8), 0)
    tensor.detach().copy_(whole)


def reduced(numbers: list[Any], op: Any, group: Any = None) -> list[Any]:
    """At each position, the sum or the extreme of the integers that the ranks have there."""
    with _on_own_gpu(group):
        values = torch.tensor(numbers, device=device_for(group))
    _pause_at_exit()
    dist.all_reduce(values, op, group)
    return values.tolist()


def greatest(numbers: list[Any], group: Any = None) -> list[Any]:
    return reduced(numbers, dist.ReduceOp.MAX, group)


def are_same(values: tuple[object, ...], group: Any = None) -> list[bool]:
    """For each value, whether all ranks have it."""
    if len(members(group)) == 1:
        return [True] * len(values)
    numbers = [int.from_bytes(streams.words((each,), 8), "little", signed=True) for each in values]
    highest, lowest = greatest([numbers, [~number for number in numbers]], group)
    return [high == ~low for high, low in zip(highest, lowest, strict=True)]


def meet(call: str, detail: object = None) -> bool:
    """Whether all ranks have the same `detail`. Each public call begins here, so one that a rank skips is an error."""
    is_same_call, is_same_detail = are_same((call, detail))
    if not is_same_call:
        calls = gathered(call)
        other = next(rank for rank, each in enumerate(calls) if each != calls[0])
        raise ReplicaMismatchError(
            f"every rank must make the same calls, but rank 0 is in {calls[0]}, and rank {other} in {calls[other]}"
        )
    return is_same_detail


def from_first(work: Callable[[], T]) -> T:
    """Rank 0 does the work. All get its result, or its error."""
    rank, size = world()
    box = [None if rank else _attempt(work)]
    if size > 1:
        with _on_own_gpu():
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
