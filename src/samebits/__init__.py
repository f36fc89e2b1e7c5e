"""Find the line that makes a PyTorch program irreproducible, fix it, and prove it."""

import importlib
from typing import TYPE_CHECKING, Any

from samebits.errors import (
    CheckpointError,
    NotPortableError,
    NotPortableWarning,
    ReplicaMismatchError,
    ReproducibilityWarning,
)
from samebits.marks import step, watch

if TYPE_CHECKING:
    from samebits import exact
    from samebits.assertion import assert_reproducible
    from samebits.equivalence import assert_equivalent
    from samebits.kernels.context import portable
    from samebits.llm.sampler import Sampler
    from samebits.recording.fingerprints import fingerprint
    from samebits.seeding import seed
    from samebits.training.loader import DataLoader
    from samebits.training.loading import load_checkpoint
    from samebits.training.parallel import DataParallel
    from samebits.training.saving import save_checkpoint

__all__ = [
    "CheckpointError",
    "DataLoader",
    "DataParallel",
    "NotPortableError",
    "NotPortableWarning",
    "ReplicaMismatchError",
    "ReproducibilityWarning",
    "Sampler",
    "assert_equivalent",
    "assert_reproducible",
    "exact",
    "fingerprint",
    "load_checkpoint",
    "portable",
    "save_checkpoint",
    "seed",
    "step",
    "watch",
]
__version__ = "0.1.0"

#: The command line, the probe and the pytest plugin import this package too, and need none of these.
_HOMES = {
    "DataLoader": "training.loader",
    "DataParallel": "training.parallel",
    "Sampler": "llm.sampler",
    "assert_equivalent": "equivalence",
    "assert_reproducible": "assertion",
    "fingerprint": "recording.fingerprints",
    "load_checkpoint": "training.loading",
    "portable": "kernels.context",
    "save_checkpoint": "training.saving",
    "seed": "seeding",
}


def __getattr__(name: str) -> Any:
    if name in ("exact", "accelerate", "lightning", "transformers", "trl"):
        return importlib.import_module(f"samebits.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"samebits.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'samebits' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
