"""Running PyTorch for a while on another number of threads, or on one core."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Give PyTorch this many threads for a while."""
    usual = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


def cores() -> list[int]:
    """Those that this thread may use. There are none where the system lets no one choose."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


@contextlib.contextmanager
def alone_on(core: int) -> Iterator[None]:
    """Run on one thread and on this core for a while."""
    usual = cores()
    os.sched_setaffinity(0, {core})
    try:
        with using_threads(1):
            yield
    finally:
        os.sched_setaffinity(0, usual)
