"""Finds a save that a run makes as the recording does, but then overwrites or removes.

Step by step, that looks like one save more. It shows in what the files hold in the end. Recordings of the first release
do not say where a save went, so there the other recording has to tell, and between two of them it may stay in doubt.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from samebits.analysis.describe import result_words
from samebits.analysis.ignoring import Ignored
from samebits.analysis.match.containment import covers, without_ignored
from samebits.recording.model import Result
from samebits.recording.sbr.layout import UNFOLLOWED
from samebits.recording.sbr.reader import SbrRecording


class Loss(NamedTuple):
    """A save of the recording that the other run does not leave behind."""

    words: str
    #: The save that took its place, or else the one that is gone.
    save: Result
    is_certain: bool = True


class _Change(NamedTuple):
    step: int
    saves: list[Result]
    adds: bool = False


@dataclass
class _File:
    path: str
    changes: list[_Change] = field(default_factory=list)

    def holds(self, before: int) -> list[Result]:
        held: list[Result] = []
        for change in self.changes:
            if change.step < before:
                if not change.adds:
                    held.clear()
                held += change.saves
        return held

    def history(self, before: int) -> list[Result]:
        return [save for change in self.changes if change.step < before for save in change.saves]


class _Saves:
    """Those of one run."""

    def __init__(self, recording: SbrRecording, ignored: Ignored, *, is_cut: bool) -> None:
        self.label = recording.label
        # Only a lane with steps can tell whether a save came before the limit.
        lanes = {lane.name for lane in (recording.stepping_lanes() if is_cut else recording.lanes.values())}
        self.all = [
            result
            for save in recording.saves()
            if save.lane in lanes and (result := without_ignored(save, recording, ignored))
        ]
        by_id = {save.value: save for save in self.all}
        self.has_paths = None not in by_id
        self.files: dict[str, _File] = {}
        for note in recording.saved:
            saves = [by_id[each] for each in note["saves"] if each in by_id]
            if not ignored.has_file(note["path"]):
                file = self.files.setdefault(note["file"], _File(note["path"]))
                file.changes.append(_Change(note["step"], saves, note["adds"]))
        #: What went to a server, say, stays there.
        self.elsewhere = [
            _File("", [_Change(save.step, [save])]) for save in self.all if save.value not in recording.last_paths
        ]
        self.by_step: dict[int, list[Result]] = defaultdict(list)
        for save in self.all:
            self.by_step[save.step].append(save)
        self._equal = {(save.step, save.digests): save for save in self.all}

    def counterpart_of(self, theirs: Result) -> Result | None:
        """The save of this run that one of the other run stands for."""
        covered = (save for save in self.by_step.get(theirs.step, ()) if covers(save, theirs))
        return self._equal.get((theirs.step, theirs.digests)) or next(covered, None)


def find_loss(
    recordings: tuple[SbrRecording, SbrRecording], limit: int, ignored: Ignored
) -> tuple[Loss | None, list[str]]:
    """A loss within `limit` steps, and what could not be observed."""
    if any(UNFOLLOWED in recording.blind_spots for recording in recordings):
        return None, []
    a, b = (_Saves(recording, ignored, is_cut=recordings[0].steps() >= limit) for recording in recordings)
    blind_spots = []
    if not b.has_paths:
        losses = _possibly_overwritten(a, b, limit)
    elif a.has_paths:
        losses = _not_left_behind(a, b, limit)
    else:
        losses = _overwritten_by_an_extra(a, b, limit)
        if any(len(file.history(limit)) > len(file.holds(limit)) for file in b.files.values()):
            blind_spots.append(f"whether the run of {a.label} overwrote or removed the same saves as {b.label}")
    return next(losses, None), blind_spots


def _not_left_behind(a: _Saves, b: _Saves, limit: int) -> Iterator[Loss]:
    """Each file of `a` needs one of its own in `b`: that of the same path, or any, since paths may hold a date."""
    wanted = {key: saves for key, file in a.files.items() if (saves := file.holds(limit))}
    spare: dict[str, list[_File]] = defaultdict(list)
    for file in [*(file for key, file in b.files.items() if key not in wanted), *b.elsewhere]:
        spare[_digests(file.holds(limit))].append(file)
    for key, saves in wanted.items():
        # A file that is written again after the limit is not a final one, and `b` may simply write it more often.
        before = limit if a.files[key].changes[-1].step < limit else saves[-1].step + 1
        namesake = b.files.get(key)
        if namesake and (held := namesake.holds(before)):
            if not _contains(held, saves):
                yield _loss(saves[0], b, namesake, before)
        elif not _take(spare, saves, before):
            once = (file for file in reversed(b.files.values()) if _has_lost(file, saves, before))
            yield _loss(saves[0], b, namesake or next(once, None), before)


def _has_lost(file: _File, saves: list[Result], before: int) -> bool:
    return _contains(file.history(before), saves) and not _contains(file.holds(before), saves)


def _digests(saves: list[Result]) -> str:
    return "".join(save.digests for save in saves)


def _contains(held: list[Result], wanted: list[Result]) -> bool:
    rest = iter(held)
    return all(any(covers(save, each) for each in rest) for save in wanted)


def _take(spare: dict[str, list[_File]], saves: list[Result], before: int) -> bool:
    """Use up a file that holds these saves. One that holds just them is found without a search."""
    for files in itertools.chain([spare.get(_digests(saves), [])], spare.values()):
        for at, file in enumerate(files):
            if _contains(file.holds(before), saves):
                del files[at]
                return True
    return False


def _overwritten_by_an_extra(a: _Saves, b: _Saves, limit: int) -> Iterator[Loss]:
    """Whatever the run of `a` did with its files, it did not overwrite them with a save that it never made."""
    saves_on = any(save.step >= limit for save in a.all)
    lasting = [save for file in [*b.files.values(), *b.elsewhere] for save in file.holds(limit)]
    for file in b.files.values():
        held = file.holds(limit)
        counterpart = next(filter(None, map(a.counterpart_of, reversed(file.history(limit)))), None)
        if (
            not held
            or counterpart is None
            or _contains(held, [counterpart])
            or (saves_on and held[0].step > counterpart.step)
        ):
            continue
        # This may be an extra file, which held the same for a while.
        needed = sum(save.digests == counterpart.digests for save in a.by_step[counterpart.step])
        if sum(save.step == counterpart.step and covers(counterpart, save) for save in lasting) < needed:
            yield _loss(counterpart, b, file, limit)


def _possibly_overwritten(a: _Saves, b: _Saves, limit: int) -> Iterator[Loss]:
    """An extra save may have gone over any before it, unless its line goes on to make one that both runs have."""
    shared: list[Result] = []
    extras: dict[object, Result] = {}
    for save in b.all:
        if save.step >= limit:
            continue
        if counterpart := a.counterpart_of(save):
            shared.append(counterpart)
            extras.pop(save.site, None)
        elif shared:
            extras.setdefault(save.site, save)
    for save in extras.values():
        words = (
            f"only {b.label} has {result_words(save)} in step {save.step:,}, and is too old to say whether that "
            "overwrote another save; record it again"
        )
        yield Loss(words, save, is_certain=False)


def _loss(wanted: Result, b: _Saves, file: _File | None, before: int) -> Loss:
    if file is None:
        return Loss(f"{result_words(wanted)}, which {b.label} leaves in fewer files", wanted)
    if held := file.holds(before):
        return Loss(
            f"{result_words(wanted)}, which {b.label} replaces in {file.path} with {result_words(held[-1])}", held[-1]
        )
    return Loss(f"{result_words(wanted)}, which {b.label} overwrites or removes in {file.path}", wanted)
