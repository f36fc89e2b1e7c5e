"""The time of portable kernels beside stock PyTorch's, on 1 and 2 threads.

    python portable_speed.py [matmul] [rows] [bfloat16] [steps] [exact] [start]

The two sides take turns in one process ($TURNS of them, by default 15).
A ratio is the median over the turns, with its quartiles.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
import workloads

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


def stepper(name):
    torch.manual_seed(0)
    model, inputs, targets = getattr(workloads, name)()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def steps():
    for name in ("gpt", "cnn", "mlp"):
        compare(f"{name} step", stepper(name), stepper(name), seconds=0.02)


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


FIRST_STEP = """
import time, torch._dynamo, portable_speed, samebits
start = time.perf_counter()
with samebits.portable():
    portable_speed.stepper("gpt")()
print(f"{time.perf_counter() - start:.1f}")
"""


def start():
    """From entering the context to the end of the first step, less the import of the compiler by every optimizer."""
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "warm"):
            options = {"env": {**os.environ, "SAMEBITS_CACHE": cache}, "cwd": Path(__file__).parent, "text": True}
            seconds = subprocess.check_output([sys.executable, "-c", FIRST_STEP], **options).strip()
            print(f"first gpt step, {state} cache: {seconds} s")


PARTS = {
    "matmul": lambda: squares(torch.float32, (256, 512, 1024, 2048)),
    "rows": rows,
    "bfloat16": lambda: squares(torch.bfloat16, (256, 512)),
    "steps": steps,
    "exact": exact,
    "start": start,
}

if __name__ == "__main__":
    warnings.simplefilter("error", samebits.NotPortableWarning)
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
