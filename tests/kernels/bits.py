"""Helpers for tests that compare bits."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import torch

import samebits

HERE = Path(__file__).parent
GRAD_MODES = (contextlib.nullcontext, torch.no_grad, torch.inference_mode)
#: Stock's error falls with the number of its accumulators. The bound of 2 is promised against its AVX2 kernels.
ERROR_FACTOR = 2 if torch.backends.cpu.get_cpu_capability() == "AVX2" else 6
INTEGERS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


def same(a, b):
    if isinstance(a, list | tuple):
        return all(same(x, y) for x, y in zip(a, b, strict=True))
    kind = INTEGERS[a.element_size()]
    return a.dtype == b.dtype and torch.equal(a.detach().view(kind), b.detach().view(kind))


def restrided(x):
    """The same values, with the dimensions reversed in memory, gaps between them, and an odd address."""
    return x.new_zeros(*x.shape[::-1], 2)[..., 1].permute(list(range(x.dim()))[::-1]).copy_(x.detach())


def transposed(x):
    """The same values, with the last two dimensions swapped in memory."""
    return x.mT.contiguous().mT if x.dim() > 1 else x


def with_gradients(function, *inputs):
    """The output, and the gradient of each float input for slopes that every dtype holds exactly."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    out = function(*inputs)
    slopes = ((torch.arange(out.numel()) * 7919 % 61 - 30) / 16).to(out).view(out.shape)
    return [out.detach(), *torch.autograd.grad(out, [x for x in inputs if x.requires_grad], slopes)]


def check_op(function, *inputs, wide_tolerance=1e-14):
    """Forward and backward: as accurate as stock, and the same bits for any threads, layout and grad mode."""
    exact = with_gradients(function, *(x.double() if x.is_floating_point() else x for x in inputs))
    stock = with_gradients(function, *inputs)
    with samebits.portable():
        ours = with_gradients(function, *inputs)
        for threads, layout in ((2, transposed), (3, restrided), (4, torch.clone)):
            torch.set_num_threads(threads)
            assert same(with_gradients(function, *map(layout, inputs)), ours), f"{threads} threads, {layout.__name__}"
        for mode in GRAD_MODES:
            with mode():
                assert same(function(*inputs), ours[0]), mode
    for number, (a, b, wide) in enumerate(zip(ours, stock, exact, strict=True)):
        error, stock_error, size = (x.double().square().mean().sqrt().item() for x in (a - wide, b - wide, wide))
        rounding = size * (
            wide_tolerance if a.dtype is torch.float64 else torch.finfo(a.dtype).eps / (4 if a.numel() > 30 else 1)
        )
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert error <= max(ERROR_FACTOR * stock_error, rounding), f"result {number}: {error}, stock {stock_error}"


def run_python(*arguments, before=(sys.executable,), **environment):
    command, environment = [*before, *map(str, arguments)], {**os.environ, "OMP_WAIT_POLICY": "passive", **environment}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=3000)
    assert done.returncode == 0, done.stderr[-3000:]
    return done
