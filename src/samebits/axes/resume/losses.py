"""Names what a resumed run has lost.

Whatever differs from the unbroken run's state at the same step is a suspect. All are put back by force, and then each
is left out in turn. The position in the data cannot be put back, so it is what remains.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from samebits import causes
from samebits.analysis.compare import Comparison
from samebits.analysis.describe import describe
from samebits.analysis.findings import Finding, FirstDifference
from samebits.analysis.match.by_offset import ByOffset
from samebits.axes.resume.probe import BUFFERS, DATA, GENERATOR, OPTIMIZER, SETTINGS, WEIGHTS, Load, Restore, State
from samebits.experiments.trials import Trial
from samebits.experiments.variants import AxisCheck
from samebits.recording.model import AT_END, STEP, Site
from samebits.recording.scratch import ScratchRecording

_CAUSE = causes.Cause("lost-state", causes.ARGUMENTS)
_NEVER = (AT_END + 1, True)
_GLOBAL = {
    "torch": ("PyTorch's global generator", "torch.get_rng_state()"),
    "random": ("the global generator of Python's random", "random.getstate()"),
    "numpy": ("NumPy's global generator", "numpy.random.get_state()"),
}
_DATA_FIX = "save the step and the sampler's place in the epoch, and go on from there, as samebits.DataLoader does"
_OTHER_FIX = (
    "save and load whatever else the loop carries along, such as a GradScaler, averaged weights or the best loss"
)


@dataclass(frozen=True)
class _Suspect:
    #: The step of the resumed run at which it was seen to differ.
    step: int
    name: str
    seen: str
    fix: str


class Mismatch(NamedTuple):
    """Where a resumed run first differs from the unbroken one."""

    #: As `ByOffset.order` has it.
    when: tuple[int, ...]
    first: FirstDifference
    is_of_length: bool


class Search:
    """Starts from the run that has just resumed, at step `offset` of the unbroken one."""

    def __init__(self, check: AxisCheck, resumed: Trial, offset: int, saved_at: Site | None) -> None:
        self._check, self._resumed, self._offset = check, resumed, offset
        self._origin = next((load.site for load in resumed.recording.facts(Load) if load.site), saved_at)

    def explain(self) -> list[Finding]:
        """One for each thing that was lost, if the resumed run differs."""
        if (mismatch := self._compare(self._resumed.recording)) is None:
            return []
        self._mismatch, check = mismatch, self._check
        plan = check.plan.but(sbr=False, axis_options={check.axis: Restore(self._offset)})
        self._reference = check.trials.run(plan, "keeping the state that the unbroken run has there").recording
        suspects = self._differences(self._resumed.recording)
        suspects.pop(DATA, None)
        repaired, left = self._put_back(list(suspects)) if suspects else (self._resumed.recording, mismatch)
        has_helped = _when(left) > mismatch.when
        findings = []
        for key, suspect in suspects.items():
            others = [each for each in suspects if each != key]
            if has_helped and (not others or _when(self._put_back(others, left)[1]) < _when(left)):
                far = f"up to step {left.first.step}" if left else "to its end"
                evidence = f"with {suspect.name} put back by force, the resumed run matches the unbroken one {far}"
                if others:
                    evidence = f"with all that differs put back by force, the run matches the unbroken one {far}"
                    evidence += f"; with all but {suspect.name}, it does not"
                findings.append(self._lost(suspect, evidence, mismatch, proved=True))
            elif not has_helped and suspect.step <= mismatch.when[0] and _is_lost_anyway(key, suspects):
                evidence = "it differs from the unbroken run's, but putting it back is not enough"
                findings.append(self._lost(suspect, evidence, mismatch, proved=False))
        return [*findings, self._remainder(repaired, left or mismatch)] if left or not findings else findings

    def _compare(self, resumed: ScratchRecording) -> Mismatch | None:
        matching = ByOffset(self._check.control.recording, resumed, self._offset)
        if (difference := Comparison(matching).finish().first) is None:
            self._check.trials.conclude("agrees with it")
            return None
        first = describe(matching, difference)
        self._check.trials.conclude(f"differs from the unbroken run at step {first.step}")
        return Mismatch(matching.order(difference), first, difference.kind == STEP and difference.is_unmatched)

    def _put_back(self, keys: list[str], up_to: Mismatch | None = None) -> tuple[ScratchRecording, Mismatch | None]:
        restore = Restore(0, tuple(keys), str(self._reference.folder))
        plan = self._resumed.plan.but(axis_options={self._check.axis: restore})
        if up_to and up_to.when[0] < self._resumed.recording.steps():
            plan = plan.but(steps=max(1, up_to.when[0] + 1))
        trial = self._check.trials.run(plan, f"resuming, and putting back: {', '.join(keys)}")
        if trial.broke:
            return self._resumed.recording, self._mismatch
        return trial.recording, self._compare(trial.recording)

    def _differences(self, resumed: ScratchRecording) -> dict[str, _Suspect]:
        """The earliest of each kind, under the name by which a plan puts it back."""
        theirs = {(process, *state[:3]): state.values for process, state in self._reference.facts_by_process(State)}
        found: dict[str, _Suspect] = {}
        for process, (kind, step, item, ours) in sorted(resumed.facts_by_process(State), key=lambda each: each[1].step):
            if (usual := theirs.get((process, kind, step, item))) is not None:
                names = [
                    name for name in usual if ours.get(name) != usual[name] and (name in ours or kind == OPTIMIZER)
                ]
                for name in names:
                    key = f"{kind} {name}" if kind == GENERATOR else kind
                    found.setdefault(key, self._suspect(kind, step, name, ours.get(name), usual[name]))
        return found

    def _suspect(self, kind: str, step: int, name: str, ours: str | None, usual: str) -> _Suspect:
        if kind == GENERATOR:
            words, state = _GLOBAL.get(name, (f"the generator {name}", "its state"))
            hint = ", after anything that draws from it, as each iter() of a DataLoader does" if name == "torch" else ""
            return _Suspect(
                step, words, "it is in another state when training goes on", f"restore {state}, each rank its own{hint}"
            )
        if kind == SETTINGS:
            words = "the learning rate" if name == "lr" else f"the optimizer's setting {name}"
            seen = f"at step {step + self._offset} it is {ours} in place of {usual}"
            return _Suspect(step, words, seen, "save and load the scheduler's state_dict, or the step that it follows")
        if kind == OPTIMIZER:
            seen = f"its {name.partition('.')[2]} {'differs' if ours else 'is missing'}"
            return _Suspect(step, "the optimizer's state", seen, "save and load optimizer.state_dict()")
        if kind == BUFFERS:
            fix = "save and load model.state_dict(), which has every buffer that is registered as persistent"
            return _Suspect(step, "a buffer", f"{name} differs", fix)
        if kind == WEIGHTS:
            return _Suspect(step, "a weight", f"{name} differs", "save and load model.state_dict(), in its own dtype")
        return _Suspect(step, "the position in the data", f"step {step + self._offset} gets other samples", _DATA_FIX)

    def _lost(self, suspect: _Suspect, evidence: str, mismatch: Mismatch, *, proved: bool) -> Finding:
        meaning = f"{suspect.name} is not restored: {suspect.seen}"
        return Finding(_CAUSE, proved, self._origin, meaning, evidence, suspect.fix, mismatch.first)

    def _remainder(self, repaired: ScratchRecording, left: Mismatch) -> Finding:
        evidence = "the runs differ even when all other state that samebits can reach is as in the unbroken run"
        data = self._differences(repaired).get(DATA)
        if data is not None and data.step <= left.when[0]:
            return self._lost(data, evidence, left, proved=False)
        if left.is_of_length:
            count = _Suspect(0, "the position in the data", "the resumed run takes another number of steps", _DATA_FIX)
            return self._lost(count, evidence, left, proved=False)
        other = _Suspect(
            0, "something", "it is not in the generators, the optimizer or the models being trained", _OTHER_FIX
        )
        return self._lost(other, evidence, left, proved=False)


def _when(mismatch: Mismatch | None) -> tuple[int, ...]:
    return mismatch.when if mismatch else _NEVER


def _is_lost_anyway(key: str, suspects: dict[str, _Suspect]) -> bool:
    """A generator may differ because other data was drawn, and the learning rate is part of the optimizer's state."""
    return not key.startswith(GENERATOR) and not (key == SETTINGS and OPTIMIZER in suspects)
