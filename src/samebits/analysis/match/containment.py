"""Which results of a recording another run must have, and whether it has one of them."""

from __future__ import annotations

import itertools
from collections import Counter

from samebits.analysis.ignoring import Ignored
from samebits.recording.model import BEFORE, EVALUATION, FINAL, OUTPUT, READOUT, SAVE, STEP, WATCH, Result
from samebits.recording.sbr.reader import SbrRecording


def covers(wanted: Result, found: Result) -> bool:
    """Whether `found` has every tensor of `wanted`. It may have more, and may call them by other names."""
    if wanted.names == found.names:
        sha256s = {result.value for result in (wanted, found) if result.kind == FINAL} - {None}
        return wanted.digests == found.digests and len(sha256s) < 2
    shared = set(wanted.names) & set(found.names)
    ours, theirs = (
        Counter((name if name in shared else None, digest) for name, digest in result.parts)
        for result in (wanted, found)
    )
    return bool(ours) and not ours - theirs


def always_kept(results: list[Result], count: int, *, is_last_step: bool) -> list[Result]:
    """Of one step's results of one kind, those that a run would have too if `--every` passes over the step.

    That run has `count` of them.
    """
    if not results or results[0].kind in (STEP, BEFORE):
        return []
    if results[0].kind not in (OUTPUT, READOUT):
        return results
    if results[0].value is not None:
        return [result for result in results if result.value == EVALUATION]
    # The first release did not mark them. But evaluation comes first in a step, and training is what ends one.
    lines = {result.site for result in results[:count]}
    if not is_last_step:
        lines.discard(results[-1].site)
    return [*results[:count], *itertools.takewhile(lambda result: result.site in lines, results[count:])]


def without_ignored(result: Result, recording: SbrRecording, ignored: Ignored) -> Result | None:
    """Only what is watched or saved can be left out. The training itself always counts."""
    if result.kind == WATCH and ignored.has_entry(result.label):
        return None
    if result.kind != SAVE or not ignored:
        return result
    if (path := recording.last_paths.get(str(result.value))) and ignored.has_file(path):
        return None
    kept = [at for at, name in enumerate(result.names) if not (name and ignored.has_entry(name))]
    if not kept:
        return None
    digests, storages = result.part_digests, [result.storages[at] for at in kept if at < len(result.storages)]
    names = [result.names[at] for at in kept]
    return result._replace(names=names, digests="".join(digests[at] for at in kept), storages=storages)
