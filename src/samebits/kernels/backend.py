"""The kernels that the ops are written in. Each goes to the back end of the device that its tensors are on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from samebits import devices
from samebits.kernels.cpu import attention as cpu_attention
from samebits.kernels.cpu import elementwise as cpu_elementwise
from samebits.kernels.cpu import gemm, resample, scatter
from samebits.kernels.cpu import norm as cpu_norm
from samebits.kernels.cpu import pick as cpu_pick
from samebits.kernels.cpu import reduce as cpu_reduce
from samebits.kernels.cpu import softmax as cpu_softmax
from samebits.kernels.monoids import ADD, Monoid
from samebits.kernels.passes import Finish, Term, as_it_is, itself
from samebits.kernels.refusal import Unsupported
from samebits.kernels.taps import Taps

Kernel = TypeVar("Kernel", bound=Callable[..., Any])


def _either(on_cpu: Kernel) -> Kernel:
    """The Triton kernel has the same name, in the module of `cuda` that has the same name."""
    if not devices.MAY_USE_TRITON:
        return on_cpu

    @functools.wraps(on_cpu)
    def kernel(*args: Any, **kwargs: Any) -> Any:
        for each in (*args, kwargs.get("into")):
            first = each[0] if type(each) is tuple and each else each
            if isinstance(first, Tensor) and devices.uses_triton(first):
                return _checking()(on_cpu, first.device, args, kwargs)
        return on_cpu(*args, **kwargs)

    return cast(Kernel, kernel)


@functools.cache
def _checking() -> Callable[..., Any]:
    if problem := devices.why_no_triton():
        raise Unsupported(f"has no portable kernel for CUDA here: {problem}")
    from samebits.kernels.cuda.selfcheck import run_checked

    return run_checked


elementwise, update = _either(cpu_elementwise.elementwise), _either(cpu_elementwise.update)
fill = _either(cpu_elementwise.fill)
product, table_product, go_on = _either(gemm.product), _either(gemm.table_product), _either(gemm.go_on)
uncut_product, continue_chains = _either(gemm.uncut_product), _either(gemm.continue_chains)
continue_in_order = _either(gemm.continue_in_order)
softmax, softmax_backward = _either(cpu_softmax.forward), _either(cpu_softmax.backward)
norm, norm_backward = _either(cpu_norm.forward), _either(cpu_norm.backward)
attention, attention_backward = _either(cpu_attention.forward), _either(cpu_attention.backward)
pick, pick_backward = _either(cpu_pick.forward), _either(cpu_pick.backward)
scan, accumulate = _either(cpu_reduce.scan), _either(scatter.accumulate)
_reduce, _resample = _either(cpu_reduce.reduce), _either(resample.along)


def converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Unlike `Tensor.to`, this rounds and writes NaN alike on every processor."""
    return x if x.dtype is dtype else elementwise(itself, x, dtype=dtype)


def reduce(
    x: Tensor, dims: Sequence[int], dtype: torch.dtype, monoid: Monoid = ADD, term: Term = itself,
    finish: Finish = as_it_is, parameter: float = 0.0, *, keepdim: bool = False,
) -> Tensor:  # fmt: skip
    """`finish(total, parameter)`, for the total of `term(x)` over `dims`, which are distinct and not negative."""
    if x.is_contiguous():
        return _reduce(x, tuple(sorted(dims)), keepdim, dtype, monoid, term, finish, parameter)
    order = sorted(range(x.dim()), key=lambda axis: -x.stride()[axis])
    axes = tuple(order.index(dim) for dim in sorted(dims))
    result = _reduce(x.permute(order).contiguous(), axes, True, dtype, monoid, term, finish, parameter)
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape) if keepdim or dim not in dims]
    result = result.permute([order.index(axis) for axis in range(x.dim())])
    return result.clone(memory_format=torch.contiguous_format).resize_(shape)


def resampled(x: Tensor, maps: Sequence[Taps]) -> Tensor:
    """One map for each of the last dimensions, applied last first. Each result is rounded to the working precision."""
    for dim, taps in reversed(list(enumerate(maps, x.dim() - len(maps)))):
        x = _resample(x, dim, taps)
    return x


def resampled_back(grad: Tensor, maps: Sequence[Taps]) -> Tensor:
    for dim, taps in enumerate(maps, grad.dim() - len(maps)):
        grad = _resample(grad, dim, taps.transposed)
    return grad
