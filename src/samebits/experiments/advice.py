"""Moves a finding inside a library to the line where the user can act, and says what to change there.

The line and the call are found without knowledge of the library. Only the table of remedies has some.
"""

from __future__ import annotations

import linecache
import re
from dataclasses import replace

from samebits import causes
from samebits.analysis.findings import Finding, shown_site
from samebits.experiments.lines import DifferingLine, call_at, first_differing_line
from samebits.experiments.trials import Divergence
from samebits.listing import listed
from samebits.probe.lines.facts import Call, Reached
from samebits.recording.facts import THROUGH_IMPORT, TimeLimit, Use
from samebits.recording.scratch import ScratchRecording
from samebits.sources import entropy, given_seeds, native, numpy_random, python_random, torch_random
from samebits.sources.memory import Unwritten

_STABLE = 'pass kind="stable" to {function}(), since the usual sort leaves ties in an order that follows the processor'
_KEEP_ORDER = "pass maintain_order=True to {function}(), or sort the result by its key"
#: By library and function. A library alone stands for all its functions.
_REMEDIES = {
    "numba": "call np.random.seed(...) and random.seed(...) inside a compiled function, since Numba has generators of "
    "its own, one for each thread, which a seed set from Python does not reach",
    "numpy.argsort": _STABLE,
    "optuna.create_study": "pass create_study() a seeded sampler, such as sampler=optuna.samplers.TPESampler(seed=0)",
    "pandas.argsort": _STABLE,
    "pandas.sort_index": _STABLE,
    "pandas.sort_values": _STABLE,
    "polars.group_by": _KEEP_ORDER,
    "polars.join": 'pass maintain_order="left_right" to join(), or sort the result by its key',
    "polars.unique": _KEEP_ORDER,
    "tokenizers": "train the tokenizer once, save it, and load that file in every run",
    "webdataset.shuffle": "pass seed=... to shuffle(), which the seed of the WebDataset does not reach",
}
_ONCE = "compute it once, and load it in every run"
_GLOBAL = (python_random.GLOBAL, numpy_random.GLOBAL)
NO_TIME_LIMIT = "give it a number of steps or trials in place of a time limit, and let it choose nothing by timings"
_BY_THE_CLOCK = {
    causes.CLOCK: (r"\w*(time_?(limit|budget)|max_?(run)?_?(time|sec))\w*", "work for a time", NO_TIME_LIMIT),
    causes.AUTOTUNING: (
        r"\w*(autotun|benchmark|planner|exhaustive)\w*",
        "choose its algorithm by timings",
        "let it choose without measuring, or save its choice and load that in every run",
    ),
}
_DRAWING = ("rand", "sample", "shuffle", "noise", "ransac")
_MOST_NAMES = 3


def remedy(call: Call | None) -> str | None:
    """The change that is known to make this call repeat."""
    if call is None:
        return None
    for function in call.functions:
        if known := _REMEDIES.get(f"{call.library}.{function}"):
            return known.format(function=function)
    return _REMEDIES.get(call.library)


def for_line(finding: Finding, line: DifferingLine) -> Finding:
    """One about a line whose value differs, for a reason that no experiment could pin. The cause is the likeliest."""
    if hinted := _by_wording(finding, line):
        return hinted
    line = _where_to_act(line, is_unseeded=not (line.is_reordered or line.is_threaded))
    call = line.call if line.call and line.call.is_installed else None
    who = line.call or (f"this line, for `{line.name}`," if line.name else "this line")
    cause, meaning = causes.UNKNOWN, f"{who} gives another value in each run, from something that samebits cannot pin"
    fix = f"look for a seed or a time limit among its options; or {_ONCE}"
    if call and (_seeding(call) or ((call.seeder or _draws(call)) and not line.is_reordered)) and not line.is_threaded:
        cause, fix = causes.UNSEEDED_RNG, _seeding(call) or _own_way(call)
        meaning = f"{who} seems to draw from a generator in native code, whose seed samebits cannot pin"
    elif line.is_reordered:
        cause, fix = causes.HASH_ORDER if call else cause, "sort what this line gives by a key that has no ties"
        meaning = f"{who} gives the same items in another order in each run, as a hash table or a pool of threads does"
    elif call and line.is_threaded:
        return for_threads(finding, line.threaded or call, is_reordered=False)
    return replace(finding, cause=cause, origin=line.site, meaning=meaning, fix=remedy(call) or fix)


