"""Judges the first pair of runs, and makes further pairs that look closely at the ops where those leave a doubt."""

from __future__ import annotations

from collections.abc import Callable

from samebits.commands.compare.judging import Judge, Judgement, Window
from samebits.commands.compare.ledger import History
from samebits.commands.compare.printed import Printed
from samebits.commands.compare.words import LOST_PRECISION
from samebits.plan import Plan
from samebits.recording.nodes import MaskedRows
from samebits.recording.scratch import ScratchRecording

Recordings = tuple[ScratchRecording, ScratchRecording]
#: Runs each program under its plan, for a purpose.
RunBoth = Callable[[list[Plan], str], Recordings]

_MOST_CLOSER_LOOKS, _FIRST_STEPS = 3, 10


class Looks:
    """`recordings` are those of the first pair. `with_layers` gathers what a page shows."""

    def __init__(self, run_both: RunBoth, plan: Plan, recordings: Recordings, *, with_layers: bool) -> None:
        self._run_both, self._plan, self._recordings, self._with_layers = run_both, plan, recordings, with_layers
        self.printed, self._history = Printed(recordings), History()

    def settle(self) -> Judgement:
        """The one to report."""
        judgement = self._confirmed()
        if judgement.slight and not (judgement.finding or judgement.doubt):
            closer = self._look(judgement.slight)
            judgement = closer if closer.finding and not closer.lacks_detail else judgement
        if any(judgement.roundings) and not (judgement.finding or judgement.doubt):
            judgement = self._without_shared_roundings(judgement.roundings) or judgement
        # What fills the rows of padding hides all that agrees in the others. It may matter, so it decides no verdict.
        if judgement.finding and judgement.window and all(each.facts(MaskedRows) for each in self._recordings):
            closer = self._look(judgement.window.widened(), blank_rows=True)
            judgement = closer if closer.finding else judgement
        return judgement

    def _confirmed(self) -> Judgement:
        """A result may only seem to differ, if the other side has it in pieces and no sample shows that."""
        judgement, excused = self._judge(self._recordings), list[str]()
        for _ in range(_MOST_CLOSER_LOOKS):
            if not (judgement.window and judgement.lacks_detail):
                break
            closer = self._look(judgement.window)
            if closer.finding or closer.doubt:
                return closer
            if not judgement.suspects:
                break
            self._history.excused |= judgement.suspects.keys()
            excused.append(f"later values of {list(judgement.suspects.values())[-1]}")
            judgement = self._judge(self._recordings)
        judgement.not_observed = dict.fromkeys(excused) | judgement.not_observed
        return judgement

    def _without_shared_roundings(self, roundings: list[list[int]]) -> Judgement | None:
        """A loss of precision that shows once the rounded weights and data are taken for exact, as a file's are."""
        plan = self._plan.but(shadow=True, steps=min(_FIRST_STEPS, self._plan.observe.steps or _FIRST_STEPS))
        recordings = self._run_both([plan.but(rounded=each) for each in roundings], "from the weights as rounded")
        judgement = self._judge(recordings)
        return judgement if judgement.finding and judgement.finding.cause == LOST_PRECISION else None

    def _judge(self, recordings: Recordings, detail_from: tuple[int, int] | None = None) -> Judgement:
        return Judge(recordings, self.printed, self._history, detail_from).judge(with_layers=self._with_layers)

    def _look(self, window: Window, *, blank_rows: bool = False) -> Judgement:
        steps = min(window.steps, self._plan.observe.steps or window.steps)
        plan = self._plan.but(shadow=True, steps=steps, blank_rows=blank_rows)
        recordings = self._run_both([plan.but(detail=each) for each in window.positions], "to find the op")
        return self._judge(recordings, (window.positions[0][0], window.positions[1][0]))
