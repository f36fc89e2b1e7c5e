"""Holds still an op that varies by itself, with PyTorch's own switches, and tells which of them it took."""

from __future__ import annotations

from collections.abc import Iterator

from samebits.analysis.findings import Finding, FirstDifference
from samebits.experiments import attribute
from samebits.experiments.baseline import AGREEING_RUNS, Baseline, Pin
from samebits.experiments.trials import Divergence, Trials
from samebits.plan import EVERYWHERE, NO_BENCHMARK, STRICTLY
from samebits.recording.model import COMPILED_REGION, Op
from samebits.recording.scratch import ScratchRecording
from samebits.sources.reductions import Benchmark, needs_strictness


class OpPins:
    """Chooses the pins of a baseline."""

    def __init__(self, trials: Trials, baseline: Baseline) -> None:
        self._trials, self._baseline = trials, baseline
        self._tried: set[tuple[str, tuple[str, ...]]] = set()
        self._described: dict[str, FirstDifference] = {}

    def try_next(self, divergence: Divergence) -> bool:
        """Drop the pin that has failed for the located op, and take the next. Returns whether one was left."""
        assert divergence.located
        baseline, op, before = self._baseline, divergence.located.op, self._baseline.pins
        baseline.pins = [pin for pin in before if pin.label != op.label]
        for choice in _choices(op, divergence.first.recording):
            if (str(op.site), choice) not in self._tried:
                self._tried.add((str(op.site), choice))
                if op.label not in self._described:
                    self._described[op.label] = self._trials.describe(divergence)
                baseline.pins += [Pin(each, op.label, self._described[op.label]) for each in choice]
                return True
        return False

    def findings(self) -> Iterator[Finding]:
        """One for each pin that is left. It takes more runs if too few have agreed under them."""
        comparable = self._trials.tolerance.unstable_from
        for pin in self._baseline.pins:
            is_comparable = comparable is None or comparable > (pin.first.step or 0)
            agreeing = self._baseline.count_agreeing_runs() if is_comparable else 0
            proved = agreeing >= AGREEING_RUNS
            if pin.line == NO_BENCHMARK:
                yield attribute.autotuning(pin.first, self._baseline.trial.recording, agreeing, proved=proved)
            else:
                yield attribute.reduction(pin.first, pin.line, agreeing, proved=proved)


def may_be_timed(op: Op, recording: ScratchRecording) -> bool:
    """Whether `cudnn.benchmark` may choose its algorithm. Of PyTorch's own ops, only convolutions are timed."""
    return bool(recording.facts(Benchmark)) and ("conv" in op.name or not op.name.startswith("aten."))


def _choices(op: Op, recording: ScratchRecording) -> list[tuple[str, ...]]:
    """One switch at a time, the narrowest first, and then both."""
    switches: list[tuple[str, ...]] = [(STRICTLY if needs_strictness(op.name) else EVERYWHERE,)]
    if op.name == COMPILED_REGION:  # It may have attention in it.
        switches.append((STRICTLY,))
    elif op.site is not None and "cudnn_attention" not in op.name:  # The forward pass must choose another kernel.
        switches.insert(0, (str(op.site),))
    if may_be_timed(op, recording):
        return [(NO_BENCHMARK,), *switches, *((NO_BENCHMARK, *each) for each in switches)]
    return switches
