"""Which results of a recording another run must have, and whether it has one of them."""

from __future__ import annotations

import itertools
from collections import Counter

from samebits.analysis.describe import site_of
from samebits.analysis.ignoring import Ignored
from samebits.recording.events import FINAL, OUTPUT, READOUT, SAVE, STEP, WATCH
from samebits.recording.sbr.layout import BEFORE, EVALUATION
from samebits.recording.sbr.reader import Tape, TapedResult, Track


def stepping(tape: Tape) -> list[Track]:
    """The main threads that have ended a step."""
    return [track for track in tape.tracks.values() if track.is_main and track.steps]


def covers(wanted: TapedResult, found: TapedResult) -> bool:
    """Whether `found` has every tensor of `wanted`. It may have more, and may call them by other names."""
    if wanted.names == found.names:
        sha256s = {result.entry.value for result in (wanted, found) if result.entry.kind == FINAL} - {None}
        return wanted.digests == found.digests and len(sha256s) < 2
    shared = set(wanted.names) & set(found.names)
    ours, theirs = (
        Counter((name if name in shared else None, digest) for name, digest in result.parts())
        for result in (wanted, found)
    )
    return bool(ours) and not ours - theirs


def always_kept(results: list[TapedResult], count: int, *, is_last_step: bool) -> list[TapedResult]:
    """Of one step's results of one kind, those that a run would have too if `--every` passes over the step.

    That run has `count` of them.
    """
    if not results or results[0].entry.kind in (STEP, BEFORE):
        return []
    if results[0].entry.kind not in (OUTPUT, READOUT):
        return results
    if results[0].entry.value is not None:
        return [result for result in results if result.entry.value == EVALUATION]
    # The first release did not mark them. But evaluation comes first in a step, and training is what ends one.
    lines = {site_of(result.entry) for result in results[:count]}
    if not is_last_step:
        lines.discard(site_of(results[-1].entry))
    return [*results[:count], *itertools.takewhile(lambda result: site_of(result.entry) in lines, results[count:])]


def without_ignored(result: TapedResult, tape: Tape, ignored: Ignored) -> TapedResult | None:
    """Only what is watched or saved can be left out. The training itself always counts."""
    entry = result.entry
    if entry.kind == WATCH and ignored.has_entry(entry.name):
        return None
    if entry.kind != SAVE or not ignored:
        return result
    if (path := tape.last_paths.get(entry.value)) and ignored.has_file(path):
        return None
    kept = [at for at, name in enumerate(result.names) if not (name and ignored.has_entry(name))]
    if not kept:
        return None
    parts, storages = result.parts(), [entry.storages[at] for at in kept if at < len(entry.storages)]
    digests = bytes.fromhex("".join(parts[at][1] for at in kept))
    return TapedResult(entry._replace(storages=storages), digests, [result.names[at] for at in kept])
