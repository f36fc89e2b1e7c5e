"""Notices a data set that draws from a generator of its own, which seeding the global ones does not reach."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

from samebits.errors import ReproducibilityWarning
from samebits.recording import generators


@contextlib.contextmanager
def warning_of_draws(roots: dict[str, object]) -> Iterator[None]:
    """Warn if the block draws from a private generator that these objects lead to."""
    found = [(name, each, generators.digest_of(each)) for name, each in generators.within(roots, depth=4).items()]
    yield
    for name, generator, before in found:
        if generators.digest_of(generator) != before:
            message = (
                f"samebits.DataLoader: loading draws from {name}, a generator of its own. Unless that is seeded anew "
                "for each sample, samples depend on the workers and ranks, and change on resuming"
            )
            warnings.warn(message, ReproducibilityWarning, stacklevel=1)
