"""Singular values, eigenvalues and what rests on them, in float64 or complex128. The iterations run on the CPU.

Singular values descend, the eigenvalues of `eigh` ascend, and those of `eig` descend by their real and then their
imaginary part. Equal ones keep the order in which the iteration leaves them. In each eigenvector and right singular
vector, the first entry of greatest size is real and positive.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from samebits.kernels.cpu import rotations
from samebits.kernels.operands import broadcast_shape
from samebits.kernels.ops.elimination import are_vectors
from samebits.kernels.ops.linear_algebra import identity, is_square, narrow, power_of_two, qr, wide
from samebits.kernels.table import decomposed

_EPSILON = 2.0**-52
_TAYLOR_TERMS = 20


def _failure(name: str, why: str) -> Exception:
    return torch.linalg.LinAlgError(f"linalg.{name}: the algorithm failed to converge because {why}")  # type: ignore[attr-defined,no-any-return]


def _scaled(x: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """Wide matrices with entries of about 1 at most, and the power of two that each was divided by."""
    x = wide(x)
    if not x.isfinite().all():
        raise _failure(name, "the input matrix contained non-finite values")
    largest = torch.constant_pad_nd(x.abs().flatten(-2), (0, 1)).amax(-1, True)
    scale = power_of_two(largest.frexp().exponent)
    return x / scale[..., None], scale


def _orthogonal_columns(x: Tensor) -> tuple[Tensor, Tensor]:
    """x @ V, whose columns are orthogonal, and the unitary V."""
    length, count = x.shape[-2:]
    rows = torch.cat((x.mT, identity(x, count, count)), -1).cpu()
    planes = torch.stack((rows.real, rows.imag) if x.is_complex() else (rows,), -3).contiguous()
    if planes.numel():
        rotations.orthogonalise(planes.view(-1, *planes.shape[-3:]), length)
    columns = (torch.complex(*planes.unbind(-3)) if x.is_complex() else planes.squeeze(-3)).mT.to(x.device)
    return columns[..., :length, :], columns[..., length:, :]


def _phases(vectors: Tensor) -> Tensor:
    """What to multiply each column by, to follow the convention."""
    if not vectors.numel():
        return vectors.new_ones(())
    return vectors.gather(-2, vectors.abs().argmax(-2, keepdim=True)).sgn().conj()


def _in_order(vectors: Tensor, order: Tensor) -> Tensor:
    return vectors.gather(-1, order[..., None, :].expand_as(vectors))


def _singular(x: Tensor, is_full: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The wide U, S and V. The longer vectors come from a QR, which completes them where S is zero or has ended."""
    is_tall, count = x.shape[-2] >= x.shape[-1], min(x.shape[-2:])
    x, scale = _scaled(x if is_tall else x.mH, "svd")
    columns, short = _orthogonal_columns(x)
    values, order = columns.norm(dim=-2).sort(descending=True, stable=True)
    long, r = qr(_in_order(columns, order), "complete" if is_full else "reduced")
    long[..., :count] *= torch.where(r.diagonal(0, -2, -1).real < 0, -1, 1)[..., None, :]
    u, v = (long, _in_order(short, order)) if is_tall else (_in_order(short, order), long)
    phases = _phases(v)
    u[..., :count] *= phases[..., :count] if phases.dim() else phases
    return u, values * scale, v * phases


@decomposed("_linalg_svd")
def svd(x: Tensor, is_full: bool = False, with_vectors: bool = True, *, driver: str | None = None) -> Any:
    if x.dim() < 2:
        return NotImplemented
    u, values, v = _singular(x, is_full and with_vectors)
    if not with_vectors:
        return x.new_empty(0), narrow(values, x.dtype), x.new_empty(0)
    return narrow(u, x.dtype), narrow(values, x.dtype), narrow(v.mH, x.dtype)


@decomposed("_linalg_eigh")
def eigh(x: Tensor, triangle: str = "L", with_vectors: bool = True) -> Any:
    """Once shifted so that no eigenvalue is negative, the matrix has its eigenvectors for singular vectors."""
    if not is_square(x) or triangle.upper() not in ("L", "U"):
        return NotImplemented
    low, scale = _scaled((x if triangle.upper() == "L" else x.mH).tril(), "eigh")
    whole = low.tril(-1) + low.tril(-1).mH + low.diagonal(0, -2, -1).real.diag_embed()
    shift = torch.constant_pad_nd(whole.abs().sum(-1), (0, 1)).amax(-1)[..., None, None]
    _, vectors = _orthogonal_columns(whole + identity(whole, *x.shape[-2:]) * shift)
    quotients = (vectors.conj() * (whole @ vectors)).real.sum(-2) / (vectors.conj() * vectors).real.sum(-2)
    values, order = quotients.sort(stable=True)
    vectors = _in_order(vectors * _phases(vectors), order)
    return narrow(values * scale, x.dtype), narrow(vectors, x.dtype) if with_vectors else x.new_empty(0)


