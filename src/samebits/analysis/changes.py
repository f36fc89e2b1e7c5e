"""What two recorded runs had differently, and which cause each such change would be."""

from __future__ import annotations

import fnmatch
import shlex
from collections.abc import Iterator
from typing import Any

from samebits.analysis.findings import Change
from samebits.masking import masked
from samebits.recording.sbr.reader import Tape

#: The first pattern that matches a condition's name gives its cause.
_CAUSES = {
    "git/*": None,
    "samebits/*": None,
    "threads/*": "thread-count",
    "variable/*_NUM_THREADS": "thread-count",
    "variable/*_DYNAMIC": "thread-count",
    "processor/*": "instruction-set",
    "variable/*_CPU_*": "instruction-set",
    "variable/MKL_*": "instruction-set",
    "variable/OPENBLAS_CORETYPE": "instruction-set",
    "variable/SAMEBITS_VECTORS": None,
    "switch/cudnn.benchmark": "autotuning",
    "variable/*AUTOTUNE": "autotuning",
    "ranks/*": "world-size",
    "variable/PYTHONHASHSEED": "hash-order",
    "*": "library-version",
}


def conditions(tape: Tape) -> dict[str, str]:
    """One that had several values has them all, each with its rank if that is not the first."""
    return {
        name: "; ".join(
            value + f" (rank {rank})" * (rank > min(values.values()))
            for value, rank in sorted(values.items(), key=lambda item: item[1])
        )
        for name, values in sorted(tape.conditions.items())
    }


def command(tape: Tape) -> str:
    return shlex.join(masked(tape.run["command"]))  # An earlier release may have masked less.


def pins(tape: Tape) -> str | None:
    return f"--pinned {tape.pins.as_options()}".strip() if tape.pins else None


def changes(tapes: tuple[Tape, Tape], complete: list[bool]) -> list[Change]:
    """The likeliest first."""
    if not all(tape.conditions for tape in tapes):  # That run ended before it could note anything.
        return []
    found = [*_files(tapes, complete, "source", "code-change"), *_files(tapes, complete, "data", "data-change")]
    a, b = map(conditions, tapes)
    others = []
    for name in sorted(a.keys() | b.keys()):
        # A library that only one run has imported says nothing, and nor does what a short run never got to.
        is_comparable = (name in a and name in b) or name.startswith(("variable/", "ranks/", "processor/"))
        if is_comparable and _differs(tapes, complete, name):
            cause = next(cause for pattern, cause in _CAUSES.items() if fnmatch.fnmatchcase(name, pattern))
            others.append(Change(name, a.get(name), b.get(name), cause))
    order = ["world-size", "library-version", "autotuning", "instruction-set", "thread-count", "hash-order", None]
    found += sorted(others, key=lambda change: order.index(change.cause))
    if pins(tapes[0]) != pins(tapes[1]):
        seeds = {tape.pins and (tape.pins.seed, tape.pins.seed_per_rank) for tape in tapes}
        found.append(Change("pins", pins(tapes[0]), pins(tapes[1]), "code-change" if len(seeds) > 1 else None))
    if command(tapes[0]) != command(tapes[1]):
        found.append(Change("command", command(tapes[0]), command(tapes[1]), "code-change"))
    return found


def _differs(tapes: tuple[Tape, Tape], complete: list[bool], name: str) -> bool:
    a, b = (set(tape.conditions.get(name, ())) for tape in tapes)
    return a != b and not ((b and b < a and not complete[1]) or (a and a < b and not complete[0]))


def _files(tapes: tuple[Tape, Tape], complete: list[bool], role: str, cause: str) -> Iterator[Change]:
    a, b = ({path: note for (kind, path), note in tape.files.items() if kind == role} for tape in tapes)
    for path in sorted(a.keys() & b.keys()):
        if not _same_bytes(a[path], b[path]):
            yield Change(f"{role}/{path}", digest_words(a[path]), digest_words(b[path]), cause)
    # A file that was only moved is no change.
    moved = {_identity(note) for note in a.values()} & {_identity(note) for note in b.values()}
    lone = [
        {path: note for path, note in ours.items() if path not in theirs and _identity(note) not in moved}
        for ours, theirs in ((a, b), (b, a))
    ]
    if role == "data" and any("data files beyond" in what for tape in tapes for what in tape.blind_spots):
        return
    for side in (0, 1):
        for path, note in sorted(lone[side].items()) if complete[1 - side] or lone[1 - side] else ():
            words = digest_words(note)
            yield Change(f"{role}/{path}", None if side else words, words if side else None, cause)


def _identity(note: dict[str, Any]) -> tuple[int, str]:
    return note["size"], note["sample"] or note["sha256"]


def _same_bytes(a: dict[str, Any], b: dict[str, Any]) -> bool:
    return a["sha256"] == b["sha256"] if a["sha256"] and b["sha256"] else _identity(a) == _identity(b)


def digest_words(note: dict[str, Any]) -> str:
    return f"{(note['sha256'] or note['sample'])[:12]} ({note['size']:,} bytes{'' if note['sha256'] else ', sampled'})"