def _by_wording(finding: Finding, line: DifferingLine) -> Finding | None:
    """Native code reads the clock unseen, but the options that make it do so have telling names."""
    for call in filter(None, [line.call, *line.earlier]):
        last = line.last_line if call is line.call else call.site.line
        text = "".join(linecache.getlines(call.site.file)[call.site.line - 1 : last])
        for cause, (words, what, fix) in _BY_THE_CLOCK.items():
            if call.is_installed and (found := re.search(words, text, re.IGNORECASE)):
                meaning = f"{call} seems to {what}, to judge by `{found[0]}`"
                return replace(finding, cause=cause, origin=call.site, meaning=meaning, fix=fix)
    return None


def for_time_limit(finding: Finding, recording: ScratchRecording) -> Finding:
    """One that has no lead yet gets a library's time limit that ran out, if there is one."""
    if finding.cause != causes.UNKNOWN or finding.origin or not (limits := recording.facts(TimeLimit)):
        return finding
    meaning = f"{limits[0].library} works here until its time is up, and may get further in one run than in another"
    return replace(finding, cause=causes.CLOCK, origin=limits[0].site, meaning=meaning, fix=NO_TIME_LIMIT)


def for_threads(finding: Finding, call: Call, *, is_reordered: bool) -> Finding:
    """One about a library's own threads."""
    what = "the same items in another order" if is_reordered else "another value"
    meaning = f"{call} works on several threads, which finish in any order, and gives {what} in each run"
    option = f", with {call.threads_parameter}=1" if call.threads_parameter else ""
    other = "sort what it gives by a key that has no ties" if is_reordered else _ONCE
    fix = remedy(call) or f"run it on one thread{option}; or {other}"
    return replace(finding, cause=causes.SCHEDULING_ORDER, origin=call.site, meaning=meaning, fix=fix)


def for_addresses(finding: Finding, line: DifferingLine) -> Finding:
    """One about a line that repeats with addresses fixed. That does not tell how they get into it."""
    if known := remedy(line.call):
        meaning = f"in {line.call}, {native.HASHES.meaning}"
        return replace(finding, cause=causes.HASH_ORDER, origin=line.site, meaning=meaning, fix=known)
    meaning = (
        f"what {line.call} gives follows addresses in memory, which change with every process: it may hash them, "
        "take one as a seed, or read memory that it has not written"
    )
    return replace(finding, cause=causes.ADDRESS_ORDER, origin=line.site, meaning=meaning, fix=_ONCE)


def for_task(finding: Finding, call: Call) -> Finding:
    """One about a call that the workers of a pool make."""
    meaning = f"what {call} gives depends on what its worker has done before, and it is luck which worker takes a task"
    fix = f"in each task, {_seeding(call) or _own_way(call)}"
    return replace(finding, cause=causes.SCHEDULING_ORDER, origin=call.site, meaning=meaning, fix=fix)


def for_knob(finding: Finding, culprit: Use, divergence: Divergence) -> Finding:
    """One about a knob, which `divergence` shows at work."""
    recording = divergence.other.recording
    if unwritten := [each for each in recording.facts(Unwritten) if each.knob == culprit.knob]:
        names = listed(list(dict.fromkeys(f"the {each.kind} `{each.name}`" for each in unwritten)), _MOST_NAMES)
        finding = replace(finding, meaning=f"{finding.meaning}: nothing fills {names}")
    if culprit.source == torch_random.GLOBAL:
        return _at_seed_copy(finding, divergence)
    if culprit.site is None or (culprit.weight == THROUGH_IMPORT and finding.cause == causes.UNSEEDED_RNG):
        line = first_differing_line(divergence)
        return _at_line(finding, culprit, line) if line else finding
    reached = next((each for each in recording.facts(Reached) if each.knob == culprit.knob), None)
    if reached is None:
        call = call_at(recording, culprit.site) if culprit.source == entropy.NATIVE_SEED else None
        if call is None:
            return finding
        reached = Reached(culprit.knob, call, None, False)
    call = _as_written(recording, reached.call)
    if finding.cause in (causes.UNSEEDED_RNG, causes.ENTROPY):
        return _at_owner(finding, culprit, reached._replace(call=call), call_at(recording, reached.maker))
    return replace(finding, meaning=f"in {call}, {finding.meaning}")


def _where_to_act(line: DifferingLine, *, is_unseeded: bool) -> DifferingLine:
    """That may be the call which set up the work that this line has done."""
    for call in [line.call, *line.earlier]:
        if call and (remedy(call) or (is_unseeded and _seeding(call))):
            return line if call is line.call else replace(line, site=call.site, call=call)
    return line


