"""The cost of digesting every op, beside PyTorch's `DebugMode.log_tensor_hashes`.

Three processes train the same workload: plain, in a samebits trial that records ops, and under DebugMode. They take
turns of a few steps each, so that a noisy machine slows all three alike. Ratios are medians over those rounds.
"""

import contextlib
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

#: Steps in a turn, and rounds. The first rounds warm up, and fill the budget for values that a trial keeps.
SCHEDULE = {"gpt": (1, 36), "cnn": (3, 36), "mlp": (12, 36), "gpu": (1, 16)}
WARM_UP = 6
SIDES = ("plain", "samebits", "DebugMode")


def take_turns(name, side):
    """Train, and before each turn wait for the word."""
    import torch
    import workloads
    from torch.utils._debug_mode import DebugMode

    steps, rounds = SCHEDULE[name]
    link = socket.socket(socket.AF_UNIX)
    link.connect(side)
    readings = []

    class Clock:
        """The workload reads it before and after each step."""

        @staticmethod
        def perf_counter():
            if not readings:
                link.recv(1)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            readings.append(time.clock_gettime(time.CLOCK_MONOTONIC))
            if len(readings) == 2 * steps:
                seconds = [end - start for start, end in zip(readings[::2], readings[1::2], strict=True)]
                readings.clear()
                link.send(f"{statistics.median(seconds)}".encode())
            return 0.0

    workloads.time = Clock
    with contextlib.ExitStack() as stack:
        if side == "DebugMode":
            stack.enter_context(DebugMode())
            stack.enter_context(DebugMode.log_tensor_hashes())
        workloads.train(name, steps * rounds)


def conduct(name, listeners):
    links = {side: listener.accept()[0] for side, listener in listeners.items()}
    seconds = {side: [] for side in SIDES}
    for _ in range(SCHEDULE[name][1]):
        for side, link in links.items():
            time.sleep(0.1)  # Until the last one's threads stop spinning.
            link.send(b".")
            seconds[side].append(float(link.recv(64)))
    plain = seconds.pop("plain")[WARM_UP:]
    cells = [f"{name}: plain step {statistics.median(plain) * 1e3:.1f} ms"]
    for side, times in seconds.items():
        low, middle, high = statistics.quantiles([a / b for a, b in zip(times[WARM_UP:], plain, strict=True)])
        cells.append(f"{side} {middle:.2f}x (quartiles {low:.2f} to {high:.2f})")
    print(", ".join(cells), flush=True)


def measure(name):
    from samebits.plan import Plan
    from samebits.trials.runner import Runner
    from samebits.trials.workspace import Workspace

    listeners = {side: socket.create_server(side, family=socket.AF_UNIX) for side in SIDES}
    conductor = threading.Thread(target=conduct, args=(name, listeners))
    conductor.start()
    command = [sys.executable, str(SCRIPT), "--side", name]
    others = [subprocess.Popen([*command, side]) for side in SIDES if side != "samebits"]
    recording = Runner([*command, "samebits"], Workspace())(Plan().but(ops=True), "", lambda _: False)
    assert recording.ending.how == "finished" and any(recording.ops()), recording.ending
    conductor.join()
    for process in others:
        process.wait()


SCRIPT = Path(__file__).resolve()

if __name__ == "__main__":
    if sys.argv[1:2] == ["--side"]:
        take_turns(*sys.argv[2:])
    else:
        for workload in sys.argv[1:] or ("gpt", "cnn", "mlp"):
            with tempfile.TemporaryDirectory() as folder:
                os.chdir(folder)
                os.environ["SAMEBITS_HOME"] = os.path.join(folder, "home")
                measure(workload)
