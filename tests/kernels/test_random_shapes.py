"""Seeded random shapes and settings, forward and backward, against stock PyTorch in float64."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from bits import restrided, transposed, with_gradients

import samebits


def some(rng, count, low, high):
    return [rng.randint(low, high) for _ in range(count)]


def matmul(rng):
    m, k, n = (rng.choice([0, 1, 2, 4, 5, 7, 17, 49, 257, 530]) for _ in range(3))
    return torch.matmul, (*some(rng, rng.randint(0, 1), 1, 3), m, k), (k, n)


def convolution(rng):
    dims, groups = rng.randint(1, 3), rng.randint(1, 3)
    a, b = some(rng, 2, 1, 4)
    settings = {name: some(rng, dims, low, 3) for name, low in (("stride", 1), ("padding", 0), ("dilation", 1))}
    name, taps = f"conv{dims}d", some(rng, dims, 1, 3)
    weight = (groups * b, a, *taps)
    if rng.random() < 0.5:
        name, weight = f"conv_transpose{dims}d", (groups * a, b, *taps)
        settings["output_padding"] = [rng.randrange(step) for step in settings["stride"]]
    shape = (rng.randint(0, 3), groups * a, *some(rng, dims, 1, 36 // dims))
    return partial(getattr(F, name), groups=groups, **settings), shape, weight, (groups * b,)


def pooling(rng):
    settings = some(rng, 2, 1, 5), some(rng, 2, 1, 4), some(rng, 2, 0, 1), rng.random() < 0.5, rng.random() < 0.5
    divisor = rng.choice([None, 3])
    return lambda x: F.avg_pool2d(x, *settings, divisor), (2, 3, *some(rng, 2, 1, 12))


def interpolation(rng):
    mode = rng.choice(["nearest", "nearest-exact", "bilinear", "bicubic", "area"])
    settings = {"align_corners": rng.random() < 0.5, "antialias": rng.random() < 0.5} if mode.startswith("bi") else {}
    # Stock antialiasing is wrong for a width of 1: it disagrees with itself on the transposed image.
    settings |= rng.choice([{"size": some(rng, 2, 2, 30)}, {"scale_factor": rng.choice([0.5, 0.75, 1.5, 2.5, 3.0])}])
    return partial(F.interpolate, mode=mode, **settings), (2, 3, *some(rng, 2, 4, 19))


def sampling_a_grid(rng):
    modes = rng.choice(["bilinear", "bicubic"]), rng.choice(["zeros", "border", "reflection"]), rng.random() < 0.5
    return lambda x, grid: F.grid_sample(x, grid, *modes), (2, 3, *some(rng, 2, 2, 7)), (2, 3, 4, 2)


def attention(rng):
    queries, keys, depth, v_depth = (rng.choice([1, 3, 8, 17, 25, 70]) for _ in range(4))
    function = partial(F.scaled_dot_product_attention, is_causal=rng.random() < 0.5, enable_gqa=True)
    heads = rng.choice([1, 2, 4])
    return function, (2, 4, queries, depth), (2, heads, keys, depth), (2, heads, keys, v_depth)


def reduction(rng):
    shape = [rng.choice([1, 2, 15, 17, 33]) for _ in range(rng.randint(1, 4))]
    dims = rng.sample(range(len(shape)), rng.randint(1, len(shape)))
    return partial(
        rng.choice([torch.sum, torch.mean, torch.amin, torch.logsumexp]), dim=dims, keepdim=rng.random() < 0.5
    ), shape


def broadcasting(rng):
    shape = some(rng, rng.randint(0, 7), 2, 3)
    return torch.addcmul, *([rng.choice([1, size]) for size in shape[rng.randint(0, 2) :]] for _ in range(3))


@pytest.mark.parametrize(
    "make_case", [matmul, convolution, pooling, interpolation, sampling_a_grid, attention, reduction, broadcasting]
)
def test_like_stock(make_case):
    rng, cases = random.Random(0), []
    while len(cases) < 80:
        function, *shapes = make_case(rng)
        inputs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
        try:
            cases.append((function, inputs, with_gradients(function, *inputs)))
        except RuntimeError:  # The settings don't fit the shape.
            continue
    torch.set_num_threads(3)
    with samebits.portable():
        for function, inputs, expected in cases:
            found = with_gradients(function, *(rng.choice([torch.clone, transposed, restrided])(x) for x in inputs))
            print(function, [x.shape for x in inputs])
            torch.testing.assert_close(found, expected)
