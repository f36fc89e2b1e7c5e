"""Plain tensors that are a rank's piece of an activation. The kernels follow them, and a pipeline passes them on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from samebits import torch_internals


class Split(NamedTuple):
    """Where a piece lies in the whole.

    Its dimension `dim` is made of `runs` blocks. Each is the share of a whole block that `size` from `start` is of
    `total`. A `dim` of None says that the piece has gone through an op that we could not follow.
    """

    dim: int | None
    runs: int
    start: int
    size: int
    total: int


#: The `Split` of each piece.
splits = torch_internals.weak_tensor_dict()
#: While the portable kernels are in use, what makes them follow pieces from now on.
followers: list[Callable[[], object]] = []


def mark(piece: Any, split: Split) -> None:
    """For a piece that no op has made from another."""
    splits[piece] = split
    for follow in followers:
        follow()
