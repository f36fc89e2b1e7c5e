"""Sets a difference between two tapes against what changed. Each cause is a suspect, and none is proved."""

from __future__ import annotations

from samebits.analysis.findings import Change, Finding, FirstDifference
from samebits.recording.sbr.reader import Tape

#: For each cause: what it means, and how to test it.
_WORDS = {
    "code-change": (
        "the two runs were not given the same program",
        "go back to the first run's code and arguments; git bisect run with samebits verify --bisect finds the commit",
    ),
    "data-change": ("the two runs did not read the same data", "restore those files, and verify again"),
    "library-version": (
        "the two runs had other libraries or settings",
        "install the first run's versions and settings, and verify again",
    ),
    "autotuning": (
        "algorithms were chosen by timing them",
        "switch cudnn.benchmark and autotuning off, as samebits run does",
    ),
    "instruction-set": (
        "the two runs had other processors or instruction sets",
        "record both with --portable; samebits check --vary isa tests this cause",
    ),
    "thread-count": (
        "the two runs had different numbers of threads",
        "record both with one count (--pinned --threads N) or with --portable; "
        "samebits check --vary threads tests this cause",
    ),
    "world-size": ("the two runs had different numbers of ranks", "run both on the same number of ranks"),
    "hash-order": ("the two runs had different hash seeds", "give both one PYTHONHASHSEED, or record with --pinned"),
}
_MACHINE = {"library-version", "autotuning", "instruction-set", "thread-count"}
#: What an op's own evidence leaves standing, if any of it changed.
_FITTING = {"machine": _MACHINE, "code": {"code-change", "library-version"}}
_MOST_NAMED = 3


def suspects(
    tapes: tuple[Tape, Tape], changes: list[Change], first: FirstDifference, evidence: str | None
) -> list[Finding]:
    by_cause: dict[str, list[str]] = {}
    for change in changes:
        if change.cause is not None:
            by_cause.setdefault(change.cause, []).append(_words(change))
    if all("processor/GPU" in tape.conditions and _had(tape, "switch/cudnn.benchmark") for tape in tapes):
        by_cause.setdefault("autotuning", []).append("cudnn.benchmark is on in both")
    fitting = _FITTING.get(evidence or "", set(_WORDS))
    if all(set(tape.conditions.get("switch/portable", ())) == {"True"} for tape in tapes):
        fitting = fitting - {"thread-count", "instruction-set"}
    causes = [cause for cause in by_cause if cause in fitting] or list(by_cause)
    if evidence == "input":
        causes.sort(key=lambda cause: cause != "data-change")
    return [_finding(cause, by_cause[cause], first, evidence) for cause in causes] or [_unknown(first)]


def _had(tape: Tape, switch: str) -> bool:
    return "True" in tape.conditions.get(switch, ())


def _words(change: Change) -> str:
    group, _, name = change.name.partition("/")
    if group in ("source", "data"):
        return f"{name} {'differs' if change.a and change.b else 'is read by only one run'}"
    name = f"{name}'s thread count" if group == "threads" else name or f"the {group}"
    return f"{name} was {change.a or 'not set'} and is {change.b or 'not set'}"


def _finding(cause: str, seen: list[str], first: FirstDifference, evidence: str | None) -> Finding:
    meaning, fix = _WORDS[cause]
    more = f"; and {len(seen) - _MOST_NAMED:,} more" if seen[_MOST_NAMED:] else ""
    points_here = evidence == ("machine" if cause in _MACHINE else "code" if cause == "code-change" else "input")
    origin = first.site if points_here and cause not in ("world-size", "hash-order") else None
    return Finding(cause, False, origin, meaning, f"{'; '.join(seen[:_MOST_NAMED])}{more}", fix, first)


def _unknown(first: FirstDifference) -> Finding:
    meaning = "nothing that was recorded has changed, so the program may differ from run to run"
    evidence = "the code, the data files, the libraries and the settings on record are the same"
    return Finding("unknown", False, None, meaning, evidence, "let samebits check find the cause by experiment", first)
