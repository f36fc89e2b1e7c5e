"""Keeps PyTorch from its widest kernels, and then the libraries beside it too."""

import platform

from samebits.axes.isa.probe import Capability
from samebits.experiments.variants import AxisCheck, CannotVary, Variant
from samebits.sources.processor import CAPABILITY, VECTORS, WITHOUT_AVX


def vary(check: AxisCheck) -> str:
    """Try each lower instruction set that this processor has."""
    usual = check.fact_of_first_rank(Capability).name
    lower = {"AVX512": ["avx2", "default"], "DEFAULT": [], "NO AVX": []}.get(usual, ["default"])
    variants = [Variant(f"PyTorch's {name} kernels in place of {usual}", VECTORS, {CAPABILITY: name}) for name in lower]
    if platform.machine() == "x86_64":
        variants.append(Variant("MKL, oneDNN and NumPy kept from AVX", VECTORS, WITHOUT_AVX | {CAPABILITY: "default"}))
    if not variants:
        raise CannotVary("PyTorch has only one set of kernels for this processor")
    return check.try_each(variants)
