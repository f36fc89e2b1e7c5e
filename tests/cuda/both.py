"""Running the same call through the CPU's kernels and through Triton's."""

import pytest
import torch
from bits import same, with_gradients
from simulation import on_the_cpu

import samebits

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="it needs a GPU")
needs_interpreter = pytest.mark.skipif(DEVICE == "cuda", reason="it is about the interpreter")


def moved(x):
    """With the same strides."""
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=DEVICE).copy_(x)


def results(function, inputs, backward):
    torch.manual_seed(1)
    found = with_gradients(function, *inputs) if backward else [function(*inputs)]
    return [x.cpu() for x in found]


def on_both(function, *inputs, backward=True):
    """The results and gradients from Triton, and those from the CPU."""
    with samebits.portable():
        with on_the_cpu():
            expected = results(function, inputs, backward)
        return results(function, list(map(moved, inputs)), backward), expected


def check_same(function, *inputs, backward=True):
    for number, (found, expected) in enumerate(zip(*on_both(function, *inputs, backward=backward), strict=True)):
        assert found.shape == expected.shape
        assert same(found, expected), f"result {number}: {(found != expected).sum()} of {found.numel()} differ"
