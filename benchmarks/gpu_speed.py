"""The portable kernels on a GPU: their time against cuBLAS's, and whether a training run has the CPU's bits.

`op_cost.py gpu` measures the digests.
"""

import statistics
import sys
import time

import torch
import torch.nn.functional as F
import workloads
from turns import in_turns, summary

import samebits


def seconds_of(work, calls):
    times = []
    for count in (1, calls):  # The first compiles.
        start = time.perf_counter()
        for _ in range(count):
            work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return times[-1]


def compare_products(device, dtype, size, turns, calls):
    a, b = torch.randn(2, size, size, dtype=dtype, device=device)

    def measure(side):
        if side == "stock":
            return seconds_of(lambda: F.linear(a, b), calls)
        with samebits.portable():
            return seconds_of(lambda: F.linear(a, b), calls)

    timings = list(in_turns(turns, ("stock", "portable"), measure))
    ratio = summary([turn["portable"] / turn["stock"] for turn in timings], "x")
    rate = 2 * size**3 * calls / statistics.median(turn["portable"] for turn in timings) / 1e12
    print(f"{dtype} matmul, {size} square: {ratio} of stock's time, {rate:.0f} TFLOP/s", flush=True)


@samebits.portable()
def trained_on(device, width):
    torch.manual_seed(0)
    model, x = workloads.Block(width, 2).to(device), torch.randn(2, width // 2, width).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return samebits.fingerprint(model)


def compare(device, *, sizes=(2048, 4096, 8192), turns=9, calls=10, width=256):
    """Returns whether the training run has the CPU's bits."""
    for size in sizes:
        compare_products(device, torch.bfloat16, size, turns, calls)
    compare_products(device, torch.float32, sizes[0], turns, calls)
    expected, found = trained_on("cpu", width), trained_on(device, width)
    print(f"float32 training: {found} is {'the' if found == expected else 'NOT the'} CPU's digest")
    return found == expected


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU")
    sys.exit(not compare("cuda"))
