"""The factorisations that initialisers and distributions need, column by column in float64. They are not fast."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from samebits.kernels.backend import converted
from samebits.kernels.operands import broadcast_shape
from samebits.kernels.ops.arguments import same_float
from samebits.kernels.table import decomposed


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.float64, memory_format=torch.contiguous_format, copy=True)


def _is_square(x: Tensor) -> bool:
    """If not, the stock kernel raises."""
    return x.dim() >= 2 and x.shape[-1] == x.shape[-2]


@decomposed("linalg_qr")
def qr(x: Tensor, mode: str = "reduced") -> Any:
    """Householder's method, with LAPACK's signs."""
    same_float(x)
    if x.dim() < 2 or mode not in ("reduced", "complete", "r"):
        return NotImplemented
    r, (rows, columns), reflections = _wide(x), x.shape[-2:], []
    for j in range(min(rows - 1, columns)):
        v = r[..., j:, j : j + 1].clone()
        needed = (v[..., 1:, :] != 0).any(-2, keepdim=True)
        v[..., :1, :] += v.norm(dim=-2, keepdim=True).copysign(v[..., :1, :])
        scaled = (2 * v / (v.mT @ v)).where(needed, 0)
        r[..., j:, j:].addcmul_(scaled, v.mT @ r[..., j:, j:], value=-1)
        reflections.append((v, scaled))
    kept = rows if mode == "complete" else min(rows, columns)
    q = _wide(torch.eye(rows, kept, device=x.device).expand(*x.shape[:-2], rows, kept))
    for j, (v, scaled) in reversed(list(enumerate(reflections))):
        q[..., j:, j:].addcmul_(scaled, v.mT @ q[..., j:, j:], value=-1)
    return x.new_empty(0) if mode == "r" else converted(q, x.dtype), converted(r[..., :kept, :].triu(), x.dtype)


@decomposed("linalg_cholesky_ex")
def cholesky(x: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
    same_float(x)
    if not _is_square(x):
        return NotImplemented
    low, failed = _wide(x.mT if upper else x).tril_(), x.new_zeros(x.shape[:-2], dtype=torch.int32)
    for j in range(x.shape[-1]):
        column = low[..., j:, j : j + 1] - low[..., j:, :j] @ low[..., j : j + 1, :j].mT
        failed = failed.where((failed != 0) | (column[..., 0, 0] > 0), j + 1)
        low[..., j:, j : j + 1] = column / column[..., :1, :].sqrt()
    if check_errors and failed.any():
        raise torch.linalg.LinAlgError("linalg.cholesky_ex: the input is not positive-definite")  # type: ignore[attr-defined]
    return converted(low.mT if upper else low, x.dtype), failed


@decomposed("linalg_solve_triangular")
def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Any:
    same_float(a, b)
    if not _is_square(a) or b.dim() < 2 or a.shape[-1] != b.shape[-2 if left else -1]:
        return NotImplemented
    if not left:
        return solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT.contiguous()
    wide, x = a.double(), _wide(b.expand(*broadcast_shape(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]))
    for i in range(a.shape[-1])[:: -1 if upper else 1]:
        row, known = slice(i, i + 1), slice(i + 1, None) if upper else slice(i)
        rest = x[..., row, :] - wide[..., row, known] @ x[..., known, :]
        x[..., row, :] = rest if unitriangular else rest / wide[..., row, row]
    return converted(x, b.dtype)
