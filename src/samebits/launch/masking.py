"""Where `masked` used to be."""

from samebits.masking import masked

__all__ = ["masked"]