def _at_seed_copy(finding: Finding, divergence: Divergence) -> Finding:
    """PyTorch's seed may be read and passed on. Otherwise the first draw supplies the line."""
    line = first_differing_line(divergence)
    calls = [call for call in divergence.other.recording.facts(Call) if line and call.site == line.site]
    if line is None or not any("initial_seed" in call.functions for call in calls):
        return finding
    meaning = "this reads the seed of PyTorch's global generator, which the system chose since nothing has set it"
    return replace(finding, origin=line.site, meaning=meaning)


def _at_line(finding: Finding, culprit: Use, line: DifferingLine) -> Finding:
    """The knob has no line of its own, or only that of an import."""
    line = _where_to_act(line, is_unseeded=finding.cause == causes.UNSEEDED_RNG)
    meaning, fix = finding.meaning, finding.fix
    if culprit.site is not None and culprit.source in _GLOBAL:
        meaning = f"this uses a value that the import at {shown_site(culprit.site)} drew before there was a seed"
        fix = f"seed `{culprit.source.name}` before that import, or pass the value yourself"
        return replace(finding, origin=line.site, meaning=meaning, fix=fix)
    if culprit.site is not None:
        meaning = f"this draws from a generator that the import at {shown_site(culprit.site)} made without a seed"
    if finding.cause == causes.UNSEEDED_RNG and line.call:
        usual = fix if culprit.source in _GLOBAL else _own_way(line.call)
        fix = remedy(line.call) or _seeding(line.call) or usual
    elif culprit.source == native.HASHES:
        fix = remedy(line.call) or fix
    return replace(finding, origin=line.site, meaning=f"in {line.call}, {meaning}" if line.call else meaning, fix=fix)


def _at_owner(finding: Finding, culprit: Use, reached: Reached, maker: Call | None) -> Finding:
    """A library may make its generator only when it first draws, long after the call that takes the seed."""
    call, is_global = reached.call, culprit.source in _GLOBAL
    if is_global and reached.is_in_worker:
        meaning = f"in a process that {call.library} starts, which your seeds do not reach, {finding.meaning}"
        fix = "seed that generator in each worker, as at the top of the function of yours that it runs"
        return replace(finding, origin=maker.site if maker else finding.origin, meaning=meaning, fix=fix)
    if maker and maker.library == call.library and not call.seed_parameter:
        known = remedy(maker) or _seeding(maker)
        if is_global and known:
            fix = f"{known} at {shown_site(maker.site)}; or {finding.fix}"
            return replace(finding, meaning=f"in {call}, {finding.meaning}", fix=fix)
        if not is_global and (known or not reached.calls_owner):
            meaning = f"in {maker}, {finding.meaning.replace(' here', '')}; it is first used at {shown_site(call.site)}"
            seeding = reached.seeder and f"call {reached.seeder}(...) on that part of what this line makes"
            return replace(finding, origin=maker.site, meaning=meaning, fix=known or seeding or _own_way(maker))
    fix = finding.fix if is_global else _own_way(call)
    if finding.cause == causes.ENTROPY and not call.seeder:
        fix = f"give {call.library} a seed or ids of your own, or let nothing be ordered by the ids that it makes"
    if culprit.source == given_seeds.CHOSEN:
        fix = f"{fix}; if it has one, try another, since some libraries take 0 or -1 for none"
    fix = remedy(call) or _seeding(call) or fix
    return replace(finding, meaning=f"in {call}, {finding.meaning}", fix=fix)


def _as_written(recording: ScratchRecording, call: Call) -> Call:
    """The stack has only one call of a chain, and that under the name of its decorator."""
    written = call_at(recording, call.site)
    if written and written.library == call.library and written.functions:
        return call if call.seed_parameter and call.functions else written
    return call


def _draws(call: Call) -> bool:
    return any(word in function.lower() for function in call.functions for word in _DRAWING)


def _seeding(call: Call | None) -> str | None:
    if call is None or not (call.seed_parameter and call.functions):
        return None
    return f"pass {call.seed_parameter}=... to {call.functions[0]}()"


def _own_way(call: Call) -> str:
    if call.seeder:
        return f"call {call.seeder}(...) before this line"
    return f"give {call.library} a seed in its own way, which those of Python, NumPy and PyTorch are not; or {_ONCE}"
