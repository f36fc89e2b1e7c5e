"""One thread takes other code paths, and the neighbouring count cuts the work at other places."""

from __future__ import annotations

import os

from samebits.axes.threads.probe import CORES, ThreadCount
from samebits.experiments.variants import AxisCheck, Variant
from samebits.sources.environment import thread_variables
from samebits.sources.processor import SPLIT


def vary(check: AxisCheck) -> str:
    """Try two other thread counts, and other numbers of cores if the program asks for that."""
    usual = check.fact_of_first_rank(ThreadCount).threads
    variants = [
        Variant(
            f"{count} thread{'s' if count > 1 else ''} in place of {usual}", SPLIT, thread_variables(count, os.environ)
        )
        for count in {1: (2, 3), 2: (1, 3)}.get(usual, (1, usual - 1))
    ]
    if check.has_reached(CORES):
        variants += [Variant("another number of cores", CORES, setting=setting) for setting in (1, 2)]
    tried = check.try_each(variants)
    ours, theirs = (set(trial.recording.facts(ThreadCount)) for trial in (check.control, check.trials.all[-1]))
    if not check.findings and (ours == theirs or any(count.is_own for count in ours)):
        return f"{tried}; the run sets a count of its own"
    return tried
