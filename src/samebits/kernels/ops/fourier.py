"""Fourier transforms, in complex128, one dimension after another from the last that is named.

A length n is split into r * m, where r is its greatest factor up to 16, or else its least prime factor. Transforms of
length r are matrix products, whose results are turned and then transformed along m (Cooley and Tukey). A prime above
127 goes through a convolution whose length is a power of two (Bluestein). The scale is applied last.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.kernels.ops.complex_numbers import apply, product
from samebits.kernels.table import decomposed

_RADIX, _GREATEST_PRIME = 16, 127


def _roots(powers: Tensor, n: int) -> Tensor:
    """exp(-2 pi i powers / n). Whole quarter turns are taken out as integers, so 1 and i come out exactly."""
    powers = powers % n
    quarters = (8 * powers + n) // (2 * n)
    angle = (4 * powers - quarters * n).double() * (math.pi / 2) / n
    cosine, sine = angle.cos(), angle.sin()
    cycle = torch.stack((cosine, -sine, -cosine, sine))
    return torch.complex(*(cycle.gather(0, ((quarters + shift) % 4)[None])[0] for shift in (0, 1)))


@functools.lru_cache(maxsize=64)
def _table(rows: int, columns: int, n: int, device: torch.device) -> Tensor:
    return _roots(torch.arange(rows, device=device)[:, None] * torch.arange(columns, device=device), n)


def _radix(n: int) -> int:
    factors = (*range(_RADIX, 1, -1), *range(_RADIX + 1, math.isqrt(n) + 1))
    return next((each for each in factors if n % each == 0), n)


def _of_rows(x: Tensor) -> Tensor:
    """The forward transform of each row of a matrix."""
    (count, n), r = x.shape, _radix(x.shape[1])
    if r == n:
        return product(x, _table(n, n, n, x.device)) if n <= _GREATEST_PRIME else _by_convolution(x)
    m = n // r
    first = _of_rows(x.reshape(count, r, m).mT.reshape(count * m, r)).view(count, m, r)
    turned = apply(operator.mul, first.mT, _table(r, m, n, x.device))
    return _of_rows(turned.view(count * r, m)).view(count, r, m).mT.reshape(count, n)


def _by_convolution(x: Tensor) -> Tensor:
    n = x.shape[1]
    length, steps = 1 << (2 * n - 2).bit_length(), torch.arange(n, device=x.device)
    chirp = _roots(steps * steps, 2 * n)
    response = torch.cat((chirp, chirp.new_zeros(length - 2 * n + 1), chirp[1:].flip(0))).conj_physical()
    padded = torch.constant_pad_nd(apply(operator.mul, x, chirp), (0, length - n))
    spectrum = apply(operator.mul, _of_rows(padded), _of_rows(response[None]))
    return apply(operator.mul, _of_rows(spectrum.conj_physical())[:, :n].conj_physical(), chirp / length)


def _along(x: Tensor, dims: Sequence[int], is_forward: bool) -> Tensor:
    x = x.to(torch.complex128)
    x = x if is_forward else x.conj_physical()
    for dim in reversed(dims):
        rows = x.movedim(dim, -1)
        x = _of_rows(rows.reshape(-1, rows.shape[-1])).reshape(rows.shape).movedim(-1, dim)
    return x if is_forward else x.conj_physical()


def _scaled(x: Tensor, normalization: int, sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
    """PyTorch numbers the ways: not at all, by the root of the length, and by the length."""
    divisor = (1, math.sqrt(math.prod(sizes)), math.prod(sizes))[normalization]
    x = x / divisor if normalization else x
    return x.to(dtype, memory_format=torch.contiguous_format, copy=True)


@decomposed("_fft_c2c")
def transform(x: Tensor, dims: Sequence[int], normalization: int, is_forward: bool) -> Any:
    if not x.is_complex() or not x.numel():
        return NotImplemented
    return _scaled(_along(x, dims, is_forward), normalization, [x.shape[dim] for dim in dims], x.dtype)


@decomposed("_fft_r2c")
def of_real(x: Tensor, dims: Sequence[int], normalization: int, is_onesided: bool) -> Any:
    if not x.is_floating_point() or not x.numel():
        return NotImplemented
    *others, last = dims
    n, spectrum = x.shape[last], _along(x, [last], True)
    for at in {0, 0 if n % 2 else n // 2}:
        spectrum.imag.select(last, at).zero_()
    spectrum = _along(spectrum.narrow(last, 0, n // 2 + 1) if is_onesided else spectrum, others, True)
    return _scaled(spectrum, normalization, [x.shape[dim] for dim in dims], x.dtype.to_complex())


@decomposed("_fft_c2r")
def to_real(x: Tensor, dims: Sequence[int], normalization: int, n: int) -> Any:
    if not x.is_complex() or not x.numel():
        return NotImplemented
    *others, last = dims
    half = _along(x.narrow(last, 0, n // 2 + 1), others, False)
    whole = torch.cat((half, half.narrow(last, min(1, n - 1), (n - 1) // 2).flip(last).conj_physical()), last)
    return _scaled(_along(whole, [last], False).real, normalization, [whole.shape[d] for d in dims], x.dtype.to_real())
