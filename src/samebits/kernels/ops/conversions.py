"""PyTorch takes float64 to float16 by way of float32 on x86, but directly on ARM. We always go by way of float32.

Every copy passes through here, so it is left to the stock kernel where that already does so.
"""

from __future__ import annotations

import platform
from typing import Any

import torch
from torch import Tensor

from samebits.kernels import table


def copy(target: Tensor, source: Any, non_blocking: bool = False) -> Any:
    if type(source) in table.WRAPPED:
        source = torch.scalar_tensor(source, dtype=table.WRAPPED[type(source)], device="cpu")
    if source.dtype is torch.float64 and target.dtype is torch.float16:
        source = source.float()
    return table.stock("aten::copy_", source if source.is_cuda else target)(target, source, non_blocking)


if platform.machine() != "x86_64":
    table.op("copy_")(copy)
