"""Checks that several ops share. Kernels work on raw addresses, so nothing may reach them unchecked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits import torch_internals
from samebits.kernels.operands import require_float


def check(condition: object, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def is_integral(*operands: Any) -> bool:
    """Integer arithmetic is exact, so the stock kernel will do."""
    for each in operands:
        kind = getattr(each, "dtype", each)
        if type(kind) is torch.dtype:
            if kind.is_floating_point or kind.is_complex:
                return False
        elif isinstance(kind, float | complex):
            return False
    return True


def same_float(first: Tensor, *others: Tensor | None) -> None:
    for each in others:
        if each is not None and each.dtype is not first.dtype:
            raise RuntimeError(f"expected tensors of the same dtype, but got {first.dtype} and {each.dtype}")
    require_float(first.dtype)


def axis(dim: int, x: Tensor) -> int:
    count = x.dim() or 1
    if not -count <= dim < count:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-count}, {count - 1}], but got {dim})")
    return dim % count


def axes(dims: Sequence[int] | int | None, x: Tensor) -> list[int]:
    """None or an empty list means all."""
    if not isinstance(dims, int) and not dims:
        return list(range(x.dim()))
    found = [axis(dim, x) for dim in ([dims] if isinstance(dims, int) else dims)]
    check(len(set(found)) == len(found), "a dim appears multiple times in the list of dims")
    return found if x.dim() else []


def for_each(values: Sequence[int], count: int, name: str) -> list[int]:
    """A setting of a convolution or a pool, given once or for each dimension."""
    check(len(values) in (1, count), f"{name} must be one number or {count}, but got {list(values)}")
    return list(values) * (count // len(values))


def check_range(index: Tensor, low: int, high: int) -> None:
    if index.numel():
        for value in map(int, torch.aminmax(index)):
            if not low <= value < high:
                raise IndexError(f"index {value} is out of bounds for a dimension with size {high}")


def in_format_of(result: Tensor, *models: Tensor) -> Tensor:
    """Channels last if one of the models is, and otherwise contiguous."""
    for model in models:
        if not model.is_contiguous() and (found := torch_internals.suggested_format(model)) != torch.contiguous_format:
            return result.contiguous(memory_format=found)
    return result.contiguous()


def reduced_loss(loss: Tensor, reduction: int) -> Tensor:
    return loss if reduction == 0 else loss.mean() if reduction == 1 else loss.sum()
