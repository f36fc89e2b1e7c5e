"""Find the line that makes a PyTorch program irreproducible, and prove it."""

from samebits.marks import step, watch

__all__ = ["step", "watch"]
__version__ = "0.1.0"
