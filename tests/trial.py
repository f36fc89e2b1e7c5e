"""Runs one trial of `python ARGS` with a given plan and pins, and prints its folder and how it ended.

Tests call it in a process of its own, because a runner takes over its process's signals and orphans.
"""

import json
import sys

from samebits.plan import Pins, Plan
from samebits.trials.runner import Runner
from samebits.trials.workspace import Workspace

if __name__ == "__main__":
    pins = Pins.from_json(sys.argv[2]) if sys.argv[2] else None
    run = Runner([sys.executable, *sys.argv[3:]], Workspace(), pins=pins)
    recording = run(Plan.from_json(sys.argv[1]), "", lambda _: False)
    print(json.dumps([str(recording.folder), vars(recording.ending)]))
