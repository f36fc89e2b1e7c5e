"""What `make gpu` runs: the tests of the CUDA paths and then their benchmarks, in at most 8 minutes.

Most of the time goes into compiling kernels, so the tests are dealt out to several processes. That needs no plugin.
Each takes the most important first, and says how each ended, so the report is of use also when the time is up.
"""

import contextlib
import importlib.metadata
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from samebits.masking import text_masker

TEST_SECONDS, BENCHMARK_SECONDS = 330, 65
PYTEST = [sys.executable, "-m", "pytest", "-v", "--tb=short", "tests/cuda", "--ignore=tests/cuda/test_compiler.py"]
REPORT = Path("build/gpu-report.txt")
#: After an interruption, pytest needs these to print the failures that it has.
_GRACE_SECONDS = 5


def _signal_those_running(processes, number):
    for process in processes:
        if process.poll() is None:
            os.killpg(process.pid, number)


def _wait(processes, seconds):
    deadline = time.monotonic() + seconds
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))


def run(commands, seconds):
    """All at once. For each: its words, how it ended if not well, and what it printed."""
    with contextlib.ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+", errors="replace")) for _ in commands]
        processes = [
            subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
            for command, log in zip(commands, logs, strict=True)
        ]
        stack.callback(_signal_those_running, processes, signal.SIGKILL)
        _wait(processes, seconds)
        statuses = [process.poll() for process in processes]
        _signal_those_running(processes, signal.SIGINT)
        _wait(processes, _GRACE_SECONDS)
        found = []
        for command, status, log in zip(commands, statuses, logs, strict=True):
            log.seek(0)
            trouble = f"not finished after {seconds} s" if status is None else status and f"exit status {status}"
            found.append((" ".join(command[1:]), trouble, log.read()))
        return found


def surroundings():
    lines = [f"Python {platform.python_version()} on {platform.machine()}, CUDA {torch.version.cuda}"]
    lines += [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "triton")]
    for command in (
        "git describe --always --dirty",
        "nvidia-smi --format=csv --query-gpu=name,compute_cap,driver_version",
    ):
        with contextlib.suppress(OSError):
            lines += subprocess.run(command.split(), capture_output=True, text=True).stdout.splitlines()
    return lines


def summary(results):
    outcomes = [
        each for _, _, text in results for each in re.findall(r"^(tests/.+?) ([A-Z]{5,})\b", text, re.MULTILINE)
    ]
    lines = ["tests: " + ", ".join(f"{count} {how.lower()}" for how, count in Counter(x for _, x in outcomes).items())]
    lines += [f"{how} {name}" for name, how in outcomes if how in ("FAILED", "ERROR")]
    return lines + [f"{words}: {trouble}" for words, trouble, _ in results if trouble]


def report(results):
    """With no secret that we know of, and without the names of the user's folders."""
    sections = ["\n".join(surroundings()), "\n".join(summary(results))]
    text = "\n\n".join(sections + [f"$ python {words}\n{text}" for words, _, text in results])
    for folder, name in ((Path.cwd(), "."), (Path.home(), "~")):
        text = text.replace(f"{folder}/", f"{name}/")
    return "\n".join(map(text_masker(), text.splitlines())) + "\n"


def main():
    count = min(12, len(os.sched_getaffinity(0)))
    print(f"the tests take up to {TEST_SECONDS} s, on {count} processes", flush=True)
    results = run([[*PYTEST, f"--share={number}/{count}"] for number in range(count)], TEST_SECONDS)
    REPORT.parent.mkdir(exist_ok=True)
    for benchmark in (["benchmarks/gpu_speed.py"], ["benchmarks/op_cost.py", "gpu"]):
        REPORT.write_text(report(results))
        results += run([[sys.executable, *benchmark]], BENCHMARK_SECONDS)
        print(results[-1][2], end="", flush=True)
    REPORT.write_text(report(results))
    print(*summary(results), f"the whole report is {REPORT}; read it, and attach it to an issue", sep="\n")
    return any(trouble for _, trouble, _ in results)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} sees no GPU. `make test` runs the CUDA tests in Triton's interpreter.")
    sys.exit(main())
