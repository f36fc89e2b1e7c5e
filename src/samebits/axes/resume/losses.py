"""Names what a resumed run has lost.

Whatever differs from the unbroken run's state at the same step is a suspect. All are put back by force, and then each
is left out in turn. The position in the data cannot be put back, so it is what remains.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from samebits.analysis.findings import Finding
from samebits.analysis.match.by_offset import Mismatch, first_mismatch
from samebits.experiments.trials import Lab, Trial
from samebits.plan import BUFFERS, DATA, GENERATOR, OPTIMIZER, SETTINGS, WEIGHTS
from samebits.recording.events import AT_END, Site
from samebits.recording.scratch import Recording

_CAUSE = "lost-state"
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


class Search:
    def __init__(self, lab: Lab, control: Trial, resumed: Trial, offset: int, saved_at: Site | None) -> None:
        self._lab, self._control, self._resumed, self._offset = lab, control, resumed, offset
        loads = (Site(*fact.value) for fact in resumed.recording.facts("load") if fact.value)
        self._origin = next(loads, saved_at)
        plan = dataclasses.replace(control.plan, keep_files=False, taped=False, state_from=offset)
        self._reference = lab.run(plan, "keeping the state that the unbroken run has there").recording

    def explain(self, mismatch: Mismatch) -> list[Finding]:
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
                findings.append(self._lost(suspect, evidence, mismatch, proved=True))
            elif not has_helped and suspect.step <= mismatch.when[0] and _is_lost_anyway(key, suspects):
                evidence = "it differs from the unbroken run's, but putting it back is not enough"
                findings.append(self._lost(suspect, evidence, mismatch, proved=False))
        return [*findings, self._remainder(repaired, left or mismatch)] if left or not findings else findings

    def _put_back(self, keys: list[str], horizon: Mismatch | None = None) -> tuple[Recording, Mismatch | None]:
        plan = dataclasses.replace(self._resumed.plan, put_back=keys, state_folder=str(self._reference.path.parent))
        if horizon and horizon.when[0] < self._resumed.recording.steps():
            plan = dataclasses.replace(plan, steps=max(1, horizon.when[0] + 1))
        trial = self._lab.run(plan, f"resuming, and putting back: {', '.join(keys)}")
        if trial.broke:
            return self._resumed.recording, first_mismatch(
                self._control.recording, self._resumed.recording, self._offset
            )
        found = first_mismatch(self._control.recording, trial.recording, self._offset)
        self._lab.conclude(f"differs from the unbroken run at step {found.first.step}" if found else "agrees with it")
        return trial.recording, found

    def _differences(self, resumed: Recording) -> dict[str, _Suspect]:
        """The earliest of each kind, under the name by which a plan puts it back."""
        theirs = {(fact.process, *fact.value[:3]): fact.value[3] for fact in self._reference.facts("state")}
        found: dict[str, _Suspect] = {}
        for fact in sorted(resumed.facts("state"), key=lambda fact: fact.value[1]):
            kind, step, item, ours, _ = fact.value
            if (usual := theirs.get((fact.process, kind, step, item))) is not None:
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
            hint = ", after anything that draws from it, as each iter() of a DataLoader does" * (name == "torch")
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

    def _remainder(self, repaired: Recording, left: Mismatch) -> Finding:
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


def _when(mismatch: Mismatch | None) -> tuple[int, bool]:
    return mismatch.when if mismatch else _NEVER


def _is_lost_anyway(key: str, suspects: dict[str, _Suspect]) -> bool:
    """A generator may differ because other data was drawn, and the learning rate is part of the optimizer's state."""
    return not key.startswith(GENERATOR) and not (key == SETTINGS and OPTIMIZER in suspects)
