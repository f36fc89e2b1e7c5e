"""Which tensors are left to Triton kernels, and how those are launched. Import this only once torch is imported."""

from __future__ import annotations

import functools
from typing import Any

import torch

HAS_CUDA_BUILD = torch.version.cuda is not None
MAY_USE_TRITON = HAS_CUDA_BUILD

_OLDEST_TRITON = (3, 6)
#: No multiplication is fused with an addition unless the source says so, and denormal numbers are kept.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "sanitize_overflow": False}


def uses_triton(tensor: torch.Tensor) -> bool:
    """Whether it lies on a CUDA device."""
    return HAS_CUDA_BUILD and tensor.is_cuda


def is_capturing() -> bool:
    """Work that goes into a CUDA graph does not run yet, and is replayed with the arguments that it has now."""
    return HAS_CUDA_BUILD and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@functools.cache
def why_no_triton() -> str | None:
    """None if Triton can be used."""
    try:
        import triton
    except ImportError:
        return "Triton is not installed"
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        return f"it needs Triton 3.6, which comes with PyTorch 2.10, and not {triton.__version__}"
    return None


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    """The compute capability, which is slow to ask for."""
    return torch.cuda.get_device_capability(device)


def launch(kernel: Any, device: torch.device, programs: int, *arguments: Any, **constants: Any) -> None:
    """On the current stream of that device."""
    if programs:
        with torch.cuda.device(device):
            kernel[(programs,)](*arguments, **constants, **_OPTIONS)
