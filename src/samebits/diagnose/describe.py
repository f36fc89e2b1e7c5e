"""Turns a differing result, and the op behind it, into a `FirstDifference`."""

from __future__ import annotations

import dataclasses
from typing import Any

from samebits.diagnose.compare import Difference
from samebits.diagnose.findings import FirstDifference, shown_site
from samebits.diagnose.lab import Lab, Trial
from samebits.diagnose.locate import Located, differing_parts
from samebits.diagnose.magnitude import measure
from samebits.recording.events import FINAL, IMPORTED, OUTPUT, READOUT, SAVE, STEP, VIEW, WATCH, Op, Result, Site, Use
from samebits.recording.store import Recording

_RESULTS = {
    STEP: "the state after step {step}",
    FINAL: "the model at the end",
    OUTPUT: "the output of the model call{at}",
    SAVE: "what is saved{at}",
    READOUT: "the value read out{at}",
    WATCH: "the watched value '{label}'",
}


def site_of(row: Op | Result | Use) -> Site | None:
    return None if row.file is None or row.line is None else Site(row.file, row.line)


def describe_result(difference: Difference, reference: Recording, other: Recording) -> FirstDifference:
    result, site = difference.result, site_of(difference.result)
    text = _RESULTS[result.kind].format(
        step=result.step, label=result.label, at=(site and f" at {shown_site(site)}") or ""
    )
    if difference.is_unmatched:
        text += ", which only one run has"
    else:
        names = (other if difference.other else reference).part_names(result)
        differing = [names[at] for at in differing_parts(difference)]
        if len(names) > 1 and differing:
            text += f": {len(differing)} of {len(names)} tensors, among them {differing[0]}"
    return FirstDifference(text, result.step, result.rank, site)


def describe(
    lab: Lab, reference: Trial, other: Trial, difference: Difference, located: Located | None
) -> FirstDifference:
    first = describe_result(difference, reference.recording, other.recording)
    if located is None:
        return first
    op = located.op
    ours, theirs = (other, reference) if located.ours is other.recording else (reference, other)
    detail, magnitude = _detail(located), None
    if located.twin is not None and (op.kept or not op.flags & VIEW):
        values = [_values(lab, *side, located.output, difference) for side in ((ours, op), (theirs, located.twin))]
        if values[0] and values[1]:
            magnitude = measure(values[0], values[1])
            if values[0][3] != values[1][3]:
                detail += f"; its output has shape {values[0][3]} in one run and {values[1][3]} in the other"
    return dataclasses.replace(
        first,
        op=op.op,
        site=site_of(op),
        module=op.module,
        phase=op.phase,
        # A worker or a task has no steps of its own.
        step=op.step if located.ours.steps(op.lane) else first.step,
        rank=op.rank,
        detail=detail,
        magnitude=magnitude if magnitude and magnitude.differing else None,
    )


def _values(lab: Lab, trial: Trial, op: Op, output: int, difference: Difference) -> list[Any] | None:
    """Where the op's output is kept, after running the trial again to keep it if need be."""
    kept = op.kept
    if kept is None:
        plan = dataclasses.replace(trial.plan, capture=list(op.key))
        again = lab.run(plan, "measuring the difference", horizon=difference).recording.op(op.key)
        kept = again.kept if again else None
    return kept[output] if kept and output < len(kept) else None


def _detail(located: Located) -> str:
    op, twin = located.op, located.twin
    if twin is None:
        return "only one of the runs makes this call"
    if op.flags & IMPORTED:
        return "the data that enters PyTorch here, from Python or NumPy, already differs"
    different = list(dict.fromkeys(name for name, _, _ in located.differing_inputs))
    same = [name for name in dict.fromkeys(name for name, _, _ in op.inputs) if name not in different]
    causes = [f"different {_listed(different)} ({_why_different(located)})"] if different else []
    if op.scalars != twin.scalars:
        causes.append(f"different arguments ({_short(op.scalars)} and {_short(twin.scalars)})")
    if located.generator_differs:
        causes.append("a generator in a different state")
    if not causes:
        return "the same inputs gave different outputs"
    return ", ".join(([f"same {_listed(same)}"] if same else []) + causes)


def _why_different(located: Located) -> str:
    """No earlier op made the inputs differ, or it would have been the first difference."""
    if located.arrived_elsewhere and not located.reads_fresh_memory:
        return "data that the other run has at another point"
    fresh = "left unwritten since it was allocated, or " if located.reads_fresh_memory else ""
    return f"{fresh}written by NumPy, native code or another thread"


def _listed(names: list[str]) -> str:
    return " and ".join("input" if name == "self" else name for name in names)


def _short(text: str) -> str:
    return text if len(text) <= 40 else text[:37] + "..."
