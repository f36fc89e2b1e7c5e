"""The knobs that trials reached, and the search among them for one that makes a difference."""

from __future__ import annotations

from collections.abc import Callable

from samebits.experiments.trials import Trial
from samebits.recording.facts import Use
from samebits.recording.scratch import ScratchRecording

Group = list[Use]


class Suspects:
    """The knobs of one axis, or those of none."""

    def __init__(self, axis: str | None = None) -> None:
        self._axis = axis
        self._uses: dict[str, Use] = {}
        #: The knobs that are explained, and stay pinned from then on.
        self.pinned: set[str] = set()

    def learn(self, recording: ScratchRecording) -> None:
        """Add those that this run reached."""
        found: dict[str, Use] = {}
        for use in recording.uses():
            if use.source.axis == self._axis and (use.knob not in found or use.weight > found[use.knob].weight):
                found[use.knob] = use
        for knob, use in found.items():
            self._uses.setdefault(knob, use)

    def controls(self) -> set[str]:
        """Those that their sources need."""
        return {control for use in self._uses.values() if (control := use.source.control)}

    def groups(self) -> list[Group]:
        """The likeliest first. Within a group, the lines in the order in which the program reached them."""
        groups: dict[str, Group] = {}
        for use in sorted(self._uses.values(), key=lambda use: use.site is None):
            if use.knob not in self.pinned:
                groups.setdefault(use.group, []).append(use)
        return sorted(groups.values(), key=_weight, reverse=True)

    def pin(self, culprit: Use, group: Group) -> set[str]:
        """Pin what the culprit's fix would cure: its group or itself, and its cause's other knobs on that line."""
        knobs = {use.knob for use in ([culprit] if culprit.source.separate else group)}
        for use in self._uses.values():
            same_line = culprit.site is not None and use.site == culprit.site
            if same_line and use.source.cause == culprit.source.cause and not use.source.separate:
                knobs.add(use.knob)
        self.pinned |= knobs
        return knobs


def _weight(group: Group) -> float:
    return max(0.25, *(use.weight for use in group))


def bisect(groups: list[Group], run: Callable[[list[Use]], Trial]) -> Group | None:
    """The first group that makes a difference, given that all together do. None if a run broke."""
    while len(groups) > 1:
        weights = [_weight(group) for group in groups]
        cut = min(range(1, len(groups)), key=lambda at: abs(2 * sum(weights[:at]) - sum(weights)))
        trial = run([use for group in groups[:cut] for use in group])
        if trial.broke:
            return None
        groups = groups[:cut] if trial.divergence else groups[cut:]
    return groups[0] if groups else None
