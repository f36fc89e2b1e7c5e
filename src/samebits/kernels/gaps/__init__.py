"""Deterministic versions of the CUDA ops that only raise under `torch.use_deterministic_algorithms(True)`.

They are composed of ops that PyTorch does run deterministically, and need no compiler. While that switch is off, they
leave the work to PyTorch's kernels.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from samebits import devices, torch_internals
from samebits.kernels.gaps import counting, ctc, grid_sampling, pooling, resizing

Kernel = Callable[..., Any]

#: By the name of the op. Each returns `NotImplemented` for arguments on which PyTorch's kernel is deterministic.
KERNELS: dict[str, Kernel] = resizing.KERNELS | pooling.KERNELS | grid_sampling.KERNELS | counting.KERNELS | ctc.KERNELS

_lock = threading.Lock()
_overrides = torch_internals.Overrides()
_holders: list[str] = []
_for_good = contextlib.ExitStack()


@contextlib.contextmanager
def filled(key: str | None = None) -> Iterator[None]:
    """On a CUDA build. Tests give the key "CPU"."""
    key = key or ("CUDA" if devices.HAS_CUDA_BUILD else "")
    with _lock:
        if key and key not in _holders:
            _install(key)
        _holders.append(key)
    try:
        yield
    finally:
        with _lock:
            _holders.remove(key)
            if not any(_holders):
                _overrides.reset()


@functools.cache
def fill_for_good() -> None:
    import atexit

    _for_good.enter_context(filled())
    atexit.register(_for_good.close)


def _install(key: str) -> None:
    for name in torch_internals.ops_with_kernel(key):
        namespace, _, base = name.partition(".")[0].partition("::")
        if namespace == "aten" and base in KERNELS:
            _add(name, key, KERNELS[base])


def _add(name: str, key: str, function: Kernel) -> None:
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

    _overrides.add([(name, key, kernel)])
