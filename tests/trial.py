"""Runs one trial of `python ARGS` with a given plan, and prints the path of its recording.

Tests call it in a process of its own, because a runner takes over its process's signals and orphans.
"""

import sys

from samebits.plan import Plan
from samebits.trials.runner import Runner
from samebits.trials.workspace import Workspace

if __name__ == "__main__":
    run = Runner([sys.executable, *sys.argv[2:]], Workspace(print))
    print(run(Plan.from_json(sys.argv[1]), "", lambda _: False).path)
