"""Refuses the collectives that add floats, whose order is the library's and changes with the ranks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from samebits import torch_internals as internals
from samebits.errors import NotPortableError
from samebits.torch_internals.distributed import REDUCING_COLLECTIVES, has_no_order


@functools.cache
def _kernel(name: str) -> Callable[..., Any]:
    """It stands before the device's kernel. Calling a replaced kernel would keep the GIL, which gloo may need."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        tensor = args[0] if isinstance(args[0], torch.Tensor) else args[0][0]
        if (tensor.is_floating_point() or tensor.is_complex()) and not has_no_order(args[REDUCING_COLLECTIVES[name]]):
            raise NotPortableError(
                f"{name.removeprefix('c10d::').strip('_')} would add floats in an order that depends on the ranks, so "
                "samebits.DataParallel refuses it\n  expert and context parallelism do that, and so does tensor "
                "parallelism outside samebits.portable(), with collectives of its own, or with an op over a sharded "
                "dimension that has no exact form; gather that tensor first"
            )
        return internals.backend_kernel(internals.op_named(name), [tensor])(*args, **kwargs)  # type: ignore[misc]

    return kernel


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Inside, such a collective raises NotPortableError on every rank that calls it."""
    overrides = internals.Overrides()
    try:
        overrides.add((name, "BackendSelect", _kernel(name)) for name in REDUCING_COLLECTIVES)
        yield
    finally:
        overrides.reset()
