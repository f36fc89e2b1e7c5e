"""Gathers the exhibits: from two tapes, and from the files that runs have saved."""

from __future__ import annotations

import hashlib
import math
import os
from pathlib import Path

from samebits.analysis import changes
from samebits.analysis.details import DIFFERS, NOT_COMPARED, SAME, Exhibits, Side, Stretch
from samebits.analysis.findings import Outcome, shown_path
from samebits.analysis.match.by_order import Comparison
from samebits.recording.events import FINAL
from samebits.recording.sbr.layout import KEY
from samebits.recording.sbr.reader import Tape, Track
from samebits.recording.scratch import Ending

#: Where there is no second run to show that a file's bytes repeat, only files of tensors count as saved.
_SAVED = {".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".npy", ".npz", ".distcp", ".onnx", ".pkl", ".gguf"}
_MOST_LISTED = 5


def from_tapes(comparison: Comparison, exhibits: Exhibits) -> None:
    exhibits.sides = [_side(tape) for tape in comparison.tapes]
    tracks = {name: track for tape in comparison.tapes for name, track in tape.tracks.items() if track.is_main}
    for name, track in sorted(tracks.items(), key=lambda item: (item[1].rank, item[0])):
        label = f"rank {track.rank}"
        exhibits.timeline[f"{label} ({name})" if label in exhibits.timeline else label] = _stretches(comparison, name)


def _side(tape: Tape) -> Side:
    ranks = sorted((t for t in tape.tracks.values() if t.is_main and t), key=lambda t: (t.rank, -t.steps))
    losses = {ranks[0].step(at): x for at, x in enumerate(ranks[0].losses) if not math.isnan(x)} if ranks else {}
    weights: dict[str, str] = {}
    for track in ranks:
        for result in tape.results(track, range(len(track) - 1, len(track))):
            entry = result.entry
            if entry.kind == FINAL and isinstance(entry.value, str) and entry.value not in weights.values():
                name = f"final weights of {entry.name}" + f" on rank {track.rank}" * bool(track.rank)
                weights[f"{name} ({len(weights) + 1})" if name in weights else name] = entry.value
    files = [note for _, note in sorted(tape.files.items())]
    started = tape.label, changes.command(tape), changes.pins(tape), tape.run["created"]
    return Side(*started, tape.steps, tape.head, changes.conditions(tape), files, losses, weights)


def _by_step(track: Track | None) -> dict[int, bytes]:
    found: dict[int, bytes] = {}
    for step, _, _, digest, _ in KEY.iter_unpack(track.keys if track else b""):
        found[step] = hashlib.sha256(found[step] + digest).digest() if step in found else digest
    return found


def _stretches(comparison: Comparison, lane: str) -> list[Stretch]:
    a, b = (_by_step(tape.tracks.get(lane)) for tape in comparison.tapes)
    partings = [each for each in (comparison.partings.get(lane), comparison.first) if each and each.lane == lane]
    parted = min((parting.step for parting in partings), default=math.inf)
    steps, stretches = sorted(a.keys() | b.keys()), list[Stretch]()
    common = min(max(a, default=-1), max(b, default=-1), comparison.limit - 1)
    for step, end in zip(steps, [*steps[1:], steps[-1] + 1 if steps else 0], strict=False):
        if step > common:
            status = NOT_COMPARED
        elif step not in a or step not in b:  # Only one of them samples it.
            status = stretches[-1].status if stretches else NOT_COMPARED
        else:
            status = DIFFERS if step == parted or (step > parted and a[step] != b[step]) else SAME
        start = stretches.pop().start if stretches and stretches[-1].status == status else step
        stretches.append(Stretch(start, end, status))
    return stretches


def saved_files(outcome: Outcome, endings: list[Ending]) -> None:
    """Those that every one of these runs wrote alike. Files of a run that was stopped may be half written."""
    if any(ending.how != "finished" for ending in endings):
        return
    first, *later = (_written(ending) for ending in endings)
    others = [other for other in later if other]  # A run that finds its work done writes nothing.
    left_out = []
    for path, copy in sorted(first.items()):
        if not others and copy.suffix not in _SAVED and copy.name != ".metadata":
            continue
        sha256 = sha256_of(copy)
        if all(path in other and _was_written_alike(copy, other[path], sha256) for other in others):
            outcome.exhibits.saved[shown_path(path)] = sha256
            if copy.suffix in _SAVED and os.path.isfile(path) and sha256_of(path) != sha256:
                outcome.notes.append(
                    f"the {shown_path(path)} that lies here has other bytes than the one that was saved"
                )
        else:
            left_out.append(shown_path(path))
    if left_out:
        names = ", ".join(left_out[:_MOST_LISTED]) + " and more" * bool(left_out[_MOST_LISTED:])
        outcome.notes.append(f"these files were not the same in both runs, so no certificate names them: {names}")


def _was_written_alike(first: Path, other: Path, sha256: str) -> bool:
    """The second run starts with the first one's files, which keep their time unless it writes them too."""
    return first == other or (first.stat().st_mtime_ns != other.stat().st_mtime_ns and sha256_of(other) == sha256)


def _written(ending: Ending) -> dict[str, Path]:
    """By path, the copy that was kept."""
    found = {path: Path(path) for path in ending.rewritten}
    for path, kept in ending.changes.items():
        for copy in [Path(kept), *Path(kept).rglob("*")] if kept else ():
            if copy.is_file() and not copy.is_symlink():
                found[str(path / copy.relative_to(str(kept)))] = copy
    return found


def sha256_of(path: str | Path) -> str:
    state = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            state.update(block)
    return state.hexdigest()
