"""The portable kernels' error against float64, as a multiple of stock's, for the ops of tests/kernels/test_ops.py."""

import sys
from pathlib import Path

import torch

import samebits

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "kernels"))
from bits import with_gradients
from test_ops import OPS, inputs_of


def ratios(name, dtype):
    """For the output and each gradient. One of a few elements, or one that stock gets exactly, says nothing."""
    torch.manual_seed(0)
    function, inputs = OPS[name][0], inputs_of(name, dtype)
    exact, stock = with_gradients(function, *(x.double() for x in inputs)), with_gradients(function, *inputs)
    with samebits.portable():
        ours = with_gradients(function, *inputs)
    for a, b, wide in zip(ours, stock, exact, strict=True):
        if wide.numel() > 30 and (b - wide).any():
            yield ((a - wide).norm() / (b - wide).norm()).item()


if __name__ == "__main__":
    torch.set_num_threads(1)
    for dtype in (torch.float32, torch.bfloat16):
        worst, name = max((ratio, name) for name in OPS for ratio in ratios(name, dtype))
        print(f"{dtype}: at most {worst:.2f}x stock's RMS error, in {name}")
