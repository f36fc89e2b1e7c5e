"""Deterministic versions of the CUDA ops that only raise under `torch.use_deterministic_algorithms(True)`.

They are composed of ops that PyTorch does run deterministically, and need no compiler. While that switch is off, they
leave the work to PyTorch's kernels.
"""

from __future__ import annotations

import atexit
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from samebits import devices, torch_internals
from samebits.kernels.deterministic import counting, ctc, grid_sampling, picking, pooling, resizing

Kernel = Callable[..., Any]

#: By the name of the op. Each returns `NotImplemented` for arguments on which PyTorch's kernel is deterministic.
KERNELS: dict[str, Kernel] = {
    name: kernel
    for module in (resizing, pooling, grid_sampling, counting, ctc, picking)
    for name, kernel in module.KERNELS.items()
}

_lock = threading.Lock()
_overrides = torch_internals.Overrides()
_users = 0


def acquire() -> None:
    """On a CUDA build, put them in the place of PyTorch's kernels, until each such call has had its `release`."""
    global _users
    with _lock:
        if devices.HAS_CUDA_BUILD and not _users:
            _overrides.add(kernels_for("CUDA"))
        _users += 1


def release() -> None:
    """Undo one `acquire`."""
    global _users
    with _lock:
        _users -= 1
        if not _users:
            _overrides.reset()


@functools.cache
def acquire_for_good() -> None:
    """For the rest of the program."""
    acquire()
    atexit.register(release)


def kernels_for(key: str) -> Iterator[tuple[str, str, Kernel]]:
    """Each overload that has a version here, as `Overrides.add` takes it."""
    for name in torch_internals.ops_with_kernel(key):
        namespace, _, base = name.partition(".")[0].partition("::")
        if namespace == "aten" and base in KERNELS:
            yield name, key, _kernel(name, key, KERNELS[base])


def _kernel(name: str, key: str, function: Kernel) -> Kernel:
    stock = torch_internals.current_kernel(name, key)
    outs = [each for each, _, is_out in torch_internals.schema_arguments(torch_internals.op_named(name)) if is_out]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        options = {each: value for each, value in kwargs.items() if each not in outs}
        result = function(*args, **options) if torch.are_deterministic_algorithms_enabled() else NotImplemented
        if result is NotImplemented:
            return stock(*args, **kwargs)
        pairs = zip(outs, result if len(outs) > 1 else [result], strict=False)
        written = tuple(kwargs[out].resize_(each.shape).copy_(each) for out, each in pairs)
        return result if not outs else written if len(outs) > 1 else written[0]

    return kernel
