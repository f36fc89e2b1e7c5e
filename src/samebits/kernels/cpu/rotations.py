"""The two iterations by plane rotations, in float64: towards orthogonal rows, and towards a triangular matrix.

Both take matrices whose entries are at most 1 in size.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from samebits.kernels.cpu.launch import Job, kernel
from samebits.kernels.cpu.sums import fold
from samebits.kernels.cpu.target import width_of
from samebits.kernels.lang.control import Span, Variable, as_long_as, branches, loop, spans, subroutine, when
from samebits.kernels.lang.memory import Pointer
from samebits.kernels.lang.values import Value, at_least, at_most, copysign, fma, sqrt, where
from samebits.kernels.maths import complex_numbers
from samebits.kernels.maths.complex_numbers import Complex, chosen
from samebits.kernels.maths.exponential import hypot

_EPSILON, _NEGLIGIBLE = 2.0**-52, 2.0**-200
_MOST_SWEEPS, _MOST_STEPS = 60, 300


@kernel
def _round(job: Job, planes: int) -> None:
    """One round of a tournament in which every row meets every other. A task is one meeting."""
    data, changed = job.pointers(torch.float64, torch.int64)
    turn, count, length, stride, pairs = job.integers(5)
    tolerance, ring = job.real(), 2 * pairs - 1
    for task in job.tasks():
        matrix, pair = data + task // pairs * (planes * count * stride), task % pairs
        one, other = (turn + pair) % ring, where(pair == 0, ring, (turn + ring - pair) % ring)
        with when(other < count):
            p, q = (
                [matrix + (plane * count + row) * stride for plane in range(planes)]
                for row in (at_most(one, other), at_least(one, other))
            )

            def dot(a: list[Pointer], b: list[Pointer], sign: int = 1) -> Value:
                def term(span: Span) -> Value:
                    first = a[0][span] * b[0][span]
                    return fma(a[1][span] * sign, b[1][span], first) if planes == 2 else first

                return fold(length, term)

            alpha, beta, overlap = dot(p, p), dot(q, q), dot(p, q)
            phase = Complex(overlap, dot(p, q[::-1], -1) if planes == 2 else overlap.like(0))
            size = abs(phase)
            with when((size > tolerance * sqrt(alpha * beta)) & (at_most(alpha, beta) > _NEGLIGIBLE)):
                changed[0] = 1
                zeta = (beta - alpha) / (2 * size)
                tangent = copysign(1, zeta) / (abs(zeta) + hypot(zeta, zeta.like(1)))
                cosine = 1 / sqrt(fma(tangent, tangent, 1))
                sine = Complex(phase.re / size, phase.im / size) * (tangent * cosine)
                less = tangent * cosine * (tangent * cosine) / (1 + cosine)  # 1 - cosine, which keeps the lengths.
                for span in spans(stride, width_of(torch.float64)):
                    if planes == 1:
                        x, y = p[0][span], q[0][span]
                        p[0][span], q[0][span] = x - fma(less, x, sine.re * y), y - fma(less, y, -sine.re * x)
                    else:
                        u, v = (Complex(row[0][span], row[1][span]) for row in (p, q))
                        for row, new in ((p, u - (u * less + v * sine.conj())), (q, v - (v * less - u * sine))):
                            row[0][span], row[1][span] = new.re, new.im


def orthogonalise(rows: Tensor, length: int) -> None:
    """Jacobi's one-sided method, in place, on a contiguous tensor of shape (batch, real and imaginary, rows, stride).

    The first `length` entries of the rows become orthogonal, and the others are rotated along. Sweeps go on until one
    rotates nothing, so that a matrix does not depend on the others of its batch.
    """
    (batch, planes, count, stride), changed = rows.shape, rows.new_ones(1, dtype=torch.int64)
    pairs, tolerance, code = (count + 1) // 2, _EPSILON * math.sqrt(length), _round(planes)
    for _ in range(_MOST_SWEEPS):
        changed.zero_()
        for turn in range(2 * pairs - 1):
            code(batch * pairs, rows.numel(), rows, changed, turn, count, length, stride, pairs, tolerance)
        if not changed:
            break


class _Matrix:
    """Complex entries, in rows of `n`."""

    def __init__(self, data: Pointer, n: Value) -> None:
        self._data, self._n = data, n

    def __getitem__(self, place: tuple[Value, Value]) -> Complex:
        entry = self._data + 2 * (place[0] * self._n + place[1])
        return Complex(entry[0], entry[1])

    def __setitem__(self, place: tuple[Value, Value], value: Complex) -> None:
        entry = self._data + 2 * (place[0] * self._n + place[1])
        entry[0], entry[1] = value.re, value.im


@subroutine
def _rotate(data: Pointer, n: Value, i: Value, k: Value, *parts: Value) -> None:
    """By the rotation of rows i and k that takes the two complex numbers to a real one and zero."""
    matrix, x, y = _Matrix(data, n), Complex(*parts[:2]), Complex(*parts[2:])
    with when(abs(y) != 0):
        size = hypot(abs(x), abs(y))
        c, s = (Complex(each.re / size, each.im / size) for each in (x, y))
        for j in loop(0, n):
            u, v = matrix[i, j], matrix[k, j]
            matrix[i, j], matrix[k, j] = c.conj() * u + s.conj() * v, c * v - s * u
        for j in loop(0, 2 * n):
            u, v = matrix[j, i], matrix[j, k]
            matrix[j, i], matrix[j, k] = c * u + s * v, c.conj() * v - s.conj() * u


def _shift(h: _Matrix, last: Value, steps: Value) -> Complex:
    """Wilkinson's: that eigenvalue of the last two rows which is nearer to their last entry. Every tenth is another."""
    corner, product = h[last, last], h[last - 1, last] * h[last, last - 1]
    half = (h[last - 1, last - 1] - corner) * 0.5
    root = complex_numbers.sqrt(half * half + product)
    divisor = chosen((half.conj() * root).re < 0, half - root, half + root)
    usual, unusual = corner - product / divisor, corner + Complex(*[0.75 * abs(h[last, last - 1])] * 2)
    return chosen(steps % 10 == 0, unusual, chosen(abs(divisor) == 0, corner, usual))


