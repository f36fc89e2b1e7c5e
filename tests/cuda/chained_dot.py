"""Teaches Triton's interpreter the order of `tl.dot`, for which it calls NumPy's matmul, and that it has bfloat16.

The compiler makes one chain of fused multiply-adds of a float32 `tl.dot`, as `test_compiler.py` shows in its PTX.
Of a 16-bit one it makes `mma.m16n8k16` or `wgmma.k16` (PTX ISA, "Warp Level Matrix Multiply-Accumulate"). Those add a
group of exact products to the sum at once, and round once (Fasi, Higham, Mikaitis and Pranesh, "Numerical behavior of
NVIDIA tensor cores", 2021).
"""

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

UNORDERED = InterpreterBuilder.create_dot


def as_float32(x):
    data = (x.data.astype(np.uint32) << 16).view(np.float32) if x.dtype == tl.bfloat16 else x.data.astype(np.float32)
    return TensorHandle(data, tl.float32)


def in_groups(a, b, total):
    a, b, total = as_float32(a).data.astype(np.float64), as_float32(b).data, total.data
    for p in range(0, a.shape[1], 16):
        total = (total + a[:, p : p + 16] @ b[p : p + 16]).astype(np.float32)
    return TensorHandle(total, tl.float32)


def chained(builder, a, b, total, *_):
    if a.dtype in (tl.bfloat16, tl.float16):
        return in_groups(a, b, total)
    a, b = as_float32(a).data, as_float32(b).data
    for p in range(a.shape[1]):
        total = builder.create_fma(TensorHandle(a[:, p, None], tl.float32), TensorHandle(b[p], tl.float32), total)
    return total


def install():
    InterpreterBuilder.create_dot = chained
