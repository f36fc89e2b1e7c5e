"""Pooling and interpolation as sparse linear maps, one for each dimension. They need no compiler."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from samebits.kernels.offsets import Table


class Taps:
    """Output `outputs[t]` takes input `inputs[t]` with `weights[t]`. The inputs must lie below `size`."""

    def __init__(self, count: int, size: int, outputs: Any, inputs: Any, weights: Any) -> None:
        self.count, self.size, self._given = count, size, (outputs, inputs, weights)
        order = np.argsort(outputs, kind="stable")
        bounds = np.searchsorted(outputs[order], np.arange(count + 1))
        self.tables = (
            Table(bounds.astype(np.int64)),
            Table(inputs[order].astype(np.int64)),
            Table(weights[order].astype(float)),
        )

    @classmethod
    def of_windows(cls, size: int, starts: Any, stops: Any, weight: Any = None) -> Taps:
        """Each output takes a range of inputs. `weight(outputs, inputs)` defaults to 1."""
        lengths = np.maximum(stops - starts, 0)
        outputs = np.repeat(np.arange(len(starts)), lengths)
        inputs = np.arange(len(outputs)) + (starts - (np.cumsum(lengths) - lengths))[outputs]
        return cls(len(starts), size, outputs, inputs, weight(outputs, inputs) if weight else np.ones(len(inputs)))

    @functools.cached_property
    def listed(self) -> tuple[Table, ...]:
        """The outputs, the inputs and the weights."""
        return tuple(Table(np.ascontiguousarray(each)) for each in self._given)

    @functools.cached_property
    def transposed(self) -> Taps:
        outputs, inputs, weights = self._given
        return Taps(self.size, self.count, inputs, outputs, weights)
