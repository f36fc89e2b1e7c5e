"""The measures of variability of arXiv 2408.05148, and a test of whether a sample is Gaussian."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from samebits.doctor.results import Points

_BINS, _LEAST_DISTINCT = 24, 8


def v_s(value: float, reference: float) -> float:
    """How far a number is from its reference, as a share of that."""
    return 1 - abs(value / reference)


def v_ermv(reference: torch.Tensor, other: torch.Tensor) -> float:
    """The mean of |A - B| / |A|, over the elements where A is not zero."""
    a, b = reference.double(), other.double()
    return float(((a - b).abs() / a.abs())[a != 0].mean()) if a.any() else 0.0


def v_c(reference: torch.Tensor, other: torch.Tensor) -> float:
    """The share of elements whose bits differ."""
    kind = {2: torch.int16, 4: torch.int32, 8: torch.int64}[reference.element_size()]
    return int((reference.view(kind) != other.view(kind)).sum()) / reference.numel()


def gaussian_p(sample: list[float]) -> float | None:
    """The p-value of the Jarque-Bera test, which looks at skewness and kurtosis. None for a handful of values."""
    if len(set(sample)) < _LEAST_DISTINCT:
        return None
    standard: Any = (np.array(sample) - np.mean(sample)) / np.std(sample)
    statistic = len(sample) / 6 * (np.mean(standard**3) ** 2 + (np.mean(standard**4) - 3) ** 2 / 4)
    return math.exp(-statistic / 2)


def histogram(sample: list[float]) -> dict[str, Points]:
    """Its outline, and the Gaussian of equal mean and spread. Rounded sums lie on a grid, so the bins follow that."""
    values, mean, spread = np.unique(sample), float(np.mean(sample)), float(np.std(sample))
    grid = float(np.diff(values).min())
    width = grid * math.ceil((values[-1] - values[0] + grid) / grid / _BINS)
    counts, edges = np.histogram(sample, np.arange(values[0] - grid / 2, values[-1] + width, width))
    outline = [(float(edges[at + side]), float(count)) for at, count in enumerate(counts) for side in (0, 1)]
    peak = len(sample) * width / (spread * math.sqrt(2 * math.pi))
    curve = [
        (x, peak * math.exp(-(((x - mean) / spread) ** 2) / 2)) for x in np.linspace(edges[0], edges[-1], 60).tolist()
    ]
    return {"runs": outline, "a Gaussian": curve}
