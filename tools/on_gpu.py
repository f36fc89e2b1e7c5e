"""What `make gpu` runs: the tests of the CUDA paths and then their benchmarks, in at most 8 minutes.

Most of the time goes into compiling kernels, so the tests are dealt out to several processes. That needs no plugin.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time

import torch

TEST_SECONDS, BENCHMARK_SECONDS = 300, 80
PYTEST = [sys.executable, "-m", "pytest", "-q", "tests/cuda", "--ignore=tests/cuda/test_compiler.py"]


def succeed(commands, seconds):
    """Runs them at once, and prints their output one after the other."""
    deadline, results = time.monotonic() + seconds, []
    logs = [tempfile.TemporaryFile("w+") for _ in commands]  # noqa: SIM115
    running = [
        subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        for command, log in zip(commands, logs, strict=True)
    ]
    try:
        for process, log in zip(running, logs, strict=True):
            try:
                ending = f"exit status {process.wait(max(0, deadline - time.monotonic()))}"
            except subprocess.TimeoutExpired:
                ending = f"not finished after {seconds} s"
            results.append(process.returncode == 0)
            log.seek(0)
            print(f"{log.read()}\n{' '.join(process.args[1:])}: {ending}\n", flush=True)
    finally:
        for process in running:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return all(results)


def main():
    count = min(12, len(os.sched_getaffinity(0)))
    results = [succeed([[*PYTEST, f"--share={number}/{count}"] for number in range(count)], TEST_SECONDS)]
    for benchmark in (["benchmarks/gpu_speed.py"], ["benchmarks/op_cost.py", "gpu"]):
        results.append(succeed([[sys.executable, *benchmark]], BENCHMARK_SECONDS))
    return not all(results)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} sees no GPU. `make test` runs the CUDA tests in Triton's interpreter.")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)
    sys.exit(main())
