"""PyTorch's rules for the dtype and the shape of a result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.kernels.refusal import Unsupported

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class AttentionOptions(NamedTuple):
    causal: bool
    scale: float
    dropout: float
    key: int
    #: Where these heads lie among those of all ranks, as the three numbers of a `parts.Cut`.
    heads: Sequence[int] = (1, 1, 0)


def promoted(*operands: Any) -> torch.dtype:
    """PyTorch's rule: a tensor without dimensions, and then a number, count only if they are of a higher kind."""
    result: torch.dtype | None = None
    numbers = {bool: torch.bool, int: torch.int64, float: torch.get_default_dtype(), complex: torch.complex64}
    tensors = [each for each in operands if isinstance(each, Tensor)]
    for group in (
        [each.dtype for each in tensors if each.dim()],
        [each.dtype for each in tensors if not each.dim()],
        [numbers[type(each)] for each in operands if type(each) in numbers],
    ):
        common = None
        for dtype in group:
            common = dtype if common is None else torch.promote_types(common, dtype)
        if common is not None and (result is None or kind_of(common) > kind_of(result)):
            result = torch.promote_types(result, common) if result is torch.float64 else common
    return result or torch.get_default_dtype()


def kind_of(dtype: torch.dtype) -> int:
    """Bool, integer, float or complex, as 0 to 3."""
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype is not torch.bool)


def require_float(*dtypes: torch.dtype) -> None:
    for dtype in dtypes:
        if dtype not in FLOATS:
            raise Unsupported(f"has no portable kernel for {dtype}")


def broadcast_shape(*shapes: Sequence[int]) -> list[int]:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1 and result[axis] not in (1, size):
                raise RuntimeError(
                    f"The size of tensor a ({result[axis]}) must match the size of tensor b ({size}) "
                    f"at non-singleton dimension {axis}"
                )
            result[axis] = size if size != 1 else result[axis]
    return result
