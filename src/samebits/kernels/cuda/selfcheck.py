"""The only way to a Triton kernel. On its first use on a device, each variant must give the CPU's bits on a short
trial, and the same bits for a row alone as in a batch.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits import devices
from samebits.kernels.broadcasting import POSITION
from samebits.kernels.cuda.probes import PROBES, Samples, kinds_of
from samebits.kernels.monoids import Monoid
from samebits.kernels.offsets import TableProduct
from samebits.kernels.operands import AttentionOptions
from samebits.kernels.refusal import Unsupported

Kernel = Callable[..., Any]

_CPU = torch.device("cpu")
#: Each with the position of an operand whose dtype decides.
_ON_TENSOR_CORES = dict.fromkeys(("gemm.product", "gemm.uncut_product", "attention.forward", "attention.backward"), 0)
_ON_TENSOR_CORES |= {"gemm.go_on": 1, "gemm.continue_chains": 1}
_TOLERANCE = 4  # For those in 16 bits, in roundings of the largest result.

#: For each variant on each device, what is wrong with it, or None.
_verdicts: dict[tuple[Any, ...], str | None] = {}


@functools.cache
def triton_version(on_cpu: Kernel) -> tuple[str, Kernel]:
    """The name of a kernel of the CPU's, and the Triton kernel that stands for it."""
    module = on_cpu.__module__.rpartition(".")[2]
    return f"{module}.{on_cpu.__name__}", getattr(importlib.import_module(f"{__package__}.{module}"), on_cpu.__name__)


def variant_of(argument: Any) -> Any:
    """What of an argument decides which code runs."""
    if isinstance(argument, Tensor):
        return argument.dtype, not argument.dim()
    if isinstance(argument, AttentionOptions):
        return argument.causal, argument.dropout > 0
    if isinstance(argument, TableProduct):
        return argument.chain
    if type(argument) is tuple:
        return tuple(each.dtype for each in argument if isinstance(each, Tensor))
    return argument if callable(argument) or isinstance(argument, bool | Monoid | torch.dtype) else type(argument)


def _on(device: torch.device, argument: Any, is_written: bool = False) -> Any:
    if not isinstance(argument, Tensor) or argument.device == device:
        return argument
    if argument.is_cpu and not argument.dim() and not is_written:
        return argument.to(device)
    raise RuntimeError(f"Expected all tensors to be on the same device, but found {device} and {argument.device}")


def arguments_on(device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """With the CPU's numbers moved there. Any other tensor from elsewhere raises PyTorch's error."""
    return tuple(_on(device, each) for each in args), {key: _on(device, each, True) for key, each in kwargs.items()}


def run_checked(on_cpu: Kernel, device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the Triton version of `on_cpu`. Raises Unsupported if it has failed its check."""
    name, kernel = triton_version(on_cpu)
    args, kwargs = arguments_on(device, args, kwargs)
    key = name, device, torch.get_default_dtype(), *kwargs, *map(variant_of, (*args, *kwargs.values()))
    if name.startswith("gemm."):
        key += tuple(map(kinds_of, args))
    if key not in _verdicts:
        _verdicts[key] = _fault_of(on_cpu, device, args, kwargs)
    if fault := _verdicts[key]:
        raise Unsupported(
            f"has no portable kernel on {device}: the Triton kernel {name} failed its self-check ({fault})"
        )
    return kernel(*args, **kwargs)


def _fault_of(on_cpu: Kernel, device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    name, kernel = triton_version(on_cpu)
    if devices.capability(device) < (8, 0):
        return "it needs a compute capability of 8.0 or more"
    is_exact = name not in _ON_TENSOR_CORES or (dtype := args[_ON_TENSOR_CORES[name]].dtype).itemsize > 2
    by_position = any(each is POSITION or (isinstance(each, AttentionOptions) and each.dropout) for each in args)
    row = slice(1) if by_position else slice(-1, None)

    def trial(run: Kernel, samples: Samples) -> list[Tensor]:
        return [each.cpu() for each in PROBES[name](run, samples, *args, **kwargs)]

    expected = trial(on_cpu, Samples(_CPU, widened=not is_exact))
    try:
        whole, alone = trial(kernel, Samples(device)), trial(kernel, Samples(device, row))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton has many ways to say that it cannot compile or launch.
        return f"it could not run: {type(error).__name__}: {error}"
    if not all(map(_has_same_bits if is_exact else functools.partial(_is_close, dtype), whole, expected)):
        return "its results are not the CPU's"
    if not all(_has_same_bits(a[row], b) for a, b in zip(whole, alone, strict=True) if a.dim()):
        return "a row alone gives other bits than in a batch"
    return None


def _has_same_bits(a: Tensor, b: Tensor) -> bool:
    return a.dtype is b.dtype and torch.equal(*(x.flatten().contiguous().view(torch.uint8) for x in (a, b)))


def _is_close(dtype: torch.dtype, found: Tensor, expected: Tensor) -> bool:
    a, b = found.float().numpy(), expected.numpy()
    return bool(abs(a - b).max() <= _TOLERANCE * torch.finfo(dtype).eps * abs(b).max())
