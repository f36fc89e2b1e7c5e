"""The batch axis: one run in which the probe tries single rows beside the program's own batches."""

from __future__ import annotations

import dataclasses

from samebits.analysis.findings import Finding, FirstDifference, Outcome, shown_site
from samebits.analysis.magnitude import measure
from samebits.experiments.trials import Lab, Trial
from samebits.experiments.variants import CannotVary
from samebits.experiments.verdict import why_unusable
from samebits.plan import BATCH
from samebits.recording.events import DIFFERS, MIXED, SAME, SKIPPED, RowTest, Site


def vary_batch(lab: Lab, control: Trial, outcome: Outcome) -> str:
    """Returns what was tried."""
    plan = dataclasses.replace(control.plan, keep_files=False, settings={BATCH: 1})
    recording = lab.run(plan, "with single rows beside each batch").recording
    tests = [RowTest(**fact.value) for fact in recording.facts("rows")]
    skipped = list(dict.fromkeys(f"the call{_at(test)}: {test.reason}" for test in tests if test.outcome == SKIPPED))
    differing = [test for test in tests if test.outcome in (DIFFERS, MIXED)]
    same = [test for test in tests if test.outcome == SAME]
    if not differing:
        if reason := why_unusable(recording, "with single rows beside its batches, the program"):
            raise CannotVary(reason)
        if not same:
            raise CannotVary("; ".join(skipped[:3]) or "the program calls no model in eval mode")
    outcome.not_observed += [f"single rows of {call}" for call in skipped]
    findings: dict[object, Finding] = {}
    for test in differing:  # Ranks, and further lines that call the same model, have the same fault.
        findings.setdefault((test.op, test.module, str(test.op_site if test.module else test.site)), _finding(test))
    outcome.findings += findings.values()
    if differing:
        return f"with one row in place of {differing[0].size}"
    return f"with {sum(test.rows for test in same)} single rows, from {len(same)} model call{'s' * (len(same) > 1)}"


def _at(test: RowTest) -> str:
    return f" at {shown_site(Site(*test.site))}" if test.site else ""


def _finding(test: RowTest) -> Finding:
    site = Site(*test.site) if test.site else None
    first = FirstDifference(f"row {test.row} of the output of the model call{_at(test)}", test.step, test.rank, site)
    if test.op is not None:
        first = dataclasses.replace(
            first,
            op=test.op,
            site=Site(*test.op_site) if test.op_site else site,
            module=test.module,
            phase="forward",
            detail=f"the same row gave different outputs alone and in a batch of {test.size}",
            magnitude=measure(*test.values) if test.values and all(test.values) else None,
        )
    seen = f"row {test.row} run alone differs from the same row in the batch of {test.size}; each of the two repeats"
    if test.outcome == MIXED:
        meaning = "a row's output depends on the other rows, by more than rounding"
        evidence = f"{seen}, but the dimension that was cut may not be a batch"
        fix = "if the rows are separate samples, look for a statistic, a softmax or a mask that reaches across them"
        return Finding("batch-size", False, site, meaning, evidence, fix, first)
    meaning = "a row's bits depend on the size of its batch, since kernels order their sums by the shape"
    fix = "pad every batch to one size, and keep each row's place in it, or run one row at a time"
    return Finding("batch-size", True, site, meaning, f"{seen} exactly", fix, first, "--portable")
