"""Runs the experiments, each of which leaves the process as it found it."""

from __future__ import annotations

import importlib
import time
from collections.abc import Callable

import torch

from samebits.doctor import EXPERIMENTS
from samebits.doctor.results import Result
from samebits.recording import generators
from samebits.runtime.processors import using_threads


def run_all(names: list[str], progress: Callable[[str], None]) -> dict[str, Result]:
    """One that breaks off gives a result with an `error`."""
    results = {}
    for number, name in enumerate(names, 1):
        progress(f"{number} of {len(names)}: {name}")
        started = time.perf_counter()
        try:
            with generators.restored(), using_threads(torch.get_num_threads()):
                result = importlib.import_module(f"{__package__}.{EXPERIMENTS[name][0]}").run()
        except Exception as error:  # The others still have something to say about a broken installation.
            result = Result("broke off", "", error=f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
        result.seconds = time.perf_counter() - started
        results[name] = result
    return results
