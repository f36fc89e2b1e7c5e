"""Softmax and log-softmax."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits.kernels import backend
from samebits.kernels.backend import converted
from samebits.kernels.operands import require_float
from samebits.kernels.ops.arguments import axis, check, same_float
from samebits.kernels.table import op


def _along(dim: int, kernel: Callable[..., Tensor], logarithm: bool, *inputs: Tensor) -> Tensor:
    x = inputs[0]
    dim = axis(dim, x)
    if not x.numel():
        return torch.empty_like(x)
    if dim == x.dim() - 1:
        return kernel(*map(Tensor.contiguous, inputs), logarithm)
    rows = (torch.atleast_1d(each).movedim(dim, -1).contiguous() for each in inputs)
    return x.new_empty(x.shape).copy_(kernel(*rows, logarithm).movedim(-1, dim).reshape(x.shape))


def _both_ways(name: str, logarithm: bool) -> None:
    @op(name)
    def forward(x: Tensor, dim: int, half_to_float: bool) -> Any:
        require_float(x.dtype)
        return _along(dim, backend.softmax, logarithm, x.float() if half_to_float else x)

    @op(f"{name}_backward_data")
    def backward(grad: Tensor, y: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
        same_float(grad, y)
        check(grad.shape == y.shape, f"a gradient of size {list(grad.shape)} doesn't fit {list(y.shape)}")
        return converted(_along(dim, backend.softmax_backward, logarithm, grad, y), input_dtype)


_both_ways("_softmax", False)
_both_ways("_log_softmax", True)
