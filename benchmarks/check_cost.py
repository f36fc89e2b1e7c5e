"""What a check of a clean program costs: time beside plain runs, memory, and the start-up of `--help`. Linux only.

The check and two plain runs take turns of half a second, each frozen while the other works, so that a noisy machine
slows both alike. Each is charged the wall time of its own turns, with start-up, guarding and comparing.
"""

import contextlib
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORKLOADS = str(Path(__file__).resolve().parent / "workloads.py")
SAMEBITS = str(Path(sys.executable).with_name("samebits"))
TURN_SECONDS = 0.5
ROUNDS = 2


def process_tree(pid):
    yield pid
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in children.read_text().split():
                yield from process_tree(int(child))


class Side:
    """A command that prints `run 2` between its two runs."""

    def __init__(self, command):
        self.command, self.process, self.output = command, None, ""
        self.seconds = [0.0, 0.0]

    def signal(self, number):
        for pid in process_tree(self.process.pid):
            with contextlib.suppress(OSError):
                os.kill(pid, number)

    def take_turn(self):
        last = start = time.perf_counter()
        if self.process is None:
            self.process = subprocess.Popen(self.command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            os.set_blocking(self.process.stdout.fileno(), False)
        elif self.process.poll() is not None:
            return False
        self.signal(signal.SIGCONT)
        while self.process.poll() is None and last - start < TURN_SECONDS:
            time.sleep(0.02)
            now = time.perf_counter()
            self.seconds["run 2" in self.output] += now - last
            self.output += (self.process.stdout.read() or b"").decode()
            last = now
        self.signal(signal.SIGSTOP)
        return True


def time_of_runs(name):
    ratios, plain_seconds = [], []
    for _ in range(ROUNDS):
        program = [WORKLOADS, name, "50"]
        plain = Side(["sh", "-c", '"$@"; echo run 2; "$@"', "sh", sys.executable, *program])
        check = Side([SAMEBITS, "check", *program])
        while plain.take_turn() | check.take_turn():
            pass
        assert check.process.returncode == 0 and "run 3" not in check.output, check.output
        ratios.append([ours / theirs for ours, theirs in zip(check.seconds, plain.seconds, strict=True)])
        plain_seconds += plain.seconds
    cells = [f"{statistics.mean(run):.2f}x ({min(run):.2f} to {max(run):.2f})" for run in zip(*ratios, strict=True)]
    print(f"{name}: plain run {statistics.median(plain_seconds):.1f} s, first run {cells[0]}, second run {cells[1]}")


def memory():
    for steps in ("3000", "30000"):
        check = subprocess.Popen(
            [SAMEBITS, "check", WORKLOADS, "mlp", steps], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        peaks = {}
        while check.poll() is None:
            for pid in process_tree(check.pid):
                with contextlib.suppress(OSError, TypeError):
                    peaks[pid] = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024
            time.sleep(0.1)
        assert check.returncode == 0
        print(f"mlp, {steps} steps: samebits {peaks[check.pid]:.0f} MiB, the program {max(peaks.values()):.0f} MiB")


def demo():
    command = [SAMEBITS, "check", "--json", Path(WORKLOADS).parents[1] / "examples/digits.py"]
    start = time.perf_counter()
    runs = [json.loads(subprocess.run(command, capture_output=True).stdout)["runs"] for _ in range(ROUNDS)]
    print(f"examples/digits.py: {max(runs)} runs, {(time.perf_counter() - start) / ROUNDS:.0f} s")


def start_up():
    seconds = []
    for _ in range(21):
        start = time.perf_counter()
        subprocess.run([SAMEBITS, "--help"], stdout=subprocess.DEVNULL, check=True)
        seconds.append(time.perf_counter() - start)
    print(f"samebits --help: {statistics.median(seconds):.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["SAMEBITS_HOME"] = os.path.join(folder, "home")
        for part in sys.argv[1:] or ("gpt", "cnn", "demo", "memory", "help"):
            {"demo": demo, "memory": memory, "help": start_up}.get(part, lambda name=part: time_of_runs(name))()
