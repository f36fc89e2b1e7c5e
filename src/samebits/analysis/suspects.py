"""Sets a difference between two recordings against what changed. Each cause is a suspect, and none is proved."""

from __future__ import annotations

import dataclasses

from samebits import causes
from samebits.analysis.changes import own_read, withheld
from samebits.analysis.findings import Change, Finding, FirstDifference
from samebits.analysis.locate import Located
from samebits.listing import listed
from samebits.recording.model import IMPORTED, Site
from samebits.recording.sbr.reader import SbrRecording
from samebits.runtime.portability import ALLOWED

#: For each cause: what it means, and how to test it.
_WORDS = {
    causes.CODE_CHANGE: (
        "the two runs were not given the same program",
        "go back to the first run's code and arguments; git bisect run with samebits verify --bisect finds the commit; "
        "if the change was meant to compute the same, samebits compare OLD NEW tells rounding from a bug",
    ),
    causes.DATA_CHANGE: ("the two runs did not read the same data", "restore those files, and verify again"),
    causes.ENVIRONMENT: (
        "the program read an environment variable that differs between the two runs",
        "give it the first run's value, and verify again; samebits check --vary-env NAME=VALUE tests this cause",
    ),
    causes.LIBRARY_VERSION: (
        "the two runs had other libraries or settings",
        "install the first run's versions and settings, and verify again",
    ),
    causes.AUTOTUNING: (
        "algorithms were chosen by timing them",
        "switch cudnn.benchmark and autotuning off, as samebits run does",
    ),
    causes.INSTRUCTION_SET: (
        "the two runs had other processors or instruction sets",
        "record both with --portable; samebits check --vary isa tests this cause",
    ),
    causes.THREAD_COUNT: (
        "the two runs had different numbers of threads",
        "record both with one count (--pinned --threads N) or with --portable; "
        "samebits check --vary threads tests this cause",
    ),
    causes.WORLD_SIZE: ("the two runs had different numbers of ranks", "run both on the same number of ranks"),
    causes.HASH_ORDER: (
        "the two runs had different hash seeds",
        "give both one PYTHONHASHSEED, or record with --pinned",
    ),
}
_MACHINE = {causes.LIBRARY_VERSION, causes.AUTOTUNING, causes.INSTRUCTION_SET, causes.THREAD_COUNT}
#: What an op's own evidence leaves standing, if any of it changed.
_FITTING = {"machine": _MACHINE, "code": {causes.CODE_CHANGE, causes.LIBRARY_VERSION, causes.ENVIRONMENT}}
_MOST_NAMED = 3


def suspects(
    recordings: tuple[SbrRecording, SbrRecording],
    changes: list[Change],
    first: FirstDifference,
    located: Located | None,
) -> list[Finding]:
    """One finding for each cause that a change would be, and that the op does not rule out."""
    evidence = _points_to(located) if located else None
    by_cause: dict[causes.Cause, list[str]] = {}
    # Libraries read many variables for their own ends, so those are suspects only if there is no other.
    named = [change for change in changes if change.cause is not None]
    likelier = [change for change in named if change.cause != causes.ENVIRONMENT or _read_at(recordings[1], change)]
    for change in likelier or named:
        by_cause.setdefault(change.cause or causes.UNKNOWN, []).append(_words(change))
    if all("processor/GPU" in each.conditions and _had(each, "switch/cudnn.benchmark") for each in recordings):
        by_cause.setdefault(causes.AUTOTUNING, []).append("cudnn.benchmark is on in both")
    fitting = _FITTING.get(evidence or "", set(_WORDS))
    has_allowed = any(ALLOWED in what for recording in recordings for what in recording.blind_spots)
    if not has_allowed and all(set(each.conditions.get("switch/portable", ())) == {"True"} for each in recordings):
        fitting = fitting - {causes.THREAD_COUNT, causes.INSTRUCTION_SET}
    found = [cause for cause in by_cause if cause in fitting] or list(by_cause)
    if evidence == "input":
        found.sort(key=lambda cause: cause != causes.DATA_CHANGE)
    findings = [_finding(cause, by_cause[cause], first, evidence) for cause in found]
    read_at = next(filter(None, (_read_at(recordings[1], change) for change in named)), None)
    findings = [dataclasses.replace(x, origin=read_at) if x.cause == causes.ENVIRONMENT else x for x in findings]
    return findings or [_unknown(first, withheld(recordings))]


def _read_at(recording: SbrRecording, change: Change) -> Site | None:
    """The user's line that reads it, if it is an environment variable."""
    note = own_read(recording, change.name.partition("/")[2]) if change.cause == causes.ENVIRONMENT else None
    return Site(note["file"], note["line"]) if note else None


def _points_to(located: Located) -> str | None:
    """What the op is evidence of: "code", "input", "machine", or nothing."""
    op, counterpart = located.op, located.counterpart
    if counterpart is None or (op.scalars, op.label) != (counterpart.scalars, counterpart.label):
        return "code"
    if located.same_arguments:
        return "machine"
    return "input" if op.flags & IMPORTED else None


def _had(recording: SbrRecording, switch: str) -> bool:
    return "True" in recording.conditions.get(switch, ())


def _words(change: Change) -> str:
    group, _, name = change.name.partition("/")
    if group in ("source", "data"):
        return f"{name} {'differs' if change.a and change.b else 'is read by only one run'}"
    if group == "pins":
        return f"the pins were {change.a or 'none'} and are {change.b or 'none'}"
    name = f"{name}'s thread count" if group == "threads" else name or f"the {group}"
    return f"{name} was {change.a or 'not set'} and is {change.b or 'not set'}"


def _finding(cause: causes.Cause, seen: list[str], first: FirstDifference, evidence: str | None) -> Finding:
    meaning, fix = _WORDS[cause]
    more = f"; and {len(seen) - _MOST_NAMED:,} more" if seen[_MOST_NAMED:] else ""
    points_here = evidence == ("machine" if cause in _MACHINE else "code" if cause == causes.CODE_CHANGE else "input")
    origin = first.site if points_here and cause not in (causes.WORLD_SIZE, causes.HASH_ORDER) else None
    return Finding(cause, False, origin, meaning, f"{'; '.join(seen[:_MOST_NAMED])}{more}", fix, first)


def _unknown(first: FirstDifference, variables: list[str]) -> Finding:
    meaning = "nothing that was recorded has changed, so the program may differ from run to run"
    evidence = "the code, the data files, the libraries and the settings on record are the same"
    if variables:
        evidence += f"; what may hold a secret is not on record: {listed(variables, _MOST_NAMED)}"
    fix = "let samebits check find the cause by experiment"
    return Finding(causes.UNKNOWN, False, None, meaning, evidence, fix, first)
