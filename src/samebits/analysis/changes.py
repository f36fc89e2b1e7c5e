"""What two recorded runs had differently, and which cause each such change would be."""

from __future__ import annotations

import fnmatch
import shlex
from collections.abc import Iterator
from typing import Any

from samebits import causes
from samebits.analysis.findings import Change
from samebits.masking import masked
from samebits.probe.sbr.variables import NOT_SET, WITHHELD
from samebits.recording.sbr.reader import SbrRecording, file_identity, same_bytes

#: The first pattern that matches a condition's name gives its cause.
_CAUSES = {
    "git/*": None,
    "samebits/*": None,
    "threads/*": causes.THREAD_COUNT,
    "variable/*_NUM_THREADS": causes.THREAD_COUNT,
    "variable/*_DYNAMIC": causes.THREAD_COUNT,
    "processor/*": causes.INSTRUCTION_SET,
    "variable/*_CPU_*": causes.INSTRUCTION_SET,
    "variable/MKL_*": causes.INSTRUCTION_SET,
    "variable/OPENBLAS_CORETYPE": causes.INSTRUCTION_SET,
    "variable/SAMEBITS_VECTORS": None,
    "switch/cudnn.benchmark": causes.AUTOTUNING,
    "variable/*AUTOTUNE": causes.AUTOTUNING,
    "ranks/*": causes.WORLD_SIZE,
    "variable/PYTHONHASHSEED": causes.HASH_ORDER,
    "*": causes.LIBRARY_VERSION,
}
_LIKELIEST_FIRST = [
    causes.WORLD_SIZE,
    causes.LIBRARY_VERSION,
    causes.AUTOTUNING,
    causes.INSTRUCTION_SET,
    causes.THREAD_COUNT,
    causes.HASH_ORDER,
    None,
]
#: Variables that differ between any two jobs, machines or terminals.
_ROUTINE = """
MASTER_* TORCHELASTIC_* RANK LOCAL_RANK NODE_RANK GROUP_RANK *WORLD_SIZE SLURM_* PBS_* LSB_* OMPI_* PMI_* PMIX_*
KUBERNETES_* GITHUB_* CI CI_* PYTEST_* *_PORT PORT *_ADDR *HOST *HOSTNAME *_IFNAME *JOB_ID *RUN_ID *_PID
*_VISIBLE_DEVICES USER LOGNAME USERNAME HOME *PWD PATH PYTHONPATH SHELL SHLVL TMP TEMP *TMPDIR *CACHE *CACHE_DIR XDG_*
SSH_* VIRTUAL_ENV CONDA_* *TERM TERM_* *COLOR COLUMNS LINES DISPLAY
""".split()  # noqa: SIM905


def conditions(recording: SbrRecording) -> dict[str, str]:
    """One that had several values has them all, each with its rank if that is not the first."""
    return {
        name: "; ".join(
            f"{value} (rank {rank})" if rank > min(values.values()) else value
            for value, rank in sorted(values.items(), key=lambda item: item[1])
        )
        for name, values in sorted(recording.conditions.items())
    }


def command(recording: SbrRecording) -> str:
    """As it would be typed after the options of samebits."""
    return shlex.join(masked(recording.run["command"]))  # An earlier release may have masked less.


def pins(recording: SbrRecording) -> str | None:
    """The options that pinned it."""
    return f"--pinned {recording.pins.as_options()}".strip() if recording.pins else None