def _vectors_of_triangular(t: Tensor) -> Tensor:
    values, x = t.diagonal(0, -2, -1), identity(t, *t.shape[-2:])
    for i in reversed(range(t.shape[-1] - 1)):
        gaps = values[..., None, i + 1 :] - values[..., i, None, None]
        row = t[..., i : i + 1, i + 1 :] @ x[..., i + 1 :, i + 1 :] / gaps.where(gaps.abs() > _EPSILON, _EPSILON)
        x[..., i : i + 1, i + 1 :] = row
        x[..., i + 1 :] /= row.abs().clamp(min=1)  # Those of a defective matrix would overflow.
    return x


def _pair_up(values: Tensor, vectors: Tensor) -> None:
    """For a real matrix, make each eigenvalue exactly real, or exactly the conjugate of the one nearest to that."""
    free = dict(enumerate(torch.view_as_real(values).tolist()))
    while free:
        own, (x, y) = next(iter(free.items()))
        gaps = {at: (re - x) * (re - x) + (im + y) * (im + y) for at, (re, im) in free.items()}
        other = own if abs(y) < 256 * _EPSILON else min(gaps, key=gaps.__getitem__)
        for each in (values, vectors):
            each[..., other] = (each[..., own].real if other == own else each[..., own].conj()).clone()
        free = {at: value for at, value in free.items() if at not in (own, other)}


@decomposed("linalg_eig")
def eig(x: Tensor) -> Any:
    if not is_square(x):
        return NotImplemented
    n, (scaled, scale) = x.shape[-1], _scaled(x, "eig")
    stacked = torch.cat((scaled, identity(scaled, n, n)), -2).to("cpu", torch.complex128).contiguous()
    stacked = stacked.view(x.shape[:-2].numel(), 2 * n, n)
    if not rotations.triangularise(stacked):
        raise _failure("eig", "the input matrix is ill-conditioned")
    values, vectors = stacked.diagonal(0, -2, -1).clone(), stacked[:, n:] @ _vectors_of_triangular(stacked[:, :n])
    vectors = vectors * _phases(vectors)
    for each in () if x.is_complex() else zip(values, vectors, strict=True):
        _pair_up(*each)
    order = values.imag.argsort(descending=True, stable=True)
    order = order.gather(-1, values.real.gather(-1, order).argsort(descending=True, stable=True))
    vectors = _in_order(vectors / vectors.norm(dim=-2, keepdim=True), order).view(x.shape).to(x.device)
    return narrow(values.gather(-1, order).view(x.shape[:-1]).to(x.device) * scale, x.dtype), narrow(vectors, x.dtype)


@decomposed("_linalg_eigvals", "linalg_eigvals")
def eigenvalues(x: Tensor) -> Any:
    return eig(x)[0] if is_square(x) else NotImplemented


@decomposed("linalg_lstsq")
def least_squares(a: Tensor, b: Tensor, cutoff: float | None = None, *, driver: str | None = None) -> Any:
    """Always by the SVD. The driver decides only which results there are, and "gels" drops no singular value."""
    columns, driver = b[..., None] if are_vectors(a, b) else b, (driver or "gelsy").lower()
    if a.dim() < 2 or a.dim() != columns.dim() or a.shape[-2] != columns.shape[-2] or not driver.startswith("gels"):
        return NotImplemented
    a = a.expand(*broadcast_shape(a.shape[:-2], columns.shape[:-2]), *a.shape[-2:])
    (u, values, v), right = _singular(a, False), wide(columns, a)
    if cutoff is None or cutoff < 0:
        cutoff = torch.finfo(a.dtype).eps * (max(a.shape[-2:]) if cutoff is None else 1)
    kept = values > values[..., :1] * (0 if driver == "gels" else cutoff)
    if driver == "gels" and not kept.all():
        raise _failure("lstsq", "the input matrix does not have full rank")
    x = v @ (u.mH @ right / values[..., None]).where(kept[..., None], 0)
    residuals = singular = values.new_empty(0)
    if a.shape[-2] > a.shape[-1] and driver != "gelsy" and kept.all():
        residuals = (wide(a) @ x - right).abs().square().sum(-2)
    singular = values if driver in ("gelsd", "gelss") else singular
    rank = kept.new_empty(0, dtype=torch.int64) if driver == "gels" else kept.sum(-1)
    x = x if columns is b else x.squeeze(-1)
    return narrow(x, a.dtype), narrow(residuals, a.dtype), rank, narrow(singular, a.dtype)


@decomposed("linalg_matrix_exp")
def exponential(x: Tensor) -> Any:
    """Each matrix is halved until its 1-norm is below 1, put into 20 terms of Taylor's series, and squared back."""
    if not is_square(x) or not x.numel():
        return NotImplemented
    a = wide(x)
    halvings = a.abs().sum(-2, True).amax(-1, True).nan_to_num(0, 0).frexp().exponent.clamp(0, 1022)
    a, result = a * power_of_two(-halvings), (unit := identity(a, *x.shape[-2:]))
    for term in range(_TAYLOR_TERMS, 0, -1):
        result = unit + a @ result / term
    for step in range(int(halvings.max())):
        result = (result @ result).where(step < halvings, result)
    return narrow(result, x.dtype)
