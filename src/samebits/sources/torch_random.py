"""PyTorch's global generator until it is seeded, and `seed()`, which takes a seed from the system."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from samebits.recording.events import Leak
from samebits.runtime import sites
from samebits.runtime.imports import when_imported
from samebits.runtime.patching import wrap
from samebits.runtime.session import Session
from samebits.sources._seeds import note_late_seed, seed_at_caller, seed_for

# Draws happen below Python, so this knob has no line. The first op that differs supplies it.
GLOBAL = Leak(
    "torch.default_generator",
    "unseeded-rng",
    meaning="this draws from PyTorch's global generator, which has no seed at this point",
    pin="that generator's seed",
    fix="call torch.manual_seed(...) before this line",
)
FROM_SYSTEM = Leak(
    "torch.seed",
    "unseeded-rng",
    meaning="seed() gives a PyTorch generator a new seed from the system",
    pin="that seed",
    fix="call manual_seed(...) instead; to read the current seed, use initial_seed()",
)


def install(session: Session) -> None:
    when_imported("torch", lambda torch: _Source(session, torch))


class _Source:
    def __init__(self, session: Session, torch: Any) -> None:
        from samebits.recording.digest import Quiet

        self._session, self._torch, self._quiet = session, torch, Quiet
        self._manual_seed = torch.Generator.manual_seed
        setting = session.turn(GLOBAL, None, sites.DIRECT, knob=GLOBAL.name)
        torch.manual_seed(seed_for(session, GLOBAL.name, setting, self._flips))
        self._untouched: Any = torch.default_generator.get_state()
        wrap(torch.Generator, "manual_seed", self._seeding)
        wrap(torch.Generator, "seed", self._seed_from_system)

    def _flips(self, seed: int) -> tuple[object, ...]:
        torch = self._torch

        def first(draw: Callable[..., Any], *args: Any) -> Any:
            return draw(*args, generator=self._manual_seed(torch.Generator(), seed), device="cpu")

        with self._quiet():
            return (
                bool(first(torch.rand, 1) < 0.5),
                int(first(torch.randint, 2, (1,))),
                int(first(torch.randperm, 2)[0]),
            )

    def _seeding(self, original: Callable[..., Any], generator: Any, seed: Any) -> Any:
        if generator is self._torch.default_generator and self._untouched is not None:
            untouched, self._untouched = self._untouched, None
            with self._quiet():
                in_time = generator.get_state().equal(untouched)
            if in_time:
                self._session.turn(GLOBAL, None, 0, knob=GLOBAL.name)
            else:
                note_late_seed(self._session, GLOBAL)
        return original(generator, seed)

    def _seed_from_system(self, original: Callable[..., int], generator: Any) -> int:
        seed = seed_at_caller(self._session, FROM_SYSTEM, self._flips)
        self._seeding(self._manual_seed, generator, seed)
        return seed
