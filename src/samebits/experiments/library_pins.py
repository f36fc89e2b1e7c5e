"""The last pins for a library whose work differs though every knob is held: its threads, its clock, and addresses.

No search is made under them. Whatever a knob changes also moves what is allocated after it, so in a program that
depends on addresses every knob would seem guilty.
"""

from __future__ import annotations

import itertools
import linecache
import re
from dataclasses import replace

from samebits import causes
from samebits.analysis.findings import Finding
from samebits.experiments import advice, noise, pools
from samebits.experiments.baseline import AGREEING_RUNS
from samebits.experiments.lines import DifferingLine, call_at, first_differing_line, most_threaded, statement_at
from samebits.experiments.trials import Divergence, Trials
from samebits.plan import Plan
from samebits.probe.lines.facts import Call, Work
from samebits.recording.facts import TimeLimit
from samebits.recording.scratch import ScratchRecording
from samebits.runtime.readings import CLOCK, readings_in
from samebits.sources import environment, native, single_workers

_AGAINST_LUCK = 7
#: What sizes the pools of OpenMP, Arrow, the BLAS libraries, Rust's rayon, polars, Numba and joblib.
_POOLS = (
    environment.THREAD_COUNT,
    *environment.OTHER_THREAD_COUNTS,
    "OMP_THREAD_LIMIT",
    "OPENBLAS_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "NUMBA_NUM_THREADS",
    "LOKY_MAX_CPU_COUNT",
)
_LIMIT = re.compile("time|budget|seconds|deadline|duration", re.IGNORECASE)


def try_pins(trials: Trials, finding: Finding, divergence: Divergence, turned: Plan) -> Finding:
    """`finding` is about two pinned runs that differ. It is proved if one of these pins makes runs agree.

    `turned` is their plan with the knobs turned that are not yet explained.
    """
    located = divergence.located
    if located and (located.same_arguments or located.shared_write):
        return finding
    line, pins = first_differing_line(divergence), _Pins(trials, divergence, finding)
    if (timed := _timed_call(divergence, line)) and (found := pins.same_clock(timed)):
        return found
    if (guess := _if_workers_are_at_fault(finding, divergence, line)) and (found := pins.one_thread(guess, turned)):
        return found
    if line is None or line.call is None or not line.call.is_installed:
        return advice.for_time_limit(finding, divergence.first.recording)
    is_known = line.is_reordered or (line.threaded and line.threaded.threads_parameter)  # So is the fix.
    if is_known or finding.cause not in (causes.UNKNOWN, causes.SCHEDULING_ORDER):
        return finding
    return pins.fixed_addresses(line) or finding


def _if_workers_are_at_fault(finding: Finding, divergence: Divergence, line: DifferingLine | None) -> Finding | None:
    """What to say then. Their work may have reached the line through a file."""
    recording = divergence.other.recording
    own = line.call if line and line.call and line.call.is_installed else None
    if own and pools.is_run_by_workers(recording, own.site):
        return advice.for_task(finding, own)
    call = (line and line.threaded) or (own if line and line.is_reordered else None) or most_threaded(recording) or own
    return call and advice.for_threads(finding, call, is_reordered=bool(line and line.is_reordered))


def _timed_call(divergence: Divergence, line: DifferingLine | None) -> Call | None:
    """A call that kept reading the clock. Most do so only for a log, so something else must speak for it too."""
    recording = divergence.first.recording
    timed = [work.site for work in recording.facts(Work) if work.readings > 1]
    timed += [limit.site for limit in recording.facts(TimeLimit)]
    calls = [call for site in timed if (call := call_at(recording, site)) and call.functions]
    on_the_way = [line.call, *line.earlier] if line else []
    if feeding := next((call for call in calls if call in on_the_way), None):
        return feeding
    return next((call for call in calls if call.is_installed and _has_limit(recording, call)), None)


def _has_limit(recording: ScratchRecording, call: Call) -> bool:
    statement = statement_at(recording, call.site)
    lines = linecache.getlines(call.site.file)[call.site.line - 1 : statement.last_line if statement else 0]
    return bool(_LIMIT.search("".join(lines)))


class _Pins:
    def __init__(self, trials: Trials, divergence: Divergence, finding: Finding) -> None:
        self._trials, self._first, self._finding = trials, divergence.first, finding
        self._plan, self._difference = divergence.other.plan.but(ops=False), divergence.difference
        # If one of the two values has come up twice without a pin, there may be few, and runs may agree by luck.
        sides = (self._difference, self._difference.swapped())
        has_few_values = any(sum(trial.repeats(side) for trial in trials.all) > 1 for side in sides)
        self._count = _AGAINST_LUCK if has_few_values else AGREEING_RUNS

    def _agreeing(self, plans: list[Plan], purpose: str, *, may_depart: int = 0) -> int:
        """The most runs of these plans, in turn, that have one value. It stops once too many have another."""
        runs, agreeing = [], 0
        for plan in itertools.islice(itertools.cycle(plans), self._count):
            runs.append(self._trials.run(plan, purpose, up_to=self._difference))
            values = filter(None, (trial.as_other_side(self._difference) for trial in runs if not trial.broke))
            agreeing = max((sum(trial.repeats(value) for trial in runs) for value in values), default=0)
            if len(runs) - agreeing > may_depart:
                return 0
        return agreeing

    def same_clock(self, call: Call) -> Finding | None:
        """Libraries are played the times that they read in the first of the two runs, and its value must come back."""
        recording, wanted = self._first.recording, self._difference.swapped()
        readings = noise.saved(readings_in(recording, CLOCK), recording.folder / "clock.json")
        plan, purpose = self._plan.but(readings=readings), "with the times that libraries read held still"
        if not all(self._trials.run(plan, purpose, up_to=wanted).repeats(wanted) for _ in range(self._count - 1)):
            return None
        return replace(
            self._finding,
            cause=causes.CLOCK,
            proved=True,
            origin=call.site,
            meaning=f"{call} reads the clock, and a result depends on it",
            evidence=f"2 runs with every other source pinned differ; {purpose}, {self._count} runs agree",
            fix=advice.NO_TIME_LIMIT,
        )

    def one_thread(self, guess: Finding, turned: Plan) -> Finding | None:
        """Every other run turns the knobs. Else a pinned hash table or seed could pass for the work of threads."""
        variables = dict.fromkeys(_POOLS, "1")
        control = sorted({*self._plan.inputs.control, single_workers.CONTROL})
        plans = [plan.but(window=None, environment=variables, control=control) for plan in (self._plan, turned)]
        if not self._agreeing(plans, "with libraries on one thread"):
            return None
        evidence = (
            "2 runs with every other source pinned differ; with every library on one thread and every pool at one "
            f"worker, {self._count} runs agree, whatever else is varied"
        )
        return replace(guess, proved=True, evidence=evidence)

    def fixed_addresses(self, line: DifferingLine) -> Finding | None:
        """Threads take their memory in any order, so one run may still depart from the others."""
        plan = self._plan.but(control=sorted({*self._plan.inputs.control, native.CONTROL, native.ADDRESSES}))
        if not (agreeing := self._agreeing([plan], "with addresses fixed", may_depart=1)):
            return None
        evidence = (
            "2 runs with every other source pinned differ, first in the value of this line; with the addresses and "
            f"random bytes that native code gets held still, {agreeing} of {self._count} runs agree"
        )
        return replace(advice.for_addresses(self._finding, line), proved=agreeing == self._count, evidence=evidence)
