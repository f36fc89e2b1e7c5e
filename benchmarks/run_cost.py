"""What `samebits run` costs: a training step and start-up, each beside plain Python's."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from turns import SAMEBITS, compare_steps, in_turns, summary

STARTS = {"plain": [sys.executable], "run": [SAMEBITS, "run"]}


def start_up(source):
    """Until the program's last line runs."""
    Path("start.py").write_text(f"{source}\nimport time\nprint(time.monotonic())")

    def measure(side):
        started = time.monotonic()
        return float(subprocess.run([*STARTS[side], "start.py"], check=True, capture_output=True).stdout) - started

    added = [turn["run"] - turn["plain"] for turn in in_turns(24, STARTS, measure)]
    print(f"start-up of `{source}`: adds {summary(added, ' s')}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["SAMEBITS_HOME"] = os.path.join(folder, "home")
        for part in sys.argv[1:] or ("gpt", "cnn", "start"):
            if part == "start":
                start_up("pass")
                start_up("import torch")
            else:
                compare_steps(part, {"run": STARTS["run"]})
