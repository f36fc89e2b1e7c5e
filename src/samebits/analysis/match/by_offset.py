"""Sets a resumed run beside the unbroken one. Each counts its steps from 0."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from samebits.analysis.describe import parts_words, result_words, site_of
from samebits.analysis.findings import FirstDifference
from samebits.recording.events import AT_END, FINAL, READOUT, SAVE, STEP, Result
from samebits.recording.scratch import Recording

_MOST_CHECKPOINTS = 3


@dataclass(frozen=True)
class Mismatch:
    #: The step of the resumed run, and whether it is that step's end. A lesser one comes earlier.
    when: tuple[int, bool]
    first: FirstDifference
    is_of_length: bool = False


def checkpoints(unbroken: Recording) -> dict[int, Result]:
    """By the steps that came before it, the first save of each line that has steps on both sides.

    Those that hold weights of the moment come first, since the others may be logs.
    """
    firsts: dict[str, Result] = {}
    for result in unbroken.results():
        if result.kind == SAVE and 0 < unbroken.step_of(result) < unbroken.steps():
            firsts.setdefault(result.label, result)

    def lacks_weights(save: Result) -> bool:
        state = unbroken.result((save.process, unbroken.step_of(save) - 1, STEP, "", 0))
        return state is None or set(state.part_digests).isdisjoint(save.part_digests)

    found: dict[int, Result] = {}
    for save in sorted(firsts.values(), key=lacks_weights):
        found.setdefault(unbroken.step_of(save), save)
    return dict(list(found.items())[:_MOST_CHECKPOINTS])


def offset(unbroken: Recording, resumed: Recording, saved_at: int) -> int:
    """The step of the unbroken run that the resumed one starts with. A program may go back further than it saved."""
    first = next((result for result in resumed.results() if result.kind == STEP), None)
    for step in range(saved_at, -1, -1) if first else ():
        if first and (twin := unbroken.result((first.lane, step, *first.key[2:]))) and twin.digest == first.digest:
            return step
    return saved_at


def first_mismatch(unbroken: Recording, resumed: Recording, offset: int) -> Mismatch | None:
    return min(_mismatches(unbroken, resumed, offset), key=lambda each: each.when, default=None)


def _mismatches(unbroken: Recording, resumed: Recording, offset: int) -> Iterator[Mismatch]:
    lanes = {result.lane: result.rank for result in unbroken.results() if result.kind == STEP and result.step == offset}
    open_lanes = set(lanes)
    for result in resumed.results():
        # Before its first step, a resumed run has its setting up to do. What it reads out may be a running mean.
        if result.lane in open_lanes and result.kind != READOUT and (result.step or result.kind == STEP):
            step = AT_END if result.kind == FINAL else result.step + offset
            if (twin := unbroken.result((result.lane, step, *result.key[2:]))) and twin.digest != result.digest:
                open_lanes.remove(result.lane)
                yield Mismatch((result.step, result.kind == STEP), _described(unbroken, twin, resumed, result))
    yield from _lone_saves(unbroken, resumed, offset)
    for lane, rank in lanes.items():
        ours, theirs = resumed.steps(lane), unbroken.steps(lane) - offset
        if (ours < theirs and resumed.ending.how == "finished") or (
            ours > theirs and unbroken.ending.how == "finished"
        ):
            words = f"the number of steps after the checkpoint: {theirs} unbroken, and {ours} resumed"
            step = min(ours, theirs)
            yield Mismatch((step - 1, True), FirstDifference(words, step + offset, rank, None), is_of_length=True)


def _lone_saves(unbroken: Recording, resumed: Recording, offset: int) -> Iterator[Mismatch]:
    """A run that has forgotten its best loss saves a worse model as the best."""
    runs = {"unbroken": (unbroken, offset), "resumed": (resumed, 0)}
    end = min(run.steps() - start + (run.ending.how == "finished") for run, start in runs.values())
    saves = {
        name: {
            (x.lane, x.step - start, x.label): x for x in run.results() if x.kind == SAVE and 0 < x.step - start < end
        }
        for name, (run, start) in runs.items()
    }
    for (name, ours), theirs in zip(saves.items(), reversed(saves.values()), strict=True):
        for (_, step, _), save in (item for item in ours.items() if item[0] not in theirs):
            words = f"{result_words(SAVE, step, '', site_of(save))}, which only the {name} run saves at that step"
            yield Mismatch((step, False), FirstDifference(words, step + offset, save.rank, site_of(save)))


def _described(unbroken: Recording, twin: Result, resumed: Recording, result: Result) -> FirstDifference:
    theirs = set(zip(unbroken.part_names(twin), twin.part_digests, strict=True))
    ours = set(zip(resumed.part_names(result), result.part_digests, strict=True))
    differing, site = sorted({name for name, _ in ours ^ theirs}), site_of(result)
    words = result_words(result.kind, twin.step, result.label, site)
    words += parts_words(differing, len({name for name, _ in ours | theirs}))
    return FirstDifference(words, unbroken.step_of(twin), result.rank, site, next(iter(differing), None) or None)
