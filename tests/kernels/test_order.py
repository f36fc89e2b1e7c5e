"""The kernels against docs/numerics.md, followed step by step in exact arithmetic."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from bits import same

from samebits.kernels.backend import elementwise
from samebits.kernels.broadcasting import Bits
from samebits.kernels.lang.values import F64
from samebits.kernels.maths.random import threefry


def fma(a, b, c):
    exact = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
    near = np.float32(float(exact))
    candidates = (near, np.nextafter(near, np.float32(np.inf)), np.nextafter(near, np.float32(-np.inf)))
    return min(candidates, key=lambda x: (abs(Fraction(float(x)) - exact), x.view(np.int32) & 1))


def chained(row, column):
    total = np.float32(0)
    for start in range(0, len(row), 256):
        chain = np.float32(0)
        for a, b in zip(row[start : start + 256], column[start : start + 256], strict=True):
            chain = fma(a, b, chain)
        total += chain
    return total


@pytest.mark.parametrize("rows", [1, 2, 9])
def test_matmul(portable, rows):
    x, weight, bias = torch.randn(rows, 1100), torch.randn(20, 1100), torch.randn(20)
    expected = [chained(x[-1].numpy(), weight[j].numpy()) + bias[j].numpy() for j in (0, 19)]
    assert same(torch.nn.functional.linear(x, weight, bias)[-1, [0, 19]], torch.tensor(np.array(expected)))


def folded(terms):
    if len(terms) > 4096:
        return folded([folded(terms[start : start + 4096]) for start in range(0, len(terms), 4096)])
    return float(np.cumsum([np.cumsum([0.0, *terms[first::16]])[-1] for first in range(16)])[-1])


def test_sum(portable):
    x = torch.randn(3, 9000, dtype=torch.float64)
    rows = [folded(row) for row in x.tolist()]
    assert x.sum(1).tolist() == rows
    assert x.sum().item() == folded(rows)


@pytest.mark.parametrize(
    ("key", "counter", "words"),
    [  # The known answers that Random123 publishes.
        (0, 0, (0x6B200159, 0x99BA4EFE)),
        (-1, -1, (0x1CB996FC, 0xBB002BE7)),
        (0x03707344_13198A2E, 0x85A308D3_243F6A88 - 2**64, (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry(key, counter, words):
    for which, word in enumerate(words):
        found = elementwise(
            lambda *given, i=which: threefry(*given)[i].to(F64), Bits(key), Bits(counter), dtype=torch.float64
        )
        assert int(found) % 2**32 == word
