"""What a trial reports when it runs every op again in float64: a graph with a node for each tensor that is written.

A node holds no tensor. It has sums of the float64 values that no reshape or permutation changes, and perhaps a sample
of them. The sample is chosen by value, so two tensors that share elements keep the same ones, whatever their layouts.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from samebits.recording.model import Site, site_at

#: The op only copies elements; the values came from outside PyTorch; from a generator; from code that cannot be run in
#: float64; the node is a value inside an op such as attention; the op adds up the tensors of several ranks; or the node
#: is the part of a tensor that a view has picked.
MOVED, LOADED, DRAWN, UNFOLLOWED, INNER, COLLECTIVE, SLICE = (1 << bit for bit in range(7))
#: Its values were not computed in float64.
SOURCE = LOADED | DRAWN | UNFOLLOWED

# The kinds of result beside those of `model`. A *score* is what an op such as argmax chooses by.
START, WEIGHTS, GRADIENT, SCORE = "start", "weights", "gradient", "score"
#: What a function reads out on the way to a number that it returns. Only its accuracy counts.
HANDED = "handed"

#: The sample has the elements whose leading mantissa bits, counted from `_ORIGIN`, are below its `reach`.
WHOLE = 1 << 20
_ORIGIN = 0x9E377  # No round number stands near it.


def rank_of(high_words: Any) -> Any:
    """For a NumPy array of the upper 32 bits of float64 values, what `Sample.reach` is compared with."""
    ranks = high_words - _ORIGIN
    ranks &= WHOLE - 1
    return ranks


class Sums(NamedTuple):
    """Over the finite elements, less those that are so negative that they stand for a mask."""

    total: float
    absolute: float
    squares: float
    #: How many are NaN or +inf.
    odd: int = 0


class Sample(NamedTuple):
    """Where the distinct values other than zero lie in the process's file of samples, as float64."""

    offset: int
    length: int
    reach: int


class Node(NamedTuple):
    """One tensor, as an op wrote it or as the program took it for a result."""

    number: int
    time: int
    #: How many ops its process had run. Unlike the number, it is the same however much detail a trial keeps.
    position: int
    step: int
    op: str
    flags: int
    inputs: list[int]
    file: str | None
    line: int | None
    module: str | None
    phase: str
    #: The innermost line of a library other than PyTorch, if the user's line called one.
    library: str | None
    #: The file and the line from which the user's function was called, if the user's code did that.
    caller: Sequence[Any]
    dtype: str
    shape: list[int]
    sums: Sums
    sample: Sample | None
    #: The distance of the real tensor from the float64 one, relative to that.
    error: float = 0.0
    #: The unit roundoff of the narrowest float type on the way here.
    grain: float = 0.0
    #: For a tensor that was not computed in float64: how far from its exact value it may be, relatively.
    blur: float = 0.0
    #: The numbers and words among its arguments, and all those that choose between two functions.
    scalars: str = ""
    switches: str = ""
    #: For a result: its kind, and a name that it may have on the other side too.
    kind: str = ""
    label: str = ""
    #: A sum that depends on the order of the elements, for results and integer draws.
    order: float | None = None
    #: How many choices rounding would have flipped, and the greatest gap between the float64 values of such a pair.
    flips: int = 0
    margin: float = 0.0
    #: Those of its inputs to which autograd would pass a gradient.
    tracked: Sequence[int] = ()
    #: The file and the line of the `detach` that one of its inputs has been through.
    detached: Sequence[Any] = ()
    #: For scores: a sum that no shift and no factor of a row changes.
    profile: float | None = None

    @property
    def site(self) -> Site | None:
        return site_at(self.file, self.line)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype

    @property
    def base(self) -> str:
        """The op's name without namespace, overload, or the marks of its in-place and list forms."""
        return [*self.op.split("."), ""][1].removeprefix("_foreach_").strip("_") or self.op

    @property
    def is_in_place(self) -> bool:
        return [*self.op.split("."), ""][1].endswith("_")


class Nodes(NamedTuple):
    """A batch of one process's nodes, as lists."""

    samples: str
    rank: int
    rows: list[list[Any]]


class Strayed(NamedTuple):
    """Compiled code whose output is further from its graph's in float64 than rounding explains."""

    time: int
    step: int
    site: Site | None
    module: str | None
    phase: str
    error: float
    #: That of the same graph, run op by op.
    eager_error: float
    #: Whether the graph draws random numbers.
    draws: bool


class WentToNumpy(NamedTuple):
    """A line that hands a computed tensor to NumPy, where it has no twin."""

    site: Site


class MaskedRows(NamedTuple):
    """An attention has rows that are wholly masked, as padding has. Each kernel fills them in its own way."""