@kernel
def _schur(job: Job) -> None:
    matrices, failed = job.pointers(torch.float64, torch.int64)
    [n] = job.integers(1)
    for task in job.tasks():
        data = matrices + task * (4 * n * n)
        h = _Matrix(data, n)

        def annul(i: Value, k: Value, column: Value) -> None:
            x, y = h[i, column], h[k, column]
            _rotate(data, n, i, k, x.re, x.im, y.re, y.im)
            h[k, column] = y.like(0)

        def is_coupled(row: Value) -> Value:
            above = at_least(row - 1, 0)
            limit = at_least(_EPSILON * (abs(h[row, row]) + abs(h[above, above])), _NEGLIGIBLE)
            return (row > 0) & (abs(h[row, above]) > limit)

        for j in loop(0, n - 2):
            for k in loop(j + 2, n):
                annul(j + 1, k, j)
        end, steps = Variable(n - 1), Variable(0)
        with as_long_as(lambda: (end.get() > 0) & (steps.get() < _MOST_STEPS)):
            start = Variable(end.get())
            with as_long_as(lambda: is_coupled(start.get())):
                start.add(-1)
            first, last = start.get(), end.get()
            with when(first > 0):
                h[first, first - 1] = h[first, first].like(0)
            for is_found in branches(first == last):
                steps.set(0 if is_found else steps.get() + 1)
                if is_found:
                    end.add(-1)
                    continue
                x, y = h[first, first] - _shift(h, last, steps.get()), h[first + 1, first]
                _rotate(data, n, first, first + 1, x.re, x.im, y.re, y.im)
                for k in loop(first + 1, last):
                    annul(k, k + 1, k - 1)
        with when(end.get() > 0):
            failed[0] = 1


def triangularise(stacked: Tensor) -> bool:
    """The QR algorithm with single complex shifts, in place, and whether it converged.

    The tensor is contiguous complex128 of shape (batch, 2n, n). Each matrix A stands above the identity, and they
    become the triangular T and the unitary Z of A = Z T Z^H.
    """
    (batch, _, n), failed = stacked.shape, stacked.new_zeros(1, dtype=torch.int64)
    _schur()(batch, stacked.numel() * n, stacked, failed, n)
    return not failed
