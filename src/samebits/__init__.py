"""Find the line that makes a PyTorch program irreproducible, fix it, and prove it."""

import importlib
from typing import TYPE_CHECKING, Any

from samebits.errors import NotPortableError, NotPortableWarning
from samebits.marks import step, watch

if TYPE_CHECKING:
    from samebits import exact
    from samebits.kernels.context import portable

__all__ = ["NotPortableError", "NotPortableWarning", "exact", "portable", "step", "watch"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """The command line and the probe import this package too, and need neither of these."""
    if name == "exact":
        return importlib.import_module("samebits.exact")
    if name == "portable":
        return importlib.import_module("samebits.kernels.context").portable
    raise AttributeError(f"module 'samebits' has no attribute {name!r}")
