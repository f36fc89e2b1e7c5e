"""Matrix products. Each of these ops gives an output the same bits, whatever the shapes around it.

`linear`, `matmul`, `tensordot` and `multi_dot` are ours too, because PyTorch's pick their route by shape and stride.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from samebits.kernels import backend
from samebits.kernels.backend import elementwise
from samebits.kernels.lang.memory import working_dtype
from samebits.kernels.lang.values import Value, fma, where
from samebits.kernels.operands import FLOATS, broadcast_shape
from samebits.kernels.ops.arguments import axis, check, is_integral, same_float
from samebits.kernels.relay import product
from samebits.kernels.table import composite, op

#: While it is set, `matmul` of a tensor with itself gives what autocast has made of that tensor.
only_casting = ContextVar("only_casting", default=False)


def _checked(a: Tensor, b: Tensor, dims: int, added: Tensor | None = None) -> bool:
    """False if the stock kernel should run, to multiply integers or to raise its own error."""
    left, right = a.shape, b.shape
    if not (
        len(left) == len(right) == dims and left[-1] == right[-2] and (dims == 2 or left[0] == right[0])
    ) or is_integral(a):
        return False
    same_float(a, b, added)
    return True


def _scaled_sum(total: Value, alpha: Value, added: Value, beta: Value) -> Value:
    return fma(total, alpha, where(beta == 0, 0, added * beta))


def _is_bias(added: Tensor, b: Tensor) -> bool:
    return added.dim() == 1 and added.numel() == b.shape[-1]


def _product_plus(added: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    """fma(alpha, a @ b, beta * added), which for factors of 1 is the kernel's own bias."""
    if beta == 1 and alpha == 1 and _is_bias(added, b):
        return product(a, b, added.contiguous())
    working = working_dtype(a.dtype)
    total = product(a.to(working), b.to(working))
    return elementwise(_scaled_sum, total, alpha, added.expand_as(total), beta, into=a.new_empty(total.shape))


def _products(dims: int, name: str, name_with_sum: str) -> None:
    @op(name)
    def plain(a: Tensor, b: Tensor) -> Any:
        return product(a, b) if _checked(a, b, dims) else NotImplemented

    @op(name_with_sum)
    def with_sum(added: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
        return _product_plus(added, a, b, beta, alpha) if _checked(a, b, dims, added) else NotImplemented


_products(2, "mm", "addmm")
_products(3, "bmm", "baddbmm")


def checked_product(name: str, *args: Any) -> Callable[..., Tensor] | None:
    """For an op that has just run on whole tensors: the kernel alone, for more of these forms, if it is a product."""
    if name not in ("aten::mm", "aten::bmm", "aten::addmm") or args[0].dtype not in FLOATS:
        return None
    if len(args) == 2:
        return backend.product
    is_bias = _is_bias(args[0], args[2]) and args[0].is_contiguous()
    return (lambda bias, a, b: backend.product(a, b, bias)) if is_bias else None


@op("addbmm")
def addbmm(added: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if not _checked(a, b, 3, added):
        return NotImplemented
    return _product_plus(added, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta, alpha)


@op("addmv")
def addmv(added: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if b.dim() != 1 or not _checked(a, b[:, None], 2, added):
        return NotImplemented
    return _product_plus(added.expand(len(a)), b[None], a.T, beta, alpha).resize_(len(a))


@op("dot", "vdot")
def dot(a: Tensor, b: Tensor) -> Any:
    if a.dim() != 1 or b.dim() != 1 or not _checked(a[None], b[:, None], 2):
        return NotImplemented
    return product(a[None], b[:, None]).resize_(())


def _as_rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _unflattened(rows: Tensor, shape: Sequence[int]) -> Tensor:
    """Like stock's, the result is no view as far as autograd knows, so it may be changed in place."""
    return rows if rows.shape == shape else torch.ops.aten._unsafe_view.default(rows, shape)


@composite("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dim() != 2 or not x.dim() or (bias is not None and bias.dim() > 1):
        result = matmul(x, weight.t())
        return result if bias is None else result + bias
    rows = torch.mm(_as_rows(x), weight.t()) if bias is None else torch.addmm(bias, _as_rows(x), weight.t())
    return rows if x.dim() == 2 else _unflattened(rows, (*x.shape[:-1], len(weight)))


@composite("matmul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if only_casting.get():
        return a
    if a.dim() == 2 == b.dim():
        return torch.mm(a, b)
    check(
        a.dim() and b.dim(), f"both arguments to matmul need to be at least 1D, but they are {a.dim()}D and {b.dim()}D"
    )
    left, right = a if a.dim() > 1 else a[None], b if b.dim() > 1 else b[:, None]
    batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
    if right.dim() == 2:
        result = torch.mm(_as_rows(left), right)
    else:
        left, right = (x.expand(*batch, *x.shape[-2:]).reshape(math.prod(batch), *x.shape[-2:]) for x in (left, right))
        result = torch.bmm(left, right)
    return _unflattened(result, (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ())))


@composite("tensordot")
def tensordot(a: Tensor, b: Tensor, a_dims: Sequence[int], b_dims: Sequence[int]) -> Tensor:
    check(len(a_dims) == len(b_dims), "both dimension lists should have same length")
    a_dims, b_dims = [axis(dim, a) for dim in a_dims], [axis(dim, b) for dim in b_dims]
    a_shape, b_shape = list(a.shape), list(b.shape)
    for i, j in zip(a_dims, b_dims, strict=True):
        [a_shape[i]] = [b_shape[j]] = broadcast_shape([a_shape[i]], [b_shape[j]])
    a_kept, b_kept = [i for i in range(a.dim()) if i not in a_dims], [j for j in range(b.dim()) if j not in b_dims]
    rows, columns = [a_shape[i] for i in a_kept], [b_shape[j] for j in b_kept]
    terms = math.prod(a_shape[i] for i in a_dims)
    left = a.expand(a_shape).permute(a_kept + a_dims).reshape(math.prod(rows), terms)
    right = b.expand(b_shape).permute(b_dims + b_kept).reshape(terms, math.prod(columns))
    return _unflattened(torch.mm(left, right), (*rows, *columns))


@composite("linalg_multi_dot")
def multi_dot(matrices: Sequence[Tensor]) -> Tensor:
    check(len(matrices) >= 2, f"multi_dot(): expected at least 2 tensors but got {len(matrices)}")
    return functools.reduce(matmul, matrices)
