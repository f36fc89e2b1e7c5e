"""Which tensors are left to Triton kernels, and how those are launched. Import this only once torch is imported."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

#: With both variables, CPU tensors take the paths of CUDA tensors, in Triton's interpreter. It is for tests.
IS_INTERPRETING = os.environ.get("TRITON_INTERPRET") == os.environ.get("SAMEBITS_TRITON_ON_CPU") == "1"
HAS_CUDA_BUILD = torch.version.cuda is not None
MAY_USE_TRITON = IS_INTERPRETING or HAS_CUDA_BUILD

_OLDEST_TRITON = (3, 6)
#: No multiplication is fused with an addition unless the source says so, and denormal numbers are kept.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "sanitize_overflow": False}
_thread = threading.local()


def uses_triton(tensor: torch.Tensor) -> bool:
    if IS_INTERPRETING and tensor.is_cpu:
        return not is_really_on_the_cpu()
    return HAS_CUDA_BUILD and tensor.is_cuda


def is_really_on_the_cpu() -> bool:
    return getattr(_thread, "is_on_cpu", False)


@contextlib.contextmanager
def really_on_the_cpu() -> Iterator[None]:
    """Inside, CPU tensors get the CPU's kernels even while interpreting."""
    before, _thread.is_on_cpu = is_really_on_the_cpu(), True
    try:
        yield
    finally:
        _thread.is_on_cpu = before


def is_capturing() -> bool:
    """Work that goes into a CUDA graph does not run yet, and is replayed with the arguments that it has now."""
    return HAS_CUDA_BUILD and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@functools.cache
def why_no_triton() -> str | None:
    try:
        import triton
    except ImportError:
        return "Triton is not installed"
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        return f"it needs Triton 3.6, which comes with PyTorch 2.10, and not {triton.__version__}"
    return None


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (8, 0)


def launch(kernel: Any, device: torch.device, programs: int, *arguments: Any, **constants: Any) -> None:
    """On the current stream of that device."""
    if programs:
        with torch.cuda.device(device) if device.type == "cuda" else np.errstate(all="ignore"):
            kernel[(programs,)](*arguments, **constants, **_OPTIONS)
