"""The time of portable kernels beside stock PyTorch's, on 1 and 2 threads.

    python portable_speed.py [matmul] [rows] [bfloat16] [ops] [exact]

The two sides take turns in one process ($TURNS of them, by default 15).
A ratio is the median over the turns, with its quartiles.
"""

import contextlib
import os
import statistics
import sys
import time
import warnings

import torch
import torch.nn.functional as F

import samebits
from samebits.kernels import late_backward

TURNS = int(os.environ.get("TURNS", 15))


def median_time(function, seconds):
    function()
    times, end = [], time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare(name, stock, ours=None, context=samebits.portable, seconds=0.05):
    cells = []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        turns = []
        for _ in range(TURNS):
            plain = median_time(stock, seconds)
            with context():
                turns.append((median_time(ours or stock, seconds) / plain, plain))
            late_backward.stop_watching()  # It would slow the stock side down.
        low, middle, high = statistics.quantiles(ratio for ratio, _ in turns)
        cells.append(
            f"{middle:.2f}x ({low:.2f} to {high:.2f}) of {1e3 * statistics.median(t for _, t in turns):8.3f} ms"
        )
    print(f"{name:22} 1 thread: {cells[0]}   2 threads: {cells[1]}", flush=True)


def squares(dtype, sizes):
    for size in sizes:
        a, b = torch.randn(2, size, size).to(dtype)
        compare(f"{str(dtype)[6:]} {size}", lambda a=a, b=b: a @ b)


def rows():
    for inputs, outputs in ((768, 3072), (3072, 768)):
        weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
        for count in (1, 2, 3, 4, 6, 8, 12, 16):
            x = torch.randn(count, inputs)
            compare(f"{count} x {inputs} x {outputs}", lambda x=x, weight=weight, bias=bias: F.linear(x, weight, bias))


def ops():
    """Forward and backward."""
    indices, grid = torch.randint(5000, (256, 30)), torch.rand(8, 64, 64, 2) * 2 - 1
    for name, function, *shapes in (
        ("depthwise 7 x 7", lambda x, w: F.conv2d(x, w, padding=3, groups=96), (8, 96, 28, 28), (96, 1, 7, 7)),
        ("strided 3 x 3", lambda x, w: F.conv2d(x, w, stride=2, padding=1), (8, 64, 28, 28), (128, 64, 3, 3)),
        ("permuted layer norm", lambda x: F.layer_norm(x.permute(0, 2, 3, 1), (96,)), (8, 96, 28, 28)),
        (
            "grouped-query attention",
            lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True),
            *((2, 8, 256, 64), (2, 2, 256, 64)),
        ),
        ("grid_sample", lambda x: F.grid_sample(x, grid, align_corners=False), (8, 16, 64, 64)),
        ("embedding_bag", lambda w: F.embedding_bag(indices, w), (5000, 64)),
        ("rfft", lambda x: torch.fft.rfft(x).abs(), (500, 400)),
        ("solve", torch.linalg.solve, (200, 200), (200, 8)),
        ("svd", torch.linalg.svdvals, (200, 200)),
    ):
        inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
        grad = torch.randn_like(function(*inputs))
        compare(name, lambda f=function, inputs=inputs, grad=grad: torch.autograd.grad(f(*inputs), inputs, grad))


def exact():
    import xsum

    def with_xsum(array):
        accumulator = xsum.xsum_large_accumulator()
        xsum.xsum_add(accumulator, array)
        return xsum.xsum_round(accumulator)

    for dtype in (torch.float32, torch.float64):
        x = torch.randn(1_000_000, dtype=dtype)
        array = x.double().numpy()  # xsum takes only float64. The conversion is not timed.
        assert torch.tensor(with_xsum(array), dtype=dtype) == samebits.exact.sum(x)
        sides = lambda array=array: with_xsum(array), lambda x=x: samebits.exact.sum(x)  # fmt: skip
        compare(f"exact.sum {str(dtype)[6:]}", *sides, contextlib.nullcontext)


PARTS = {
    "matmul": lambda: squares(torch.float32, (256, 512, 1024, 2048)),
    "rows": rows,
    "bfloat16": lambda: squares(torch.bfloat16, (256, 512)),
    "ops": ops,
    "exact": exact,
}

if __name__ == "__main__":
    warnings.simplefilter("error", samebits.NotPortableWarning)
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
