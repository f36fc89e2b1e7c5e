"""QR, Cholesky and triangular systems, column by column in float64 or complex128. They are not fast."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.kernels.backend import converted
from samebits.kernels.operands import broadcast_shape
from samebits.kernels.ops.arguments import check, same_float
from samebits.kernels.table import decomposed


def wide(x: Tensor, *others: Tensor) -> Tensor:
    """A contiguous copy in the precision of these ops. The others must have its dtype."""
    check(x.is_floating_point() or x.is_complex(), f"Expected a floating point or complex tensor, but got {x.dtype}")
    same_float(*(each.real if x.is_complex() == each.is_complex() else each for each in (x, *others)))
    dtype = torch.complex128 if x.is_complex() else torch.float64
    return x.resolve_conj().to(dtype, memory_format=torch.contiguous_format, copy=True)


def narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A result in that precision. One that is real stays so."""
    x = x.resolve_conj()
    return x.to(dtype.to_complex()) if x.is_complex() else converted(x, dtype.to_real())


def is_square(x: Tensor) -> bool:
    """If not, the stock kernel raises."""
    return x.dim() >= 2 and x.shape[-1] == x.shape[-2]


def identity(like: Tensor, rows: int, columns: int) -> Tensor:
    """One for each matrix of a batch."""
    return torch.eye(rows, columns, dtype=like.dtype, device=like.device).repeat(*like.shape[:-2], 1, 1)


def power_of_two(exponent: Tensor) -> Tensor:
    """As a normal float64."""
    return ((exponent.long().clamp(-1022, 1022) + 1023) << 52).view(torch.float64)


class _Reflection(NamedTuple):
    """I - scaled @ v.mH, on the last rows. Q is the product of them all."""

    v: Tensor
    scaled: Tensor

    def apply_to(self, x: Tensor) -> None:
        x.addcmul_(self.scaled, self.v.mH @ x, value=-1)


def _reflections(r: Tensor) -> list[_Reflection]:
    """Householder's method, with LAPACK's signs. It leaves R in the upper triangle."""
    (rows, columns), found = r.shape[-2:], []
    for j in range(min(rows - (not r.is_complex()), columns)):
        column = r[..., j:, j : j + 1]
        column = column * power_of_two(-column.abs().amax(-2, True).frexp().exponent)  # Or its square might underflow.
        v = column.clone()
        needed = (v[..., 1:, :] != 0).any(-2, keepdim=True) | (v[..., :1, :] != v[..., :1, :].real)
        v[..., :1, :] += v.norm(dim=-2, keepdim=True).copysign(v[..., :1, :].real)
        if r.is_complex():
            weight = (v.mH @ column).reciprocal().where(needed, 0)
            forward, back = v * weight, v * weight.conj()
        else:
            forward = back = (2 * v / (v.mT @ v)).where(needed, 0)
        _Reflection(v, forward).apply_to(r[..., j:, j:])
        found.append(_Reflection(v, back))
    if r.is_complex():
        r.imag.diagonal(0, -2, -1).zero_()
    return found


@decomposed("linalg_qr")
def qr(x: Tensor, mode: str = "reduced") -> Any:
    r = wide(x)
    if x.dim() < 2 or mode not in ("reduced", "complete", "r"):
        return NotImplemented
    rows, columns = x.shape[-2:]
    kept = rows if mode == "complete" else min(rows, columns)
    q = identity(r, rows, kept)
    for j, reflection in reversed(list(enumerate(_reflections(r)))):
        reflection.apply_to(q[..., j:, j:])
    return x.new_empty(0) if mode == "r" else narrow(q, x.dtype), narrow(r[..., :kept, :].triu(), x.dtype)


@decomposed("geqrf")
def packed_qr(x: Tensor) -> Any:
    if x.dim() < 2:
        return NotImplemented
    r = wide(x)
    factors = r.new_zeros((*x.shape[:-2], min(x.shape[-2:])))
    for j, (v, scaled) in enumerate(_reflections(r)):
        head = v[..., :1, :]
        r[..., j + 1 :, j : j + 1] = (v[..., 1:, :] / head).where(head != 0, 0)
        factors[..., j] = scaled[..., 0, 0] * head[..., 0, 0].conj()
    return narrow(r, x.dtype), narrow(factors, x.dtype)


