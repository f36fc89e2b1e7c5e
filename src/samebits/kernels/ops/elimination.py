"""LU and what rests on it, in float64 or complex128.

Elimination goes column by column. The pivot is the first entry of greatest size, which for a complex one is the sum
of the sizes of its parts, as in LAPACK.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from samebits.kernels.operands import broadcast_shape
from samebits.kernels.ops.arguments import check, check_range
from samebits.kernels.ops.linear_algebra import identity, is_square, narrow, solve_triangular, wide
from samebits.kernels.table import composite, decomposed


def _swap(x: Tensor, row: int, others: Tensor) -> None:
    """In each matrix, that row and the one that `others` names."""
    index = others[..., None, None].expand(*x.shape[:-2], 1, x.shape[-1])
    moved = x.gather(-2, index)
    x.scatter_(-2, index, x[..., row : row + 1, :].clone())
    x[..., row : row + 1, :] = moved


def _factors(x: Tensor, pivoting: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    """L and U in one wide matrix, the pivots, and the first pivot that is zero. Both count from 1."""
    lu, count = wide(x), min(x.shape[-2:])
    pivots = torch.arange(1, count + 1, dtype=torch.int32, device=x.device).repeat(*x.shape[:-2], 1)
    failed = pivots.new_zeros(x.shape[:-2])
    for j in range(count):
        column = lu[..., j:, j]
        if pivoting:
            best = (torch.view_as_real(column).abs().sum(-1) if x.is_complex() else column.abs()).argmax(-1) + j
            _swap(lu, j, best)
            pivots[..., j] = best + 1
        is_zero = column[..., 0] == 0
        failed = failed.where((failed != 0) | ~is_zero, j + 1)
        column[..., 1:] /= column[..., :1].masked_fill(is_zero[..., None], 1)
        lu[..., j + 1 :, j + 1 :].addcmul_(column[..., 1:, None], lu[..., j : j + 1, j + 1 :], value=-1)
    return lu, pivots, failed


def _permuted(x: Tensor, pivots: Tensor, back: bool) -> Tensor:
    """In place."""
    check_range(pivots, 1, x.shape[-2] + 1)
    for j in range(pivots.shape[-1])[:: -1 if back else 1]:
        _swap(x, j, pivots[..., j].long() - 1)
    return x


def _solved(lu: Tensor, pivots: Tensor, b: Tensor, left: bool = True, adjoint: bool = False) -> Tensor:
    if not left:
        return _solved(lu, pivots, b.mH, True, not adjoint).mH
    x = wide(b.expand(*broadcast_shape(lu.shape[:-2], b.shape[:-2]), *b.shape[-2:]))
    if adjoint:
        x = solve_triangular(lu.mH, solve_triangular(lu.mH, x, upper=False), upper=True, unitriangular=True)
        return _permuted(x, pivots, True)
    x = solve_triangular(lu, _permuted(x, pivots, False), upper=False, unitriangular=True)
    return torch.linalg.solve_triangular(lu, x, upper=True)  # type: ignore[no-any-return]


def _checked(failed: Tensor, name: str, is_asked: bool) -> Tensor:
    if is_asked:
        torch.ops.aten._linalg_check_errors(failed, f"torch.linalg.{name}", is_matrix=not failed.dim())
    return failed


@decomposed("linalg_lu_factor_ex")
def lu_factor(x: Tensor, *, pivot: bool = True, check_errors: bool = False) -> Any:
    if x.dim() < 2:
        return NotImplemented
    lu, pivots, failed = _factors(x, pivot)
    return narrow(lu, x.dtype), pivots, _checked(failed, "lu_factor_ex", check_errors)


@decomposed("lu_unpack")
def lu_unpack(lu: Tensor, pivots: Tensor, with_data: bool = True, with_pivots: bool = True) -> Any:
    if lu.dim() < 2 or (with_pivots and (pivots.dtype is not torch.int32 or pivots.shape[:-1] != lu.shape[:-2])):
        return NotImplemented
    rows, count = lu.shape[-2], min(lu.shape[-2:])
    order = _permuted(identity(lu, rows, rows), pivots, True) if with_pivots else lu.new_empty(0)
    if not with_data:
        return order, lu.new_empty(0), lu.new_empty(0)
    low = lu[..., :count].tril(-1)
    low.diagonal(0, -2, -1).fill_(1)
    return order, low, lu[..., :count, :].triu()


@decomposed("linalg_lu")
def lu(x: Tensor, *, pivot: bool = True) -> Any:
    if x.dim() < 2:
        return NotImplemented
    packed, pivots, _ = lu_factor(x, pivot=pivot)
    return lu_unpack(packed, pivots, True, pivot)


def _fit(a: Tensor, b: Tensor, left: bool) -> bool:
    return is_square(a) and b.dim() >= 2 and a.dtype is b.dtype and a.shape[-1] == b.shape[-2 if left else -1]


@decomposed("linalg_lu_solve")
def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False) -> Any:
    if not _fit(lu, b, left) or pivots.shape != lu.shape[:-1]:
        return NotImplemented
    return narrow(_solved(wide(lu), pivots, b, left, adjoint), b.dtype)


def are_vectors(a: Tensor, b: Tensor) -> bool:
    """Whether PyTorch takes the right-hand sides for those."""
    return b.dim() == 1 or b.shape == a.shape[:-1]


@decomposed("_linalg_solve_ex")
def solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    columns = b[..., None] if are_vectors(a, b) else b
    if not _fit(a, columns, left):
        return NotImplemented
    lu, pivots, failed = _factors(a)
    x = narrow(_solved(lu, pivots, columns, left), a.dtype)
    x = x if columns is b else x.squeeze(-1).clone()
    return x, narrow(lu, a.dtype), pivots, _checked(failed, "solve_ex", check_errors)


@decomposed("linalg_inv_ex")
def inverse(a: Tensor, *, check_errors: bool = False) -> Any:
    if not is_square(a):
        return NotImplemented
    lu, pivots, failed = _factors(a)
    return narrow(_solved(lu, pivots, identity(lu, *a.shape[-2:])), a.dtype), _checked(failed, "inv_ex", check_errors)


def _diagonal(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """That of U, with the sign of each exchange of rows, and the factors."""
    check(is_square(a), f"A must be batches of square matrices, but has the size {list(a.shape)}")
    lu, pivots, _ = _factors(a)
    diagonal, in_place = lu.diagonal(0, -2, -1), pivots == torch.arange(1, a.shape[-1] + 1, device=a.device)
    return diagonal.where(in_place, -diagonal), narrow(lu, a.dtype), pivots


@decomposed("_linalg_det")
def determinant(a: Tensor) -> Any:
    diagonal, *factors = _diagonal(a)
    return narrow(diagonal.prod(-1), a.dtype), *factors


@decomposed("_linalg_slogdet")
def log_determinant(a: Tensor) -> Any:
    diagonal, *factors = _diagonal(a)
    return narrow(diagonal.sgn().prod(-1), a.dtype), narrow(diagonal.abs().log().sum(-1), a.dtype), *factors


def _by_columns(a: Tensor) -> Tensor:
    """The gradients of these ops may take the factors of a contiguous matrix for those of its transpose."""
    return a.mT.contiguous().mT if a.dim() >= 2 else a


composite("linalg_det")(lambda a: torch.ops.aten._linalg_det(_by_columns(a))[0])
composite("linalg_slogdet")(lambda a: torch.ops.aten._linalg_slogdet(_by_columns(a))[:2])
composite("linalg_solve_ex")(lambda a, b, **options: torch.ops.aten._linalg_solve_ex(_by_columns(a), b, **options)[::3])
