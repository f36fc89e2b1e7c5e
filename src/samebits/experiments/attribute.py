"""Words a finding from what the experiments showed: its cause, its origin, its evidence and its fix."""

from __future__ import annotations

import dataclasses

from samebits.analysis.compare import Difference
from samebits.analysis.describe import site_of
from samebits.analysis.findings import Finding, FirstDifference, shown_path, shown_site
from samebits.analysis.locate import Located, first_differing_draw
from samebits.experiments.suspects import leak_of
from samebits.experiments.verdict import notable_caches
from samebits.plan import EVERYWHERE
from samebits.recording.events import IN_PLACE, THROUGH_IMPORT, WORKER, Leak, Site, Use
from samebits.recording.scratch import Recording

_REDUCTION = "this op gives different outputs for equal inputs, since its threads add in the order in which they arrive"
_ARRIVAL = "what several {} produce is taken in the order in which it arrives"
_ARRIVAL_FIX = "tag each item with its index, and put the items in that order before using them"


def name_of(uses: list[Use]) -> str:
    """For the progress line."""
    site = site_of(uses[0])
    name = leak_of(uses[0]).name + (f" at {shown_site(site)}" if site else "")
    return name if len(uses) == 1 else f"{name} and {len(uses) - 1} more"


def timing_note(difference: Difference) -> str:
    site = site_of(difference.result)
    where = f" at {shown_site(site)}" if site else ""
    return f"all of the {difference.result.kind}{where}: it was taken for a timing, since only it follows the clock"


def proof(change: str) -> str:
    return f"{change} and nothing else, the results change; each of the two settings repeats exactly"


def unsteady(change: str) -> str:
    return f"{change} the results change, but not in the same way each time, which points to a race"


def forced(
    culprit: Use, first: FirstDifference, located: Located | None, baseline: Recording, turned: Recording
) -> Finding:
    """A knob that both settings were shown to repeat, and to differ from each other."""
    leak = leak_of(culprit)
    evidence = proof(f"with {leak.pin} changed")
    cure = None if leak.cause == "unseeded-rng" and culprit.odds == THROUGH_IMPORT else leak.cure
    finding = Finding(leak.cause, True, site_of(culprit), leak.meaning, evidence, leak.fix, first, cure)
    if leak.control == "threads":
        return _among_threads(finding, located, baseline, turned)
    if finding.origin is None and leak.cause == "unseeded-rng" and located and (draw := first_differing_draw(located)):
        finding = dataclasses.replace(finding, origin=site_of(draw))
    for name, file, line in (fact.value for fact in baseline.facts("late-seed")):
        if name == leak.name:
            meaning = f"{leak.meaning}; the seed at {shown_site(Site(file, line))} comes too late"
            return dataclasses.replace(finding, meaning=meaning)
    return finding


def _among_threads(finding: Finding, located: Located | None, baseline: Recording, turned: Recording) -> Finding:
    """Tells threads that disturb each other's work from threads whose finished work is taken in a free order."""
    if located is not None:
        op = located.op
        if located.generator_differs:
            meaning = "several threads draw from the generator used here, and nothing orders their draws"
            fix = "give each thread a seeded generator of its own"
            return dataclasses.replace(finding, origin=site_of(op) or finding.origin, meaning=meaning, fix=fix)
        in_thread = op.lane != op.process
        if in_thread and (op.flags & IN_PLACE or not located.theirs.mentions(op.outputs[located.output][1])):
            return finding
    merges = baseline.facts("merge")
    if not merges and not turned.facts("several-threads"):
        return finding
    origin = Site(*merges[0].value) if merges else finding.origin
    meaning = _ARRIVAL.format("threads" if merges else "threads started here")
    return dataclasses.replace(finding, cause="scheduling-order", origin=origin, meaning=meaning, fix=_ARRIVAL_FIX)


def by_counts(finding: Finding, agreeing: int, proved: bool) -> Finding:
    evidence = f"2 runs with only threads left free differ; with threads run one at a time, {agreeing} runs agree"
    return dataclasses.replace(finding, evidence=evidence, proved=proved)


def _by_pin(pin: str, agreeing: int) -> str:
    pinned = f"with {pin}, {agreeing} runs agree" if agreeing > 1 else "the pin is unconfirmed"
    return f"2 runs with every other source pinned differ here; {pinned}"


