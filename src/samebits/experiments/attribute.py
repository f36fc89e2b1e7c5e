"""Words a finding from what the experiments showed: its cause, its origin, its evidence and its fix."""

from __future__ import annotations

import dataclasses

from samebits import causes
from samebits.analysis.findings import Finding, FirstDifference, at_site, shown_path, shown_site
from samebits.experiments import advice
from samebits.experiments.lines import DifferingLine, first_differing_line
from samebits.experiments.pools import pool_behind
from samebits.experiments.races import among_processes
from samebits.experiments.skipped_seeds import skipped_seed
from samebits.experiments.trials import Divergence
from samebits.experiments.verdict import notable_caches
from samebits.listing import listed
from samebits.plan import EVERYWHERE, STRICTLY
from samebits.recording.facts import THROUGH_IMPORT, Process, Source, Started, TimeLimit, Unpinned, Use
from samebits.recording.model import IN_PLACE, WORKER, Site
from samebits.recording.scratch import ScratchRecording
from samebits.sources._seeds import LateSeed
from samebits.sources.processes import PROCESSES
from samebits.sources.reductions import Benchmark, needs_strictness
from samebits.sources.threads import Merge, SeveralThreads

_REDUCTION = "this op gives different outputs for equal inputs, since its threads add in the order in which they arrive"
_ARRIVAL = "what several {} produce is taken in the order in which it arrives"
_ARRIVAL_FIX = "tag each item with its index, and put the items in that order before using them"


def name_of(uses: list[Use]) -> str:
    """For the progress line."""
    return listed([use.source.name + at_site(use.site) for use in uses], 1)


def varied(source: Source, origin: Site | None, first: FirstDifference, change: str, *, proved: bool) -> Finding:
    """A `change` makes a difference. It is `proved` if it makes the very same one each time."""
    evidence = f"{change} the results change, but not in the same way each time, which points to a race"
    if proved:
        evidence = f"{change} and nothing else, the results change; each of the two settings repeats exactly"
    return Finding(source.cause, proved, origin, source.meaning, evidence, source.fix, first, source.cure)


def forced(culprit: Use, first: FirstDifference, divergence: Divergence, baseline: ScratchRecording) -> Finding:
    """A knob that both settings were shown to repeat, and to differ from each other."""
    source, located = culprit.source, divergence.located
    finding = varied(source, culprit.site, first, f"with {source.pin} changed", proved=True)
    if source == PROCESSES:
        return among_processes(finding, divergence)
    if source.control == "threads":
        return _among_threads(finding, divergence, baseline)
    finding = advice.for_knob(finding, culprit, divergence)
    if source.cause != causes.UNSEEDED_RNG:
        return finding
    if culprit.weight == THROUGH_IMPORT:
        finding = dataclasses.replace(finding, cure=None)
    drawn = next((use.time for use in divergence.other.recording.uses() if use.knob == culprit.knob), 0)
    if not finding.origin and located and (draw := located.first_differing_draw()):
        finding, drawn = dataclasses.replace(finding, origin=draw.site), draw.time
    for seed in baseline.facts(LateSeed):
        if seed.source == source:
            meaning = f"{finding.meaning}; the seed at {shown_site(seed.site)} comes too late"
            return dataclasses.replace(finding, meaning=meaning)
    if skipped := skipped_seed(divergence.other.recording, source, drawn):
        meaning = "this condition keeps the seeding from running, so a global generator is used without a seed"
        fix = "seed in every run; if 0 is a valid seed, test `is not None`"
        if skipped.function:
            meaning = f"nothing calls {skipped.function}(), so a global generator is used without a seed"
            fix = "call it at the start"
        return dataclasses.replace(finding, origin=skipped.site, meaning=meaning, fix=fix)
    return finding


def _among_threads(finding: Finding, divergence: Divergence, baseline: ScratchRecording) -> Finding:
    """Tells threads that disturb each other's work from threads whose finished work is taken in a free order."""
    if located := divergence.located:
        op = located.op
        if located.generator_differs:
            meaning = "several threads draw from the generator used here, and nothing orders their draws"
            fix = "give each thread a seeded generator of its own"
            return dataclasses.replace(finding, origin=op.site or finding.origin, meaning=meaning, fix=fix)
        in_thread = op.lane != op.process
        if in_thread and (op.flags & IN_PLACE or not located.matching.turns_up_elsewhere(op.made[located.output])):
            return finding
    merges = baseline.facts(Merge)
    if not merges and not divergence.other.recording.facts(SeveralThreads):
        return finding
    origin = merges[0].site if merges else finding.origin
    meaning = _ARRIVAL.format("threads" if merges else "threads started here")
    return dataclasses.replace(finding, cause=causes.SCHEDULING_ORDER, origin=origin, meaning=meaning, fix=_ARRIVAL_FIX)


def by_counts(finding: Finding, agreeing: int, proved: bool) -> Finding:
    """A race that only threads left free would show."""
    evidence = f"2 runs with only threads left free differ; with threads run one at a time, {agreeing} runs agree"
    return dataclasses.replace(finding, evidence=evidence, proved=proved)


def _by_pin(pin: str, agreeing: int) -> str:
    pinned = f"with {pin}, {agreeing} runs agree" if agreeing > 1 else "the pin is unconfirmed"
    return f"2 runs differ here, though the op has equal inputs in them; {pinned}"


