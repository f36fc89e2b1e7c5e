"""Tells noise from results by one more run.

Two runs differ in a log, a saved array or a readout, and have read the clock or another meter. The third run is the
second again, with its settings and its seeds, but it is played the readings of the first. A duration, a rate or a date
is then that of the first run. A draw is still that of the second, even from a generator that the clock has seeded.
"""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from samebits.analysis.describe import result_words
from samebits.analysis.findings import Outcome
from samebits.analysis.match import DECISIVE
from samebits.experiments.trials import Trial, Trials
from samebits.files.caches import is_within
from samebits.outputs.files import FileDifference, Files
from samebits.outputs.matching import Stance
from samebits.plan import Plan
from samebits.recording.sbr.shapes import printable
from samebits.recording.scratch import ScratchRecording
from samebits.runtime.readings import CLOCK, METER, OWN_CLOCK, SEED, ReadMeter, readings_in

_MOST_LISTED = 5


def sort_out(trials: Trials, trial: Trial) -> Trial:
    """The trial that has the last word: this one, unless it differs only in what may be noise."""
    if (divergence := trial.divergence) is None or not divergence.is_in_doubt:
        return _watched(trials, trial)
    added_to = [
        file.path
        for found in divergence.matching.files.mismatches
        if divergence.matching.adds_to_leftovers(found)
        for file in (found.ours, found.theirs)
        if file
    ]
    leftovers = trial.plan.start.leftovers
    kept = {path: copy for path, copy in leftovers.items() if not any(is_within(each, path) for each in added_to)}
    return _play_readings(trials, divergence.first, trial, kept, "telling timings from results")


def without_leftovers(trials: Trials, first: Trial, second: Trial) -> Trial:
    """Run `second` again as if no run had come before. It sorts out noise too, if that had the seeds of the first.

    Others may have come from the files, as when a sampler takes one from a generator that was restored.
    """
    purpose = "for the verdict, without the first run's files"
    ours, theirs = (readings_in(trial.recording, SEED) for trial in (first, second))
    if all(seeds == theirs.get(place, [])[: len(seeds)] for place, seeds in ours.items()):
        return _play_readings(trials, first, second, {}, purpose)
    return sort_out(trials, trials.run(second.plan.but(leftovers={}), purpose, first, stance=Stance.DOUBTING))


def _play_readings(
    trials: Trials, first: Trial, second: Trial, leftovers: dict[str, str | None], purpose: str
) -> Trial:
    """Run `second` again, with these leftovers and the readings of `first`, and learn what followed only those."""
    readings = saved(_readings_to_play(first.recording, second.recording), second.recording.folder / "to-play.json")
    third = trials.run(second.plan.but(readings=readings, leftovers=leftovers), purpose, first, stance=Stance.SETTLING)
    if third.broke:
        return third
    _learn_readings(trials, first, second, third)
    if isinstance(third.difference, FileDifference):
        files = third.difference.files
        opaque = [found for found in files.mismatches if found.mismatch.is_opaque]
        again = Files(second.run, third.run, files.scope).mismatches if opaque else []
        files.scope.unrepeatable |= {found.place for found in opaque} & {found.place for found in again}
        third.divergence = trials.compare(first, third, Stance.SETTLING)
    return _watched(trials, third)


def run_varied(trials: Trials, control: Trial, plan: Plan, purpose: str, outcome: Outcome) -> Trial:
    """Under another condition. `control` is known to repeat, so its readings are played from the start."""
    recording = control.recording
    if recording.facts(ReadMeter) and (recording.ending.written_files() or trials.noise):
        readings = readings_in(recording, OWN_CLOCK, CLOCK, METER)
        plan = plan.but(readings=saved(readings, recording.folder / "own.json"))
    trial = trials.run(plan, purpose, control, to_the_end=plan.output.sbr, stance=Stance.VARYING)
    if not trial.divergence:
        mismatches = Files(control.run, trial.run, trials.files).counted(is_experiment=False)
        for found in list({each.file.path: each for each in reversed(mismatches)}.values())[-_MOST_LISTED:]:
            outcome.not_observed.append(
                printable(f"{found.name}, which differs {purpose}, perhaps as a setting does: {found.mismatch.words}")
            )
    return _watched(trials, trial)


def saved(readings: dict[str, list[Any]], path: Path) -> str:
    """The name of a file from which a trial can be played these."""
    path.write_text(json.dumps(readings), encoding="utf-8")
    return str(path)


def _watched(trials: Trials, trial: Trial) -> Trial:
    """From now on, experiments compare what differs here."""
    if trial.difference:
        trials.tolerance.no_readings.add((trial.difference.result.kind, trial.difference.result.label))
    if isinstance(trial.difference, FileDifference) and trial.divergence:
        matching = trial.divergence.matching
        for found in matching.counted_in_files():
            if matching.severity(FileDifference.of(matching.files, found)) == DECISIVE:
                trials.files.watch(found)
    return trial


def _readings_to_play(first: ScratchRecording, second: ScratchRecording) -> dict[str, list[Any]]:
    ours, theirs = readings_in(first, OWN_CLOCK), readings_in(second, OWN_CLOCK)
    played = ours | readings_in(first, CLOCK, METER) | readings_in(second, SEED)
    # A loop with a time budget asks the clock at each turn. Played the same times, it would take as many turns,
    # and left to the real clock it may. So it gets the first run's times, spread over the second run's turns.
    by_lane: dict[str, list[str]] = defaultdict(list)
    for place in ours:
        by_lane[place.rpartition("\t")[0]].append(place)
    for places in by_lane.values() if first.steps() == second.steps() else []:
        for place in (each for each in places if each in theirs and len(theirs[each]) != len(ours[each])):
            if _is_read_at_each_turn(ours[place], [ours[each] for each in places]):
                played[place] = _spread(ours[place], len(theirs[place]))
    return played


def _is_read_at_each_turn(readings: list[Any], of_all_lines: list[list[Any]]) -> bool:
    """Whether no line reads its clock far more often meanwhile, as one does that decides when to write a log."""
    (clock, first), (_, last) = readings[0], readings[-1]
    meanwhile = (sum(name == clock and first <= time <= last for name, time in line) for line in of_all_lines)
    return 2 * len(readings) > max(meanwhile)


def _spread(readings: list[Any], count: int) -> list[Any]:
    """So many of these, in order. The last one, which may be past a deadline, comes only at the end."""
    return [readings[at * (len(readings) - 1) // max(count - 1, 1)] for at in range(count)]


def _learn_readings(trials: Trials, first: Trial, second: Trial, third: Trial) -> None:
    """What differs between the first two, and not between the first and the third."""
    doubting, settling = trials.matching(first, second, Stance.DOUBTING), trials.matching(first, third)
    readings, on_timer = set(), set()
    for difference in doubting.differences():
        ours, theirs, result = difference.reference, difference.other, difference.result
        again = third.recording.result(result.key)
        if doubting.severity(difference) == DECISIVE:
            continue
        if ours and theirs and again:
            names = set(doubting.differing_names(ours, theirs)) - set(settling.differing_names(ours, again))
            readings |= {(result.kind, result.label, result.nth, name) for name in names}
            if names:
                trials.noise.setdefault(result_words(result))
        elif difference.is_unmatched and third.divergence is None:
            on_timer.add((result.kind, result.label))
    if (real := third.difference) and real.reference and real.other:  # At another step, the same part may be more.
        result = real.result
        names = set(settling.differing_names(real.reference, real.other))
        readings -= {(result.kind, result.label, result.nth, name) for name in names}
    trials.tolerance.readings |= readings
    trials.tolerance.on_timer |= on_timer
