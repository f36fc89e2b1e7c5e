"""The elementary functions, in units in the last place."""

import math

import mpmath
import numpy as np
import pytest
import torch
from bits import same

import samebits
from samebits.kernels import ops, table
from samebits.kernels.backend import converted

UNARY = "exp log tanh erf sin cos sqrt sigmoid rsqrt exp2 expm1 log2 log10 log1p tan asin acos atan".split()
UNARY += "sinh cosh asinh acosh atanh erfc erfinv".split()
SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 1e-45, -1e-45, 3.4e38, -3.4e38]


def ulps(found, exact):
    """The greatest error of float32 values. NaNs, and the signs of zeros and infinities, must be right."""
    found, exact = found.numpy(), exact.numpy()
    with np.errstate(all="ignore"):
        rounded = exact.astype(np.float32)
        unequal = (found.view(np.int32) != rounded.view(np.int32)) & ~(np.isnan(found) & np.isnan(exact))
        found, exact, rounded = found[unequal], exact[unequal], rounded[unequal]
        if not (np.isfinite(exact) & (exact != 0) & ~np.isnan(found)).all():
            return math.inf
        unit = np.ldexp(1.0, np.clip(np.frexp(exact)[1], -125, 128) - 24)
        return float((np.abs(np.clip(found.astype(float), -(2.0**128), 2.0**128) - exact) / unit).max(initial=0.5))


def error_of(function, *inputs):
    exact = function(*(x.double() for x in inputs))
    with samebits.portable():
        return ulps(function(*inputs), exact)


def floats(start, stop, step=1):
    return torch.from_numpy(np.arange(start, stop, step, dtype=np.uint32).view(np.float32))


@pytest.mark.parametrize("name", UNARY)
def test_within_two_ulp_on_a_sample(name):
    assert error_of(getattr(torch, name), torch.cat([floats(0, 2**32 - 1, 8191), torch.tensor(SPECIAL)])) <= 2


@pytest.mark.every_float
@pytest.mark.parametrize("name", UNARY)
def test_within_two_ulp_on_every_float32(name):
    ops.load()
    ours, stock = table.ENTRIES[name].function, getattr(torch, name)  # Entering `portable()` each time would be slow.
    pieces = (floats(start, start + 2**15) for start in range(0, 2**32, 2**15))
    worst = max(ulps(ours(x), stock(x.double())) for x in pieces)
    print(f"{name}: {worst:.2f} ULP")
    assert worst <= 2


@pytest.mark.parametrize("name", ["pow", "atan2", "hypot"])
def test_functions_of_two_arguments(name):
    special = torch.cartesian_prod(torch.tensor(SPECIAL), torch.tensor(SPECIAL))
    a = floats(0, 2**32 - 1, 16381)
    moderate = torch.randn(len(a)) * 60 / a.abs().log2()
    for x, y in (special.T, (a, a[torch.randperm(len(a))]), (a, moderate), (a, moderate.round())):
        assert error_of(getattr(torch, name), x.contiguous(), y.contiguous()) <= 2


@pytest.mark.parametrize("exponent", [2, 3, -1, -2, 0.5, -0.5, 1.7, 0])
def test_constant_powers(exponent):
    assert error_of(lambda x: x**exponent, floats(0, 2**32 - 1, 16381)) <= 2


@pytest.mark.parametrize("name", UNARY)
def test_float64(portable, name):
    references = {"rsqrt": lambda x: 1 / mpmath.sqrt(x), "exp2": lambda x: 2**x, "log2": lambda x: mpmath.log(x, 2)}
    reference = references.get(name) or getattr(mpmath, name)
    rng = np.random.default_rng(0)
    x = np.concatenate(
        [rng.uniform(-1, 1, 60), rng.normal(0, 8, 60), rng.normal(0, 300, 20), 10 ** rng.uniform(-300, 0, 10)]
    )
    if name in ("sin", "cos", "tan", "log", "asinh", "atan"):
        x = np.concatenate([x, 10 ** rng.uniform(0, 308, 60), [6381956970095103 * 2.0**797, math.pi, 2.0**30]])
    found, checked = getattr(torch, name)(torch.from_numpy(x)), 0
    with mpmath.workprec(1200 if name in ("sin", "cos", "tan") else 100):
        for given, value in zip(x.tolist(), found.tolist(), strict=True):
            exact = mpmath.nan if name == "erfinv" and abs(given) > 1 else reference(mpmath.mpf(given))
            if isinstance(exact, mpmath.mpc) or mpmath.isnan(exact):
                assert math.isnan(value)
            elif math.isinf(float(exact)):
                assert value == float(exact)
            else:
                assert abs(value - exact) <= 4 * math.ulp(float(exact)), given
                checked += 1
    assert checked > 20


def test_results_that_are_whole_numbers_are_exact(portable):
    for dtype in (torch.float32, torch.float64):
        k = torch.arange(11, dtype=dtype)
        assert (10**k).tolist() == [10**n for n in range(11)]
        assert same((10**k).log10(), k)
        assert same(k.exp2().log2(), k)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_conversions_of_16_bit_floats(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    middles = (every[:-1].double() + every[1:].double()).float() / 2
    wide = torch.cat(
        [middles, middles.nextafter(middles * 2), middles.nextafter(middles / 2), floats(0, 2**32 - 1, 8191)]
    )
    wide = torch.cat([wide, torch.tensor([65519.99, 65520])])
    for x, target in ((every, torch.float32), (wide, dtype)):
        assert same(converted(x, target)[~x.isnan()], x.to(target)[~x.isnan()])
        assert converted(x, target)[x.isnan()].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("function", [torch.sqrt, torch.rsqrt, torch.log, torch.acosh, lambda x: (x * 0) / (x * 0)])
def test_there_is_only_one_nan(function, dtype):
    with samebits.portable():
        found = function(torch.full((37,), -1.0, dtype=dtype))
    assert torch.equal(found.view(torch.uint8), torch.full_like(found, math.nan).view(torch.uint8))
