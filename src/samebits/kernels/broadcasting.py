"""How an elementwise formula walks its operands, on any device: the result's dtype and layout, and the strides."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.kernels.lang.memory import STORED_AS
from samebits.kernels.operands import broadcast_shape, kind_of, promoted, require_float

Formula = Callable[..., Any]


class Position:
    """As an operand, gives the formula each element's position in row-major order, as an int64."""


class Bits(int):
    """As an operand, reaches the formula as an int64 and is not converted."""


POSITION = Position()

#: Who is told of each launch of `elementwise`: its formula, operands, working dtype and target.
watcher: ContextVar[Callable[[Formula, Sequence[Any], torch.dtype, Tensor], None] | None]
watcher = ContextVar("watcher", default=None)


def as_bits(number: float) -> int:
    """Those of a float64, for a number that would otherwise reach a kernel as a float32."""
    return int(struct.unpack("q", struct.pack("d", number))[0])


class Walk(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    model: int  # The operand whose layout and dtype the result has, or -1.
    #: For each tensor: its place among the arguments, and the bytes from its first element to the end of its last.
    extents: list[tuple[int, int]]
    extent: int  # The same for the result.
    #: The dimensions once merged, and for each operand and then each result: its dtype or type, and its strides.
    sizes: list[int]
    forms: list[tuple[Any, list[int] | None]]


def walk_of(operands: Sequence[Any], dtype: torch.dtype | None, targets: Sequence[Tensor]) -> Walk:
    """Raises as PyTorch does if the operands do not fit each other, or the tensors that are written to."""
    tensors = [each for each in operands if isinstance(each, Tensor)]
    common = promoted(*operands)
    dtype = dtype or (common if kind_of(common) >= 2 else torch.get_default_dtype())
    require_float(dtype, *(each.dtype for each in tensors if each.dtype not in STORED_AS))
    require_float(*([common] if common.is_complex else []))
    shape = broadcast_shape(*(each.shape for each in (*tensors, *targets)))
    for target in targets:
        _check_target(target, shape, dtype)
    whole = [i for i, each in enumerate(operands) if isinstance(each, Tensor) and _spans_all(each, shape)]
    if targets:
        result = targets[0]
    elif whole:
        result = torch.empty_like(operands[whole[0]], dtype=dtype, device="meta")
    else:
        result = torch.empty(shape, dtype=dtype, device="meta")
    model = whole[0] if whole and operands[whole[0]].dtype is dtype else -1
    everything = [*operands, *(targets or [result])]
    strides = [_strides(each, shape) for each in everything]
    passed = enumerate(each for each in operands if each is not POSITION)
    extents = [(place, _extent(each)) for place, each in passed if isinstance(each, Tensor)]
    extents = extents[1:] if targets and targets[0] is operands[0] else extents
    sizes, joined = merged(shape, [each for each in strides if each is not None])
    remaining = iter(joined)
    forms = [
        (_form(each), own if own is None else next(remaining)) for each, own in zip(everything, strides, strict=True)
    ]
    return Walk(shape, result.stride(), dtype, model, extents, _extent(result), sizes, forms)


def _form(operand: Any) -> Any:
    if isinstance(operand, Tensor):
        return operand.dtype
    return type(operand) if isinstance(operand, Bits | Position) else float


def _check_target(target: Tensor, shape: list[int], dtype: torch.dtype) -> None:
    if list(target.shape) != shape:
        raise RuntimeError(f"output with shape {list(target.shape)} doesn't match the broadcast shape {shape}")
    if not target.is_floating_point():
        raise RuntimeError(f"result type {dtype} can't be cast to the desired output type {target.dtype}")
    require_float(target.dtype)
    if target.numel() and not _spans_all(target, shape):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a single memory "
            "location. Please clone() the tensor before performing the operation."
        )


def _spans_all(x: Tensor, shape: list[int]) -> bool:
    return list(x.shape) == shape and all(step or size <= 1 for size, step in zip(shape, x.stride(), strict=True))


def _strides(operand: Any, shape: list[int]) -> list[int] | None:
    if operand is POSITION:
        return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if not isinstance(operand, Tensor):
        return None
    return broadcast_strides(operand.shape, operand.stride(), len(shape))


def broadcast_strides(shape: Sequence[int], strides: Sequence[int], dims: int) -> list[int]:
    """In that many dimensions, with 0 for those along which the elements repeat."""
    own = [step if size > 1 else 0 for size, step in zip(shape, strides, strict=True)]
    return ([0] * dims + own)[len(own) :]


def _extent(operand: Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(operand.shape, operand.stride(), strict=True))
    return (last + 1) * operand.element_size()


def merged(shape: list[int], strides: list[list[int]]) -> tuple[list[int], list[list[int]]]:
    """The dimensions in the result's memory order, with neighbours joined where every operand allows it."""
    sizes: list[int] = []
    joined: list[list[int]] = [[] for _ in strides]
    for axis in sorted((axis for axis, size in enumerate(shape) if size > 1), key=lambda axis: -strides[-1][axis]):
        pairs = list(zip(joined, strides, strict=True))
        if sizes and all(new[-1] == old[axis] * shape[axis] for new, old in pairs):
            sizes[-1] *= shape[axis]
            for new, old in pairs:
                new[-1] = old[axis]
        else:
            sizes.append(shape[axis])
            for new, old in pairs:
                new.append(old[axis])
    return sizes, joined
