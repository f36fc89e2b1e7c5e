"""What a recorded program is made of. It speaks of memory and not of tensors, so that views cost nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from samebits.kernels.broadcasting import Formula


@dataclass(frozen=True)
class View:
    """A tensor. A program holds each storage as one tensor on it, from whose first element `offset` counts bytes."""

    storage: int
    device: torch.device
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    is_conj: bool = False


@dataclass(frozen=True)
class Key:
    """That of a random draw. Keys are numbered along with the storages."""

    storage: int


def leaves(value: Any) -> Iterator[Any]:
    """Of nested lists, tuples and dicts."""
    if isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from leaves(each)
    else:
        yield value


def storages_in(value: Any) -> set[int]:
    return {each.storage for each in leaves(value) if isinstance(each, View | Key)}


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    #: The shape of what it returns, with the number of each new storage or key, and otherwise None.
    results: Any
    writes: frozenset[int] = frozenset()

    @property
    def reads(self) -> set[int]:
        return storages_in((self.args, self.kwargs))


@dataclass(frozen=True)
class Pointwise:
    """`target = formula(*operands)`, where an operand is a view, a key, a number or the position."""

    formula: Formula
    operands: tuple[Any, ...]
    #: What the operands are converted to. It is None for a stock op, which also leaves NaNs as they are.
    working: torch.dtype | None
    target: View


Step = Call | Pointwise
