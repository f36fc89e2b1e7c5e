"""Sides that stay alive and take turns, so that a noisy machine slows them alike.

Run as a program, it is one side: it trains a few steps of a workload for each line of input.
"""

import os
import statistics
import subprocess
import sys
from pathlib import Path

SAMEBITS = str(Path(sys.executable).with_name("samebits"))
#: A process keeps the heap layout that it happened to get, so several sets of processes are measured.
SETS, TURNS, STEPS = 4, 20, 2
#: By luck of that layout, glibc may return memory and fault it in again at every step, which can double a step's time.
#: No side does with these. They make the plain step faster, and so the ratios less flattering.
STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}


def in_turns(count, sides, measure):
    """For each turn, the seconds of each side. Every side goes first equally often."""
    for turn in range(count):
        at = turn % len(sides)
        yield {side: measure(side) for side in [*list(sides)[at:], *list(sides)[:at]]}


def summary(values, unit):
    low, middle, high = statistics.quantiles(values)
    return f"{middle:.3f}{unit} (quartiles {low:.3f} to {high:.3f})"


def compare_steps(name, starts):
    """`starts` gives the command that starts a script for each side. Prints each against plain Python."""
    turns = [turn for _ in range(SETS) for turn in _one_set(name, {"plain": [sys.executable], **starts})]
    for side in starts:
        print(
            f"{name}, {side}: a step takes {summary([turn[side] / turn['plain'] for turn in turns], 'x')}", flush=True
        )


def _one_set(name, starts):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": os.environ | STEADY_HEAP}
    servers = {side: subprocess.Popen([*start, __file__, name], **options) for side, start in starts.items()}

    def measure(side):
        print(file=servers[side].stdin, flush=True)
        return float(servers[side].stdout.readline())

    turns = list(in_turns(TURNS + 1, servers, measure))[1:]
    for server in servers.values():
        server.communicate()
    return turns


class _Clock:
    """The workload reads it before and after each step. It waits for the next turn between steps."""

    def __init__(self, read):
        self.read, self.readings = read, []

    def perf_counter(self):
        if not self.readings and not sys.stdin.readline():
            sys.exit()
        self.readings.append(self.read())
        if len(self.readings) == 2 * (STEPS + 1):  # The first step refills the caches.
            print(sum(self.readings[3::2]) - sum(self.readings[2::2]), flush=True)
            self.readings.clear()
        return 0.0


if __name__ == "__main__":
    import workloads

    workloads.time = _Clock(workloads.time.perf_counter)
    workloads.train(sys.argv[1], 10**9)