def _times_q(packed: Tensor, factors: Tensor, x: Tensor, adjoint: bool) -> Tensor:
    """In place, by the Q that `geqrf` describes."""
    vectors, factors = wide(packed, factors).tril_(-1), wide(factors)
    vectors.diagonal(0, -2, -1).fill_(1)
    for j in range(factors.shape[-1])[:: 1 if adjoint else -1]:
        v, factor = vectors[..., j:, j : j + 1], factors[..., j, None, None]
        _Reflection(v, v * (factor.conj() if adjoint else factor)).apply_to(x[..., j:, :])
    return x


def _are_reflections(packed: Tensor, factors: Tensor) -> bool:
    return packed.dim() >= 2 and packed.shape[:-2] == factors.shape[:-1] and factors.shape[-1] <= min(packed.shape[-2:])


@decomposed("linalg_householder_product")
def householder_product(packed: Tensor, factors: Tensor) -> Any:
    if not _are_reflections(packed, factors) or packed.shape[-2] < packed.shape[-1]:
        return NotImplemented
    return narrow(_times_q(packed, factors, identity(wide(packed), *packed.shape[-2:]), False), packed.dtype)


@decomposed("ormqr")
def ormqr(packed: Tensor, factors: Tensor, x: Tensor, left: bool = True, transpose: bool = False) -> Any:
    if not _are_reflections(packed, factors) or x.dim() < 2 or (x if left else x.mT).shape[:-1] != packed.shape[:-1]:
        return NotImplemented
    result = _times_q(packed, factors, wide(x if left else x.mH, packed), transpose == left)
    return narrow(result if left else result.mH, x.dtype)


@decomposed("linalg_cholesky_ex")
def cholesky(x: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
    if not is_square(x):
        return NotImplemented
    low, failed = wide(x.mH if upper else x).tril_(), x.new_zeros(x.shape[:-2], dtype=torch.int32)
    for j in range(x.shape[-1]):
        column = low[..., j:, j : j + 1] - low[..., j:, :j] @ low[..., j : j + 1, :j].mH
        column[..., :1, :] = column[..., :1, :].real.clone()
        failed = failed.where((failed != 0) | (column[..., 0, 0].real > 0), j + 1)
        low[..., j:, j : j + 1] = column / column[..., :1, :].real.sqrt()
    if check_errors and failed.any():
        raise torch.linalg.LinAlgError("linalg.cholesky_ex: the input is not positive-definite")  # type: ignore[attr-defined]
    return narrow(low.mH if upper else low, x.dtype), failed


decomposed("cholesky")(lambda x, upper=False: torch.linalg.cholesky(x, upper=upper))


@decomposed("linalg_solve_triangular")
def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Any:
    matrix = wide(a, b)
    if not is_square(a) or b.dim() < 2 or a.shape[-1] != b.shape[-2 if left else -1]:
        return NotImplemented
    if not left:
        return solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT.contiguous()
    x = wide(b.expand(*broadcast_shape(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]))
    for i in range(a.shape[-1])[:: -1 if upper else 1]:
        row, known = slice(i, i + 1), slice(i + 1, None) if upper else slice(i)
        rest = x[..., row, :] - matrix[..., row, known] @ x[..., known, :]
        x[..., row, :] = rest if unitriangular else rest / matrix[..., row, row]
    return narrow(x, b.dtype)


@decomposed("triangular_solve")
def triangular_solve(b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unit: bool = False) -> Any:
    check(is_square(a), f"triangular_solve: A must be batches of square matrices, but has the size {list(a.shape)}")
    x = torch.linalg.solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unit)
    return x, a.expand(*x.shape[:-2], *a.shape[-2:]).clone()


@decomposed("cholesky_solve", "_cholesky_solve_helper")
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    check(is_square(factor), f"A must be batches of square matrices, but has the size {list(factor.shape)}")
    low = wide(factor.mH if upper else factor, b)
    halfway = torch.linalg.solve_triangular(low, wide(b), upper=False)
    return narrow(solve_triangular(low.mH, halfway, upper=True), b.dtype)


@decomposed("cholesky_inverse")
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Any:
    if not is_square(factor):
        return NotImplemented
    if (factor.diagonal(0, -2, -1) == 0).any():
        raise torch.linalg.LinAlgError("cholesky_inverse: the input matrix is singular")  # type: ignore[attr-defined]
    low = wide(factor.mH if upper else factor)
    inverse = solve_triangular(low, identity(low, *low.shape[-2:]), upper=False)
    return narrow(inverse.mH @ inverse, factor.dtype)
