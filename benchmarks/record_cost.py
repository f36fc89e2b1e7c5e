"""What `samebits record` costs in time, memory and bytes, and how long `diff` takes on long recordings. Linux only."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from turns import SAMEBITS, compare_steps

# The workload itself keeps the time of every step, so this has a loop of its own.
LONG_RUN = f"""
import sys, torch
sys.path.append({str(Path(__file__).resolve().parent)!r})
import workloads
torch.manual_seed(0)
model, inputs, targets = workloads.mlp()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(int(sys.argv[1])):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(inputs), targets).backward()
    if str(step) in sys.argv[2:]:
        model[0].bias.data += 1
    optimizer.step()
"""


def record(file, *arguments):
    process = subprocess.Popen([SAMEBITS, "record", "-o", file, "long.py", *arguments])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    size = os.path.getsize(file) / 2**20
    print(f"mlp, {arguments[0]} steps: peak memory {usage.ru_maxrss / 1024:.1f} MiB, file {size:.1f} MiB", flush=True)


def long_runs():
    Path("long.py").write_text(LONG_RUN)
    record("short", "10000")
    record("a", "100000")
    record("b", "100000", "99990")
    for files, status in ((["a", "a"], 0), (["a", "b"], 1)):
        seconds = []
        for _ in range(5):
            started = time.perf_counter()
            assert subprocess.run([SAMEBITS, "diff", *files], capture_output=True).returncode == status
            seconds.append(time.perf_counter() - started)
        print(f"diff, {'diverging near the end' if status else 'equal'}: {statistics.median(seconds):.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["SAMEBITS_HOME"] = os.path.join(folder, "home")
        for part in sys.argv[1:] or ("gpt", "cnn", "mlp", "long"):
            if part == "long":
                long_runs()
            else:
                start = [SAMEBITS, "record", "--force", "-o"]
                compare_steps(part, {"record": [*start, "all"], "--every 5": [*start, "some", "--every", "5"]})
