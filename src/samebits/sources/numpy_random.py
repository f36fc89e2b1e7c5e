"""NumPy's global generator until it is seeded, and every other generator that asks the system for its seed."""

from __future__ import annotations

import _thread
import sys
from collections.abc import Callable
from typing import Any

from samebits.recording.events import Leak
from samebits.runtime import sites
from samebits.runtime.borrowing import borrowers
from samebits.runtime.imports import when_imported
from samebits.runtime.patching import Undo, wrap
from samebits.runtime.session import Session
from samebits.sources._pinning import Pinning
from samebits.sources._seeds import GlobalGenerator, seed_at_caller

GLOBAL = Leak(
    "numpy.random",
    "unseeded-rng",
    meaning="this draws from NumPy's global generator, which has no seed at this point",
    pin="that generator's seed",
    fix="call np.random.seed(...) before this line, or pass a seed or a seeded generator here",
    cure="",
)
PRIVATE = Leak(
    "numpy.default_rng",
    "unseeded-rng",
    meaning="a private NumPy generator takes its seed from the system here; np.random.seed does not reach it",
    pin="that generator's seed",
    fix="give it a seed: default_rng(seed), or the library's own way, such as env.action_space.seed(seed)",
    cure="",
)

_constructing = _thread._local()


def install(session: Session) -> None:
    when_imported("numpy.random", lambda module: _Source(session, module))


def pin(pinning: Pinning) -> None:
    when_imported("numpy.random", lambda module: _Pin(pinning, module))


def _construct(original: Callable[..., None], generator: Any, seed: Any = None) -> None:
    """Even with a seed, a `RandomState` first asks the system for one, which it then throws away."""
    _constructing.has_seed = seed is not None
    try:
        original(generator, seed)
    finally:
        _constructing.has_seed = False


def _is_thrown_away() -> bool:
    return getattr(_constructing, "has_seed", False)


class _Pin:
    def __init__(self, pinning: Pinning, random: Any) -> None:
        self._pinning, self._random, self._is_ours = pinning, random, True
        self._restart()  # First, since a check takes its own patch off `seed` at this call.
        pinning.keep_seeded(self._restart)
        wrap(random, "seed", self._seeded)
        wrap(random.RandomState, "__init__", _construct)
        wrap(sys.modules["numpy.random.bit_generator"], "randbits", self._system_seed)

    def _restart(self) -> None:
        if self._is_ours:
            seed = self._pinning.global_seed(GLOBAL.name)
            self._random.seed([seed >> shift & 0xFFFFFFFF for shift in range(0, 128, 32)] if seed >> 32 else seed)
            self._is_ours = True

    def _seeded(self, original: Callable[..., None], seed: Any = None) -> None:
        if borrowers:
            return original(seed)
        self._is_ours = seed is None and self._pinning.session.is_between_tasks  # It asks for what every task gets.
        self._restart() if self._is_ours else original(seed)

    def _system_seed(self, original: Callable[[int], int], bits: int) -> int:
        seed = None if _is_thrown_away() else self._pinning.private_seed(PRIVATE.name, sites.caller())
        return original(bits) if seed is None else seed % (1 << bits)


class _Source:
    def __init__(self, session: Session, random: Any) -> None:
        self._session, self._random = session, random
        self._instance, self._scratch = random.mtrand._rand, random.RandomState(0)
        self._global = GlobalGenerator(session, GLOBAL, self._legacy_flips, self._instance.seed)
        self._global.start()
        self._get_state = self._instance.get_state
        wrap(sys.modules["numpy.random.bit_generator"], "randbits", self._system_seed)
        wrap(random.RandomState, "__init__", _construct)
        self._watching: list[Undo] = []
        special = {"seed": self._seed, "get_state": self._saving, "set_state": self._restoring}
        for name in [name for name in vars(random.RandomState) if not name.startswith("_")]:
            around = special.get(name, self._draw)
            if hasattr(random, name):
                self._watching.append(wrap(random, name, around))
            # scikit-learn and SciPy take the generator itself and call its methods.
            self._watching.append(wrap(random.RandomState, name, self._on_global(around)))
        self._watching += [wrap(random, name, self._draw) for name in ("ranf", "sample") if hasattr(random, name)]

    def _on_global(self, around: Callable[..., Any]) -> Callable[..., Any]:
        def method(original: Callable[..., Any], generator: Any, /, *args: Any, **kwargs: Any) -> Any:
            if generator is self._instance:
                return around(original, generator, *args, **kwargs)
            return original(generator, *args, **kwargs)

        return method

    def _legacy_flips(self, seed: int) -> tuple[object, ...]:
        self._scratch.seed(seed)
        word = int.from_bytes(self._scratch.bytes(4), "little")
        return word >> 31, word & 1

    def _flips(self, seed: int) -> tuple[object, ...]:
        word = int(self._random.PCG64(seed).random_raw())
        return word >> 63, word >> 31 & 1, word & 1

    def _system_seed(self, original: Callable[[int], int], bits: int) -> int:
        if _is_thrown_away():
            return original(bits)
        return seed_at_caller(self._session, PRIVATE, self._flips)

    def _stop_watching(self) -> None:
        while self._watching:
            self._watching.pop()()

    def _draw(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._watching and not borrowers:
            self._global.before_draw()
        return original(*args, **kwargs)

    def _seed(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._watching and not borrowers:
            self._global.seeded()
            self._stop_watching()
        return original(*args, **kwargs)

    def _saving(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # The program may rewind to this state and expect the same draws again, so reseeding must end here.
        if self._watching and not borrowers and sites.trace_back()[1] == sites.DIRECT:
            self._global.before_draw()
            self._stop_watching()
        return original(*args, **kwargs)

    def _restoring(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before = self._get_state(legacy=False)["state"]
        original(*args, **kwargs)
        if not borrowers and repr(before) != repr(self._get_state(legacy=False)["state"]):
            self._stop_watching()
