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
from samebits import devices

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
#: Triton's interpreter only shows that this program works.
SIZES, TURNS, CALLS, WIDTH = ((16,), 3, 1, 8) if devices.IS_INTERPRETING else ((2048, 4096, 8192), 9, 10, 256)


def seconds_of(work):
    times = []
    for count in (1, CALLS):  # The first compiles.
        start = time.perf_counter()
        for _ in range(count):
            work()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return times[-1]


def compare_products(dtype, size):
    a, b = torch.randn(2, size, size, dtype=dtype, device=DEVICE)

    def measure(side):
        if side == "stock":
            return seconds_of(lambda: F.linear(a, b))
        with samebits.portable():
            return seconds_of(lambda: F.linear(a, b))

    turns = list(in_turns(TURNS, ("stock", "portable"), measure))
    ratio = summary([turn["portable"] / turn["stock"] for turn in turns], "x")
    rate = 2 * size**3 * CALLS / statistics.median(turn["portable"] for turn in turns) / 1e12
    print(f"{dtype} matmul, {size} square: {ratio} of stock's time, {rate:.0f} TFLOP/s", flush=True)


@samebits.portable()
def trained_on(device):
    torch.manual_seed(0)
    model, x = workloads.Block(WIDTH, 2).to(device), torch.randn(2, WIDTH // 2, WIDTH).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return samebits.fingerprint(model)


if __name__ == "__main__":
    if DEVICE == "cpu" and not devices.IS_INTERPRETING:
        sys.exit("PyTorch sees no GPU")
    for size in SIZES:
        compare_products(torch.bfloat16, size)
    compare_products(torch.float32, SIZES[0])
    with devices.really_on_the_cpu():
        expected = trained_on("cpu")
    found = trained_on(DEVICE)
    print(f"float32 training: {found} is {'the' if found == expected else 'NOT the'} CPU's digest")
    sys.exit(found != expected)
