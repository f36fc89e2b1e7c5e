"""Compares runs whose ranks share out the model, by the checksums of the whole tensors after each step."""

from __future__ import annotations

from collections import Counter, defaultdict

from samebits.analysis.match import Difference, Sequence, Skipped
from samebits.analysis.match.by_rank import ByRank
from samebits.axes.world_size.probe import Checksums, Shapes
from samebits.experiments.variants import CannotVary
from samebits.recording.scratch import ScratchRecording

_DIGITS = 16


def policy(control: ScratchRecording, other: ScratchRecording) -> type[ByRank]:
    """`ByRank` if rank 0 has the whole model in both."""
    runs = control.facts(Shapes), other.facts(Shapes)
    firsts = [sorted(each.forms for each in run if each.rank == 0) for run in runs]
    if firsts[0] == firsts[1] and not any(each.has_shards for run in runs for each in run):
        return ByRank
    ours, theirs = ({form for each in run for form in each.forms} for run in runs)
    if ours != theirs:
        raise CannotVary("the ranks share out the model without DTensors, so its weights cannot be put together")
    return ByShards


def _weights(recording: ScratchRecording) -> dict[int, set[tuple[str, int]]]:
    """By step, the form and the checksum of each copy of each tensor. Equal copies count once."""
    shapes = {(each.rank, each.optimizer): each for each in recording.facts(Shapes)}
    sums: dict[int, Counter[tuple[str, str, int]]] = defaultdict(Counter)
    for rank, optimizer, step, digits in recording.each_fact(Checksums):
        known = shapes[rank, optimizer]
        for at, (form, holders) in enumerate(zip(known.forms, known.holders, strict=True)):
            sums[step][form, holders, at] += int(digits[at * _DIGITS : (at + 1) * _DIGITS], 16)
    return {step: {(key[0], total % 2**64) for key, total in each.items()} for step, each in sums.items()}


class ByShards(ByRank):
    """Tensors are known by their checksums alone, since a stage numbers and may name them in its own way."""

    def _sequence(self) -> Sequence:
        ours, theirs = _weights(self.reference), _weights(self.other)
        for step in sorted(ours.keys() & theirs.keys()):
            if ours[step] != theirs[step]:
                count = max(len(ours[step] - theirs[step]), len(theirs[step] - ours[step]))
                yield Difference("", 0, step, words=f"the weights of all ranks after step {step}: {count} tensor(s)")
                return
            yield Skipped("", 1, 1)
        yield from self._lengths()
