"""For the ops of two .sbr files: by name, module, phase, the text of their line and their count there.

Ops that a commit has inserted or removed thus shift no others.
"""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from collections.abc import Hashable

from samebits.analysis.match import OpMatching
from samebits.recording.facts import RECORDED_OPS
from samebits.recording.model import IN_PLACE, VIEW, Op
from samebits.recording.sbr.reader import SbrRecording


def have_ops(recordings: tuple[SbrRecording, SbrRecording], step: int) -> bool:
    """Whether both have all the ops of that step."""
    are_cut_short = any(what.startswith(RECORDED_OPS) for each in recordings for what in each.blind_spots)
    return not are_cut_short and all(each.options.has_ops(step) for each in recordings)


class OpsByText(OpMatching):
    """An op that gives what one of its name gives anywhere in the other run's step does not differ."""

    unseen_origin = "from an earlier step, a loader worker or another rank, or written by NumPy or native code"

    def __init__(self, ours: SbrRecording, theirs: SbrRecording) -> None:
        self._recordings, self._step = (ours, theirs), functools.cache(self._match_step)

    def counterpart(self, op: Op) -> Op | None:
        return self._step(op.lane, op.step)[0][op.nth]

    def differs(self, op: Op, counterpart: Op | None) -> bool:
        if op.flags & VIEW or not have_ops(self._recordings, op.step):
            return False
        is_extra_write = counterpart is None and bool(op.flags & IN_PLACE)
        return is_extra_write or (op.name, op.made) not in self._step(op.lane, op.step)[1]

    def takes_blame(self, op: Op, counterpart: Op | None, *, only_feeds_extras: bool) -> bool:
        """Of several inserted ops in a row, the last is the one that lets the difference in."""
        return counterpart is not None or bool(op.flags & IN_PLACE) or not only_feeds_extras

    def _match_step(self, lane: str, step: int) -> tuple[list[Op | None], set[object]]:
        """The counterpart of each op, and what the other run's make.

        A line whose text the other run lacks was edited, so its ops are matched with those of such lines there. So it
        is with a module that the other run lacks, which was renamed.
        """
        ours, theirs = (recording.ops(lane, step) for recording in self._recordings)
        texts = {op.label for op in ours} & {op.label for op in theirs}
        modules = {op.module for op in ours} & {op.module for op in theirs}

        def key(op: Op) -> Hashable:
            return op.name, op.module if op.module in modules else "renamed", op.phase, op.label in texts and op.label

        waiting: dict[Hashable, deque[Op]] = defaultdict(deque)
        for op in theirs:
            waiting[key(op)].append(op)
        counterparts = [waiting[key(op)].popleft() if waiting[key(op)] else None for op in ours]
        return counterparts, {(op.name, op.made) for op in theirs}