def reduction(first: FirstDifference, line: str, agreeing: int, *, proved: bool) -> Finding:
    where = "everywhere" if line == EVERYWHERE else "on this line alone"
    evidence = _by_pin(f"deterministic algorithms {where}", agreeing)
    fix = "call torch.use_deterministic_algorithms(True) at the start"
    return Finding("parallel-reduction", proved, first.site, _REDUCTION, evidence, fix, first, "" if proved else None)


def autotuning(first: FirstDifference, recording: Recording, agreeing: int, *, proved: bool) -> Finding:
    origin = next((Site(*fact.value) for fact in recording.facts("benchmark") if fact.value), first.site)
    meaning = "cudnn.benchmark is switched on, so timings choose the algorithm, and each one rounds in its own way"
    evidence, fix = _by_pin("cudnn.benchmark kept off", agreeing), "leave torch.backends.cudnn.benchmark at False"
    return Finding("autotuning", proved, origin, meaning, evidence, fix, first)


def unforced(first: FirstDifference, located: Located | None, pinned: Recording, again: Recording) -> Finding:
    """Runs with everything pinned still differ. The ops suggest a cause, and nothing can confirm it."""

    def finding(cause: str, origin: Site | None, meaning: str, seen: str, fix: str) -> Finding:
        evidence = f"2 runs with every known source pinned differ{seen}"
        return Finding(cause, False, origin, meaning, evidence, fix, first)

    if located is not None and located.shared_write is not None:
        return finding(
            "data-race",
            site_of(located.shared_write),
            "this writes to a tensor that processes share, and nothing orders their writes",
            ", after writes to shared memory; samebits cannot order processes",
            "give each process a copy of its own, and combine the copies in a fixed order",
        )
    if located is not None and located.same_arguments and located.op.op.startswith("aten."):
        seen = ", at an op with equal inputs; PyTorch's deterministic algorithms don't change that"
        return finding(
            "parallel-reduction", first.site, _REDUCTION, seen, "use another op here, or run it on one thread"
        )
    for leak, file, line in (fact.value for run in (pinned, again) for fact in run.facts("unpinned")):
        leak = Leak(**leak)
        return finding(
            leak.cause, file and Site(file, line), leak.meaning, f"; {leak.pin} could not be pinned", leak.fix
        )
    if any("joblib" in fact.value for fact in pinned.facts("not-observed")):
        meaning = "the program uses joblib or Ray, whose workers take tasks as they come and keep state between them"
        fix = "seed each task from an argument that is passed to it"
        return finding("scheduling-order", None, meaning, "; samebits cannot order those workers", fix)
    children = [p for p in pinned.processes() if p.role != WORKER and "/process-" in p.process]
    if located is not None and len(children) > 1 and located.arrived_elsewhere:
        seen = ", with the same data at different points; samebits cannot order processes"
        return finding("scheduling-order", first.site, _ARRIVAL.format("processes"), seen, _ARRIVAL_FIX)
    meaning = "something that samebits cannot pin reaches a result"
    arguments = [{fact.value for fact in run.facts("started")} for run in (pinned, again)]
    seen = "; Python was started with different arguments in each" if arguments[0] != arguments[1] else ""
    return finding("unknown", None, meaning, seen, _look_at(first))


def unexplained(first: FirstDifference, why: str, verdict_run: Recording) -> Finding:
    evidence = f"the verdict runs differ, but {why}"
    if caches := notable_caches(verdict_run):
        meaning = f"the first run wrote to the cache {shown_path(caches[0])}, which later runs found filled"
        fix = "make the results the same with a cold cache and a warm one"
        return Finding("leftover-state", False, None, meaning, evidence, fix, first)
    meaning = "the difference is rare, or comes from outside the program: a database, the network, a changed file"
    return Finding("unknown", False, None, meaning, evidence, _look_at(first), first)


def not_looked_into(first: FirstDifference) -> Finding:
    """The experiments say nothing about the program, since our probe failed in them."""
    meaning = "the cause could not be looked for"
    evidence = "the verdict runs differ, but samebits itself failed in the experiments"
    return Finding("unknown", False, None, meaning, evidence, _look_at(first), first)


def _look_at(first: FirstDifference) -> str:
    where = f"what {shown_site(first.site)} is given" if first.site else "what the first difference depends on"
    return f"follow {where} back to the command line, native code, a device, a socket or another process"
