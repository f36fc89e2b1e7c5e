"""What `samebits run` costs: a training step and start-up, each beside plain Python's.

Both sides stay alive and take turns, so that a noisy machine slows them alike. Since a process keeps the heap layout
that it happened to get, several pairs of processes are measured.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIDES = {"plain": [sys.executable], "run": [str(Path(sys.executable).with_name("samebits")), "run"]}
PAIRS, TURNS, STARTS = 4, 20, 31


def serve(name):
    import workloads

    while sys.stdin.readline():
        print(workloads.train(name, 5)[0], flush=True)


def in_turns(count, measure):
    """Pairs of (plain, run), with each side going first half the time."""
    for turn in range(count):
        seconds = {side: measure(side) for side in sorted(SIDES, reverse=turn % 2)}
        yield seconds["plain"], seconds["run"]


def summary(values, unit):
    low, middle, high = statistics.quantiles(values)
    return f"{middle:.3f}{unit} (quartiles {low:.3f} to {high:.3f})"


def step_ratios(name):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    servers = {side: subprocess.Popen([*start, __file__, "serve", name], **options) for side, start in SIDES.items()}

    def measure(side):
        print(file=servers[side].stdin, flush=True)
        return float(servers[side].stdout.readline())

    ratios = [run / plain for plain, run in in_turns(TURNS + 1, measure)][1:]
    for server in servers.values():
        server.communicate()
    return ratios


def start_up(source):
    """Until the program's last line runs."""
    Path("start.py").write_text(f"{source}\nimport time\nprint(time.monotonic())")

    def measure(side):
        started = time.monotonic()
        return float(subprocess.run([*SIDES[side], "start.py"], check=True, capture_output=True).stdout) - started

    added = [run - plain for plain, run in in_turns(STARTS, measure)]
    print(f"start-up of `{source}`: adds {summary(added, ' s')}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        sys.exit(serve(sys.argv[2]))
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["SAMEBITS_HOME"] = os.path.join(folder, "home")
        for part in sys.argv[1:] or ("gpt", "cnn", "start"):
            if part == "start":
                start_up("pass")
                start_up("import torch")
            else:
                print(f"{part}: a step takes {summary([r for _ in range(PAIRS) for r in step_ratios(part)], 'x')}")