def reduction(first: FirstDifference, line: str, agreeing: int, *, proved: bool) -> Finding:
    """An op that deterministic algorithms hold still."""
    where = "everywhere" if line in (EVERYWHERE, STRICTLY) else "on this line alone"
    evidence = _by_pin(f"deterministic algorithms {where}", agreeing)
    fix = "call torch.use_deterministic_algorithms(True) at the start"
    if line == STRICTLY or needs_strictness(first.op or ""):
        fix += ", without warn_only"
    cure = "" if proved else None
    return Finding(causes.PARALLEL_REDUCTION, proved, first.site, _REDUCTION, evidence, fix, first, cure)


def autotuning(first: FirstDifference, recording: ScratchRecording, agreeing: int, *, proved: bool) -> Finding:
    """An op that keeping `cudnn.benchmark` off holds still."""
    origin = next((fact.site for fact in recording.facts(Benchmark) if fact.site), first.site)
    meaning = "cudnn.benchmark is switched on, so timings choose the algorithm, and each one rounds in its own way"
    evidence, fix = _by_pin("cudnn.benchmark kept off", agreeing), "leave torch.backends.cudnn.benchmark at False"
    return Finding(causes.AUTOTUNING, proved, origin, meaning, evidence, fix, first)


def unforced(first: FirstDifference, divergence: Divergence) -> Finding:
    """Runs with everything pinned still differ. The ops suggest a cause, and nothing can confirm it."""
    located, pinned, again = divergence.located, divergence.first.recording, divergence.other.recording

    def finding(cause: causes.Cause, origin: Site | None, meaning: str, seen: str, fix: str) -> Finding:
        evidence = f"2 runs with every known source pinned differ{seen}"
        return Finding(cause, False, origin, meaning, evidence, fix, first)

    if located is not None and located.shared_write is not None:
        meaning = "this writes to a tensor that processes share, and nothing orders their writes"
        seen = ", after writes to shared memory; samebits could not order these processes"
        fix = "give each process a copy of its own, and combine the copies in a fixed order"
        return finding(causes.DATA_RACE, located.shared_write.site, meaning, seen, fix)
    if located is not None and located.same_arguments and located.op.name.startswith("aten."):
        seen = ", at an op with equal inputs; PyTorch's deterministic algorithms don't change that"
        fix = "use another op here, or run it on one thread"
        return finding(causes.PARALLEL_REDUCTION, first.site, _REDUCTION, seen, fix)
    for source, site in pinned.facts(Unpinned) + again.facts(Unpinned):
        return finding(source.cause, site, source.meaning, f"; {source.pin} could not be pinned", source.fix)
    line = first_differing_line(divergence)
    if pool := pool_behind(divergence, line):
        meaning = f"{pool.call} runs {pool.function}() on several workers, and nothing orders them"
        fix = "ask it to keep the order, or give it one worker; let each call draw only from a generator of its own"
        seen = "; samebits cannot order a library's workers"
        return finding(causes.SCHEDULING_ORDER, pool.call.site, meaning, seen, fix)
    children = [p for p in pinned.facts(Process) if p.role != WORKER and "/process-" in p.name]
    if located is not None and len(children) > 1 and located.arrived_elsewhere:
        seen = ", with the same data at different points; samebits could not order these processes"
        return finding(causes.SCHEDULING_ORDER, first.site, _ARRIVAL.format("processes"), seen, _ARRIVAL_FIX)
    meaning = "something that samebits cannot pin reaches a result"
    is_started_alike = set(pinned.facts(Started)) == set(again.facts(Started))
    seen = "" if is_started_alike else "; Python was started with different arguments in each"
    if line:
        unknown = finding(causes.UNKNOWN, line.site, meaning, f", first in the value of this line{seen}", "")
        return advice.for_line(unknown, line)
    return finding(causes.UNKNOWN, None, meaning, seen, _look_at(first))


def unexplained(first: FirstDifference, why: str, verdict_run: ScratchRecording, line: DifferingLine | None) -> Finding:
    """No experiment has told anything. `line` is the likeliest."""
    evidence = f"the verdict runs differ, but {why}"
    if caches := notable_caches(verdict_run):
        meaning = f"the first run wrote to the cache {shown_path(caches[0])}, which later runs found filled"
        fix = "make the results the same with a cold cache and a warm one"
        return Finding(causes.LEFTOVER_STATE, False, None, meaning, evidence, fix, first)
    meaning = "the difference is rare, or comes from outside the program: a database, the network, a changed file"
    finding = Finding(causes.UNKNOWN, False, None, meaning, evidence, _look_at(first), first)
    if line is None or verdict_run.facts(TimeLimit):
        return advice.for_time_limit(finding, verdict_run)
    finding = advice.for_line(
        dataclasses.replace(finding, evidence=f"{evidence}; this line is only the likeliest"), line
    )
    return dataclasses.replace(finding, meaning=finding.meaning.replace("in each run", "now and then"))


def not_looked_into(first: FirstDifference) -> Finding:
    """The experiments say nothing about the program, since our probe failed in them."""
    meaning = "the cause could not be looked for"
    evidence = "the verdict runs differ, but samebits itself failed in the experiments"
    return Finding(causes.UNKNOWN, False, None, meaning, evidence, _look_at(first), first)


def _look_at(first: FirstDifference) -> str:
    where = f"what {shown_site(first.site)} is given" if first.site else "what the first difference depends on"
    return f"follow {where} back to the command line, native code, a device, a socket or another process"
