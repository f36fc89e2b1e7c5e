"""`samebits.exact`, against `fractions`."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from bits import INTEGERS, same

import samebits
from samebits import exact

DTYPES = pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str)


def rounded(total, dtype):
    """To nearest, ties to even."""
    info, size = torch.finfo(dtype), abs(total)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    leading = Fraction(2) ** (exponent if size >= Fraction(2) ** exponent else exponent - 1)
    unit = max(leading, Fraction(info.tiny)) * Fraction(info.eps)
    result = round(total / unit) * unit
    return float(result) if abs(result) <= info.max else math.inf if total > 0 else -math.inf


def samples(dtype):
    """Ordinary terms, terms of every size, terms that cancel, tiny ones, and sums that lie on or next to a tie."""
    rng, info = np.random.default_rng(0), torch.finfo(dtype)
    for count in (0, 1, 2, 31, 32, 100, 1024, 3001):
        anything = torch.from_numpy(rng.integers(-(2**63), 2**63, count)).to(INTEGERS[dtype.itemsize]).view(dtype)
        anything, ordinary = anything.nan_to_num(0, 0, 0), torch.randn(count, dtype=torch.float64).to(dtype)
        yield from (ordinary, anything, ordinary * info.tiny, torch.cat([anything, ordinary[:3], -anything]))
        yield ordinary * torch.from_numpy(2.0 ** rng.integers(-100, 10, count)).to(dtype)
        for odd in (0, info.eps):
            for nudge in (0, 1, -1):
                tie = torch.tensor([1 + odd, info.eps / 2, nudge * info.tiny * info.eps], dtype=dtype)
                yield torch.cat([ordinary, tie, -ordinary])


@DTYPES
def test_sum(dtype):
    for x in samples(dtype):
        assert exact.sum(x).item() == rounded(sum(map(Fraction, x.tolist()), Fraction(0)), dtype)


@DTYPES
def test_dot(dtype):
    for x in samples(dtype):
        for y in (x.flip(0), torch.ones_like(x), torch.randn(len(x)).to(dtype)):
            products = (Fraction(a) * Fraction(b) for a, b in zip(x.tolist(), y.tolist(), strict=True))
            assert exact.dot(x, y).item() == rounded(sum(products, Fraction(0)), dtype)


@DTYPES
def test_index_add(dtype):
    x, index = torch.randn(2, 7, 3).to(dtype), torch.randint(6, (200,))
    source = (torch.randn(2, 200, 3) * 2.0 ** torch.randint(-9, 9, (2, 200, 3))).to(dtype)
    found = exact.index_add(x, 1, index, source)
    for a, place, b in np.ndindex(2, 7, 3):
        terms = [x[a, place, b].item(), *source[a, index == place, b].tolist()]
        assert found[a, place, b].item() == rounded(sum(map(Fraction, terms)), dtype)


def test_no_order_and_no_thread_count_matters():
    x = torch.randn(300_000, dtype=torch.float64) * 2.0 ** torch.randint(-40, 40, (300_000,))
    shuffled = [x[torch.randperm(len(x))] for _ in range(4)]
    assert len({each.sum().item() for each in shuffled}) > 1
    for threads, each in enumerate(shuffled, 1):
        torch.set_num_threads(threads)
        assert exact.sum(each).item() == math.fsum(x.tolist())
    with samebits.portable():
        assert exact.sum(x).item() == math.fsum(x.tolist())


@pytest.mark.parametrize("count", [3, 5000])
@pytest.mark.parametrize(
    "terms", [[math.inf], [-math.inf, -math.inf], [math.inf, -math.inf], [math.nan], [math.nan, 1e30]]
)
def test_infinities_and_nans(terms, count):
    for dtype in (torch.float32, torch.float64):
        x = torch.cat([torch.ones(count), torch.tensor(terms), torch.ones(count)]).to(dtype)
        for found in (exact.sum(x), exact.dot(x, torch.ones_like(x))):
            torch.testing.assert_close(found, x.sum(), equal_nan=True)


@pytest.mark.parametrize("dim", [None, 0, -1, (0, 2), ()])
@pytest.mark.parametrize("keepdim", [False, True])
def test_dimensions_are_like_torchs(dim, keepdim):
    for x in (torch.randint(99, (3, 4, 5)).float().permute(2, 0, 1), torch.zeros(2, 0, 3)):
        assert same(exact.sum(x, dim, keepdim), torch.sum(x, dim, keepdim))


def test_gradients():
    a, b, c = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 4), (3, 5), (4,)))
    index = torch.tensor([0, 3, 3, 1, 0])
    assert torch.autograd.gradcheck(
        lambda a, b, c: (exact.sum(a, 0), exact.dot(a[0], c), exact.index_add(a, 1, index, b)), (a, b, c)
    )


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: exact.sum([1.0]), TypeError, "must be a tensor"),
        (lambda: exact.sum(torch.arange(3)), TypeError, "int64"),
        (lambda: exact.sum(torch.ones(3, device="meta")), TypeError, "meta"),
        (lambda: exact.sum(torch.ones(3), 1), IndexError, "out of range"),
        (lambda: exact.dot(torch.ones(3), torch.ones(4)), ValueError, "one length"),
        (lambda: exact.dot(torch.ones(3), torch.ones(3).double()), TypeError, "same dtype"),
        (lambda: exact.index_add(torch.ones(3), 0, torch.tensor([3]), torch.ones(1)), IndexError, "index 3"),
        (lambda: exact.index_add(torch.ones(3), 0, torch.tensor([0]), torch.ones(2)), ValueError, "source"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()
