"""Products of float8 matrices with a scale for each tensor, or for each row and column.

The operands are widened to float32, which is exact, and multiplied as any others. The result is
`product * scale_a * scale_b + bias`, from left to right in float32, and is then rounded to its dtype.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.kernels.backend import elementwise
from samebits.kernels.lang.values import Value
from samebits.kernels.operands import FLOATS
from samebits.kernels.ops.arguments import check
from samebits.kernels.refusal import Unsupported
from samebits.kernels.relay import product
from samebits.kernels.table import op

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def _scaled(total: Value, scale_a: Value, scale_b: Value, bias: Value) -> Value:
    return total * scale_a * scale_b + bias


@op("_scaled_mm")
def scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None = None,
    scale_result: Tensor | None = None, out_dtype: torch.dtype | None = None, use_fast_accum: bool = False,
) -> Tensor:  # fmt: skip
    fits = a.dim() == 2 == b.dim() and a.shape[1] == len(b)
    check(fits, f"mat1 and mat2 shapes cannot be multiplied ({list(a.shape)} and {list(b.shape)})")
    check(bias is None or bias.numel() == b.shape[1], f"Bias must be size {b.shape[1]}")
    if a.dtype not in _FLOAT8 or b.dtype not in _FLOAT8:
        raise Unsupported(f"has no portable kernel for {a.dtype} and {b.dtype}")
    scales = (scale_a, (len(a), 1)), (scale_b, (1, b.shape[1]))
    if not all(x.dtype is torch.float32 and (x.numel() == 1 or x.shape == shape) for x, shape in scales):
        raise Unsupported("has a portable kernel only for float32 scales by tensor, or by row and column")
    if scale_result is not None:
        raise Unsupported("has no portable kernel with a scale_result, which PyTorch's devices apply differently")
    dtype = out_dtype or a.dtype
    total = product(a.float(), b.float())
    factors = (x.reshape(()) if x.numel() == 1 else x for x, _ in scales)
    out = torch.empty_like(total, dtype=dtype) if dtype in FLOATS else total
    elementwise(_scaled, total, *factors, -0.0 if bias is None else bias.reshape(-1), dtype=torch.float32, into=out)
    return out.to(dtype)


@op("_scaled_mm_v2")
def scaled_mm_by_recipe(
    a: Tensor, b: Tensor, scales_a: Sequence[Tensor], recipes_a: Sequence[int], swizzles_a: Any,
    scales_b: Sequence[Tensor], recipes_b: Sequence[int], swizzles_b: Any, bias: Tensor | None,
    out_dtype: torch.dtype | None, contraction: Sequence[int] = (), use_fast_accum: bool = False,
) -> Tensor:  # fmt: skip
    """The recipes 0 and 1 are by tensor and by row."""
    if (
        len(scales_a) != 1
        or len(scales_b) != 1
        or max(*recipes_a, *recipes_b) > 1
        or list(contraction) not in ([], [1, 0])
    ):
        raise Unsupported("has a portable kernel only for one scale by tensor, or by row and column")
    return scaled_mm(a, b, scales_a[0], scales_b[0], bias, None, out_dtype)
