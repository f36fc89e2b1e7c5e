"""Turns a differing result, and the op behind it, into a `FirstDifference`."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

from samebits.analysis.compare import Difference
from samebits.analysis.findings import FirstDifference, NearbyOp, shown_site
from samebits.analysis.locate import AnyOp, Located, differing_inputs, differing_parts
from samebits.analysis.magnitude import measure
from samebits.experiments.trials import Lab, Trial
from samebits.recording.events import FINAL, IMPORTED, OUTPUT, READOUT, SAVE, STEP, VIEW, WATCH, Op, Result, Site, Use
from samebits.recording.sbr.layout import BEFORE, Entry
from samebits.recording.scratch import Recording

#: How many ops are shown on each side of the first that differs.
NEARBY = 6

_RESULTS = {
    BEFORE: "the parameters as step {step} finds them",
    STEP: "the state after step {step}",
    FINAL: "the model at the end",
    OUTPUT: "the output of the model call{at}",
    SAVE: "what is saved{at}",
    READOUT: "the value read out{at}",
    WATCH: "the watched value '{label}'",
}


def site_of(row: AnyOp | Result | Entry | Use) -> Site | None:
    return None if row.file is None or row.line is None else Site(row.file, row.line)


def result_words(kind: str, step: int, label: str, site: Site | None) -> str:
    at = f" at {shown_site(site)}" if site else ""
    return _RESULTS.get(kind, "a result{at}").format(step=step, label=label, at=at)


def parts_words(differing: list[str], count: int) -> str:
    if count < 2 or not differing or not differing[0]:
        return ""
    return f": {len(differing)} of {count} tensors, {'among them' if differing[1:] else 'namely'} {differing[0]}"


def describe_result(difference: Difference, reference: Recording, other: Recording) -> FirstDifference:
    result, site, tensor = difference.result, site_of(difference.result), None
    text = result_words(result.kind, result.step, result.label, site)
    ours, theirs = (other, reference) if difference.other else (reference, other)
    if difference.is_unmatched:
        text += ", which only one run has"
    else:
        names = ours.part_names(result)
        differing = [names[at] for at in differing_parts(difference)]
        text, tensor = text + parts_words(differing, len(names)), next(iter(differing), None) or None
        if _has_it_later(theirs, result):
            text += ", which the other run has at a later turn of that line"
    return FirstDifference(text, ours.step_of(result), result.rank, site, tensor)


def _has_it_later(recording: Recording, result: Result) -> bool:
    twins = (recording.result((*result.key[:-1], result.nth + later)) for later in range(1, 100))
    return any(twin.digest == result.digest for twin in itertools.takewhile(bool, twins) if twin)


def describe(
    lab: Lab, reference: Trial, other: Trial, difference: Difference, located: Located | None
) -> FirstDifference:
    first = describe_result(difference, reference.recording, other.recording)
    if located is None:
        return first
    op = located.op
    detail, magnitude = op_detail(op, located.twin, _why_different(located)), None
    if values := kept_outputs(lab, reference, other, difference, located):
        magnitude = measure(*values)
        if values[0][3] != values[1][3]:
            detail += f"; its output has shape {values[0][3]} in one run and {values[1][3]} in the other"
    return dataclasses.replace(
        first,
        op=op.op,
        site=site_of(op),
        module=op.module,
        phase=op.phase,
        step=first.step if op.phase == "data" else located.ours.step_of(op),  # Workers load ahead.
        rank=op.rank,
        detail=detail,
        magnitude=magnitude if magnitude and magnitude.differing else None,
        around=tuple(_nearby(each, located) for each in located.ours.ops_around(op, NEARBY)),
    )


def _nearby(op: Op, located: Located) -> NearbyOp:
    twin = located.theirs.op(op.key)
    is_same = twin is not None and [digest for _, digest in op.outputs] == [digest for _, digest in twin.outputs]
    status = "only in one run" if twin is None else "same" if is_same else "differs"
    return NearbyOp(op.op, op.module, site_of(op), status, op.key == located.op.key)


def kept_outputs(
    lab: Lab, reference: Trial, other: Trial, difference: Difference, located: Located
) -> tuple[list[Any], list[Any]] | None:
    """Where the located op's output is kept, for each of the two runs."""
    if located.twin is None or (not located.op.kept and located.op.flags & VIEW):
        return None
    ours, theirs = (other, reference) if located.ours is other.recording else (reference, other)
    a, b = (_values(lab, *side, located.output, difference) for side in ((ours, located.op), (theirs, located.twin)))
    return (a, b) if a and b else None


def _values(lab: Lab, trial: Trial, op: Op, output: int, difference: Difference) -> list[Any] | None:
    """Where the op's output is kept, after running the trial again to keep it if need be."""
    kept = op.kept
    if kept is None:
        plan = dataclasses.replace(trial.plan, capture=list(op.key))
        again = lab.run(plan, "measuring the difference", horizon=difference).recording.op(op.key)
        kept = again.kept if again else None
    return kept[output] if kept and output < len(kept) else None


def op_detail(op: AnyOp, twin: AnyOp | None, why_different: str) -> str:
    if twin is None:
        return "only one of the runs makes this call"
    if op.flags & IMPORTED:
        return "the data that enters PyTorch here, from Python or NumPy, already differs"
    different = list(dict.fromkeys(name for name, _, _ in differing_inputs(op, twin)))
    same = [name for name in dict.fromkeys(name for name, _, _ in op.inputs) if name not in different]
    causes = [f"different {_listed(different)} ({why_different})"] if different else []
    if op.scalars != twin.scalars:
        causes.append(f"different arguments ({_short(op.scalars)} and {_short(twin.scalars)})")
    if len(op.inputs) != len(twin.inputs):
        causes.append(f"a different number of tensors ({len(op.inputs)} and {len(twin.inputs)})")
    if op.generator != twin.generator:
        causes.append("a generator in a different state")
    if not causes:
        return "the same inputs gave different outputs"
    return ", ".join(([f"same {_listed(same)}"] if same else []) + causes)


def _why_different(located: Located) -> str:
    """No earlier op made the inputs differ, or it would have been the first difference."""
    if located.arrived_elsewhere and not located.reads_fresh_memory:
        return "data that the other run has at another point"
    likeliest = "left unwritten since its allocation" if located.reads_fresh_memory else "another tensor"
    return f"{likeliest}, or written by NumPy, native code or another thread"


def _listed(names: list[str]) -> str:
    return " and ".join("input" if name == "self" else name for name in names)


def _short(text: str) -> str:
    return text if len(text) <= 40 else text[:37] + "..."
