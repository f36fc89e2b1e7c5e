"""Every loader gets another count at once, and a search then finds the one that matters."""

import dataclasses

from samebits.analysis.findings import Finding
from samebits.axes.workers.probe import COUNT, WorkerCounts
from samebits.experiments.trials import Divergence
from samebits.experiments.variants import AxisCheck, CannotVary, Variant


def vary(check: AxisCheck) -> str:
    """Try both other settings."""
    if not check.has_reached(COUNT):
        raise CannotVary("the program iterates no DataLoader")
    loaders, variants = check.control.recording.facts(WorkerCounts), []
    for setting in (1, 2):
        changes = dict.fromkeys(f"{counts[setting]} in place of {counts.usual}" for counts in loaders)
        variants.append(Variant(f"num_workers {' and '.join(changes)}", COUNT, setting=setting, refine=_at_the_draw))
    return check.try_each(variants)


def _at_the_draw(finding: Finding, divergence: Divergence) -> Finding:
    if divergence.located and (draw := divergence.located.first_differing_draw()):
        meaning = "this draws from a generator of the loader's worker, so a sample depends on which worker gets it"
        return dataclasses.replace(finding, origin=draw.site or finding.origin, meaning=meaning)
    return finding
