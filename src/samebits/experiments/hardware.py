"""Tells why an op gave different outputs for equal inputs: by its nature, by a passing fault, or by a bad core."""

from __future__ import annotations

import re
from collections import Counter

from samebits import causes
from samebits.analysis.findings import Finding
from samebits.analysis.locate import same_arguments
from samebits.experiments.trials import Divergence, Trials
from samebits.recording.facts import Replays, signature

_CAUSE = causes.Cause("hardware-fault", causes.HARDWARE)
#: Ops whose threads race. On a busy machine they may not do so in any replay, and that must not look like a fault.
_RACING = re.compile(r"aten\._*(unsafe_)?(index|put|scatter|max_unpool|bincount|histc|embedding_(bag|dense))|atomic")
#: More odd outputs than this share are no accident.
_RARE = 0.1
#: An op that hangs on something in its process, such as an address, repeats too. So several processes must agree.
_PROCESSES, _MOST_TRIALS = 2, 4
_MEANING = "this op gives one output again and again, and once gave another for the same inputs"
_FIX = (
    "test the memory and the processor, and try another machine; if it shows there too, suspect this op's native code"
)


def fault_at(trials: Trials, divergence: Divergence) -> Finding | None:
    """None if the located op varies by nature or by plan, or if replays say nothing."""

    def finding(meaning: str, evidence: str, fix: str, *, proved: bool) -> Finding:
        return Finding(_CAUSE, proved, None, meaning, evidence, fix, trials.describe(divergence))

    assert divergence.located and divergence.located.counterpart
    op, plans = divergence.located.op, [divergence.first.plan, divergence.other.plan]
    recorded = {signature(each.made) for each in (op, divergence.located.counterpart)}
    confirming: list[list[str]] = []
    for _ in range(_MOST_TRIALS):
        plan = plans[len(confirming)].but(replay=list(op.key))
        trial = trials.run(plan, "replaying the op", up_to=divergence.difference)
        if (replays := next(iter(trial.recording.facts(Replays)), None)) is None:
            return None
        trials.conclude(f"{len(replays.together)} replays give {len(set(replays.together))} different outputs")
        if cores := _bad_cores(replays):
            return finding(*cores, proved=True)
        odd, odd_alone = _odd(replays.together), sum(map(_odd, replays.by_core.values()))
        count = len(replays.together) + sum(map(len, replays.by_core.values()))
        only_among_threads = replays.threads != 1 and odd > 1 and not odd_alone
        if _RACING.search(op.name) or only_among_threads or odd + odd_alone > _RARE * count:
            return None
        if odd_alone:
            evidence = f"2 runs differ here; of {count} replays {odd + odd_alone} departed, on one thread too"
            return finding(_MEANING, evidence, _FIX, proved=False)
        if same_arguments(op, trial.recording.op(op.key)):
            confirming.append(replays.together)
            if len(usual := set(map(_usual, confirming))) > 1 or not usual <= recorded:
                return None
            if len(confirming) == _PROCESSES:
                evidence = (
                    f"2 runs differ here; {sum(map(len, confirming))} replays in {_PROCESSES} more runs side with one "
                    "of them, and no core departs from the others"
                )
                return finding(_MEANING, evidence, _FIX, proved=False)
    return None


def _usual(outputs: list[str]) -> str:
    return Counter(outputs).most_common(1)[0][0]


def _odd(outputs: list[str]) -> int:
    return len(outputs) - outputs.count(_usual(outputs))


def _bad_cores(replays: Replays) -> tuple[str, str, str] | None:
    """The meaning, the evidence and the fix, if each core repeats itself and they do not all agree."""
    if any(_odd(outputs) > _RARE * len(outputs) for outputs in replays.by_core.values()):
        return None
    camps: dict[str, list[str]] = {}
    for core, outputs in replays.by_core.items():
        camps.setdefault(_usual(outputs), []).append(core)
    if len(camps) < 2:
        return None
    most, *others = sorted(camps.values(), key=len, reverse=True)
    each = min(map(len, replays.by_core.values()))
    evidence = f"replayed {each} times on each of {len(replays.by_core)} cores alone, each core repeats its own output"
    if len(most) == len(others[0]):
        meaning = f"cores {most[0]} and {others[0][0]} always give different outputs here, so one of them is wrong"
        return meaning, evidence, "compare each (taskset) with another machine, and take the wrong one out of service"
    bad = ", ".join(core for camp in others for core in camp)
    meaning = f"core {bad} always gives another output here than the other {len(most)} cores do"
    return meaning, evidence, f"take that core out of service; until then: taskset -c {','.join(most)}"
