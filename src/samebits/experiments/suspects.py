"""The knobs that trials reached, and the search among them for one that makes a difference."""

from __future__ import annotations

from collections.abc import Callable

from samebits.recording.events import Leak, Use
from samebits.recording.scratch import Recording

Family = list[Use]


def leak_of(use: Use) -> Leak:
    return Leak(**use.leak)


class Suspects:
    def __init__(self, axis: str | None = None) -> None:
        """The knobs of one axis, or those of none."""
        self._axis = axis
        self._uses: dict[str, Use] = {}
        #: The knobs that are explained, and stay pinned from then on.
        self.pinned: set[str] = set()

    def learn(self, recording: Recording) -> None:
        found: dict[str, Use] = {}
        for use in recording.uses():
            if leak_of(use).axis == self._axis and (use.knob not in found or use.odds > found[use.knob].odds):
                found[use.knob] = use
        for knob, use in found.items():
            self._uses.setdefault(knob, use)

    def controls(self) -> set[str]:
        return {control for use in self._uses.values() if (control := leak_of(use).control)}

    def families(self) -> list[Family]:
        """The likeliest first. Within a family, the lines in the order in which the program reached them."""
        families: dict[str, Family] = {}
        for use in sorted(self._uses.values(), key=lambda use: use.file is None):
            if use.knob not in self.pinned:
                families.setdefault(use.family, []).append(use)
        return sorted(families.values(), key=_odds, reverse=True)

    def pin(self, culprit: Use, family: Family) -> set[str]:
        """Pin what the culprit's fix would cure: its family or itself, and its cause's other knobs on that line."""
        knobs = {use.knob for use in ([culprit] if leak_of(culprit).separate else family)}
        for use in self._uses.values():
            same_line = culprit.file is not None and (use.file, use.line) == (culprit.file, culprit.line)
            if same_line and leak_of(use).cause == leak_of(culprit).cause and not leak_of(use).separate:
                knobs.add(use.knob)
        self.pinned |= knobs
        return knobs


def _odds(family: Family) -> float:
    return max(0.25, *(use.odds for use in family))


def bisect(groups: list[Family], differs: Callable[[list[Use]], bool | None]) -> Family | None:
    """The first group that makes a difference, given that all together do. None if a test could not tell."""
    while len(groups) > 1:
        odds = [_odds(group) for group in groups]
        cut = min(range(1, len(groups)), key=lambda at: abs(2 * sum(odds[:at]) - sum(odds)))
        answer = differs([use for group in groups[:cut] for use in group])
        if answer is None:
            return None
        groups = groups[:cut] if answer else groups[cut:]
    return groups[0] if groups else None
