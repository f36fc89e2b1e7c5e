"""What `samebits check` costs. Every ratio is the median over rounds in which its two sides run back to back.

python benchmarks/check_cost.py [runs] [ops] [memory] [help] [--rounds N]
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from samebits.diagnose.check import check
from samebits.plan import Plan
from samebits.trials.runner import Runner
from samebits.trials.workspace import Workspace

WORKLOADS = str(Path(__file__).resolve().parent / "workloads.py")
DEBUG_MODE = """
import runpy, sys
from torch.utils._debug_mode import DebugMode
sys.argv.pop(0)
with DebugMode(), DebugMode.log_tensor_hashes():
    runpy.run_path(sys.argv[0], run_name="__main__")
"""
PEAK_MEMORY = """
import re, runpy, sys
sys.argv.pop(0)
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    print("peak", re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr)
"""


def plain(*arguments):
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)
    return time.perf_counter() - start, done.stdout + done.stderr


def under_samebits(arguments, action):
    workspace = Workspace(print)
    try:
        return action(Runner([sys.executable, *arguments], workspace))
    finally:
        workspace.close()


def field(name, output):
    return re.search(rf"{name}[= ](\S+)", output)[1]


def spread(ratios):
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def runs(rounds):
    """Each run of a clean check against a plain run: wall time, with start-up, guarding and comparing."""

    def timed_check(run_trial):
        timings = []

        def timed(*arguments):
            start = time.perf_counter()
            recording = run_trial(*arguments)
            timings.append((time.perf_counter() - start, field("weights", recording.ending.output)))
            return recording

        outcome = check(timed)
        assert (outcome.verdict, outcome.runs) == ("reproducible", 2), outcome
        return timings

    for name in ("gpt", "cnn"):
        arguments, first, second = [WORKLOADS, name, "50"], [], []
        before, output = plain(*arguments)
        for _ in range(rounds):
            timings = under_samebits(arguments, timed_check)
            after, _ = plain(*arguments)
            assert {weights for _, weights in timings} == {field("weights", output)}
            for ratios, (seconds, _) in zip((first, second), timings, strict=True):
                ratios.append(2 * seconds / (before + after))
            before = after
        print(f"{name}: plain {before:.1f} s, first run {spread(first)}, second run {spread(second)}", flush=True)


def ops(rounds):
    """The median step with every op digested, and with PyTorch's own hashing mode, against a plain step."""
    for name, steps in (("gpt", "12"), ("cnn", "40"), ("mlp", "500")):
        arguments, ours, theirs = [WORKLOADS, name, steps], [], []
        for _ in range(rounds):
            output = under_samebits(arguments, lambda run: run(Plan(ops=True), "", lambda _: False).ending.output)
            base = float(field("step_seconds", plain(*arguments)[1]))
            ours.append(float(field("step_seconds", output)) / base)
            theirs.append(float(field("step_seconds", plain("-c", DEBUG_MODE, *arguments)[1])) / base)
        print(
            f"{name}: plain step {base * 1e3:.1f} ms, samebits {spread(ours)}, DebugMode {spread(theirs)}", flush=True
        )


def memory(_):
    """Peak memory of samebits and of the program, for a short run and for one ten times as long."""
    script = Path("peak.py")
    script.write_text(PEAK_MEMORY)
    Path("main.py").write_text("from samebits.cli import main\nmain()")
    for steps in ("3000", "30000"):
        ours = plain("peak.py", "main.py", "check", WORKLOADS, "mlp", steps)[1]
        assert "reproducible" in ours, ours
        arguments = ["peak.py", WORKLOADS, "mlp", steps]
        program = under_samebits(arguments, lambda run: run(Plan(), "", lambda _: False).ending.output)
        peaks = [int(field("peak", output)) / 1024 for output in (ours, program)]
        print(f"mlp, {steps} steps: samebits {peaks[0]:.0f} MiB, the program {peaks[1]:.0f} MiB", flush=True)


def help(rounds):
    command = str(Path(sys.executable).with_name("samebits"))
    print(f"samebits --help: {statistics.median(plain(command, '--help')[0] for _ in range(4 * rounds)):.2f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (runs, ops, memory, help)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["SAMEBITS_HOME"] = os.path.join(folder, "home")
        for part in options.parts or parts:
            parts[part](options.rounds)