def changes(recordings: tuple[SbrRecording, SbrRecording], complete: list[bool]) -> list[Change]:
    """The likeliest first."""
    if not all(recording.conditions for recording in recordings):  # That run ended before it could note anything.
        return []
    found = [
        *_files(recordings, complete, "source", causes.CODE_CHANGE),
        *_files(recordings, complete, "data", causes.DATA_CHANGE),
    ]
    a, b = map(conditions, recordings)
    others = []
    for name in sorted(a.keys() | b.keys()):
        # A library that only one run has imported says nothing, and nor does what a short run never got to.
        is_comparable = (name in a and name in b) or name.startswith(("variable/", "ranks/", "processor/"))
        if is_comparable and _differs(recordings, complete, name):
            cause = next(cause for pattern, cause in _CAUSES.items() if fnmatch.fnmatchcase(name, pattern))
            others.append(Change(name, a.get(name), b.get(name), cause))
    found += sorted(others, key=lambda change: _LIKELIEST_FIRST.index(change.cause))
    found += _variables(recordings, complete)
    if pins(recordings[0]) != pins(recordings[1]):
        seeds = {recording.pins and (recording.pins.seed, recording.pins.seed_per_rank) for recording in recordings}
        cause = causes.CODE_CHANGE if len(seeds) > 1 else None
        found.append(Change("pins", pins(recordings[0]), pins(recordings[1]), cause))
    for first, second in zip(*(map(command, (each, *each.hosts)) for each in recordings), strict=False):
        if first != second:
            return [*found, Change("command", first, second, causes.CODE_CHANGE)]
    return found


def own_read(recording: SbrRecording, name: str) -> dict[str, Any] | None:
    """The note on the first line of the user's that read this variable itself, and not through a library."""
    return next((note for note in recording.variables.get(name, []) if note["own"]), None)


def withheld(recordings: tuple[SbrRecording, SbrRecording]) -> list[str]:
    """The variables that the user's code read in both runs, and that cannot be compared."""
    return [
        name
        for name in sorted(recordings[0].variables)
        if not _is_routine(name) and all((own_read(each, name) or {}).get("digest") == WITHHELD for each in recordings)
    ]


def _is_routine(name: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in _ROUTINE)


def _variables(recordings: tuple[SbrRecording, SbrRecording], complete: list[bool]) -> Iterator[Change]:
    """Those that both runs read. A recording from an earlier release has none."""
    for name in sorted(recordings[0].variables.keys() & recordings[1].variables.keys()):
        a, b = ({note["digest"] for note in recording.variables[name]} for recording in recordings)
        is_routine = _is_routine(name)
        if _are_different(a, b, complete) and (not is_routine or own_read(recordings[1], name)):
            words = ["; ".join(sorted(map(_value_words, each - {NOT_SET}))) or None for each in (a, b)]
            yield Change(f"environment/{name}", words[0], words[1], None if is_routine else causes.ENVIRONMENT)


def _value_words(digest: str) -> str:
    return "set" if digest == WITHHELD else f"digest {digest}"


def _differs(recordings: tuple[SbrRecording, SbrRecording], complete: list[bool], name: str) -> bool:
    a, b = (set(recording.conditions.get(name, ())) for recording in recordings)
    return _are_different(a, b, complete)


def _are_different(a: set[str], b: set[str], complete: list[bool]) -> bool:
    """A run that was cut short may not have got to all of its values."""
    return a != b and not ((b and b < a and not complete[1]) or (a and a < b and not complete[0]))


def _files(
    recordings: tuple[SbrRecording, SbrRecording], complete: list[bool], role: str, cause: causes.Cause
) -> Iterator[Change]:
    a, b = ({path: note for (kind, path), note in recording.files.items() if kind == role} for recording in recordings)
    for path in sorted(a.keys() & b.keys()):
        if not same_bytes(a[path], b[path]):
            yield Change(f"{role}/{path}", digest_words(a[path]), digest_words(b[path]), cause)
    # A file that was only moved is no change.
    moved = {file_identity(note) for note in a.values()} & {file_identity(note) for note in b.values()}
    lone = [
        {path: note for path, note in ours.items() if path not in theirs and file_identity(note) not in moved}
        for ours, theirs in ((a, b), (b, a))
    ]
    if role == "data" and any("data files beyond" in what for each in recordings for what in each.blind_spots):
        return
    for side in (0, 1):
        if complete[1 - side] or lone[1 - side]:
            for path, note in sorted(lone[side].items()):
                words = digest_words(note)
                yield Change(f"{role}/{path}", None if side else words, words if side else None, cause)


def digest_words(note: dict[str, Any]) -> str:
    """The digest and the size in a `file` note."""
    return f"{(note['sha256'] or note['sample'])[:12]} ({note['size']:,} bytes{'' if note['sha256'] else ', sampled'})"
