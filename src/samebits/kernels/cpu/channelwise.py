"""The product of `gemm` for a depthwise convolution, whose matrices have one row. Vectors run across the channels."""

from __future__ import annotations

import torch
from torch import Tensor

from samebits.kernels.cpu.launch import Job, ceil_div, kernel
from samebits.kernels.cpu.target import width_of
from samebits.kernels.lang.control import Variable, blocks, loop, spans, when
from samebits.kernels.lang.memory import canonical
from samebits.kernels.lang.values import at_most, constant, fma
from samebits.kernels.offsets import Table
from samebits.torch_internals import new_empty

_COLUMNS = 8  # Each is a chain of its own, so that none waits for its last term.


@kernel
def _kernel(job: Job, dtype: torch.dtype, biased: bool) -> None:
    a, b, bias, out, rows, columns = job.pointers(*[dtype] * 4, torch.int64, torch.int64)
    k, n, channels, between, chain, strips = job.integers(6)
    for task in job.tasks():
        part, j0 = task // strips, task % strips * _COLUMNS
        left = a + part * k * channels
        starts = [b + (part * between + columns[at_most(j0 + j, n - 1)]) for j in range(_COLUMNS)]
        for span in spans(channels, width_of(dtype)):
            totals = [Variable(constant(0, a.element, span.width)) for _ in starts]
            for p0, depth in blocks(0, k, chain):
                chains = [Variable(constant(0, a.element, span.width)) for _ in starts]
                for p in loop(p0, p0 + depth):
                    factor, row = (left + p * channels)[span], rows[p]
                    for each, start in zip(chains, starts, strict=True):
                        each.set(fma(factor, (start + row)[span], each.get()))
                for total, each in zip(totals, chains, strict=True):
                    total.add(each.get())
            for j, total in enumerate(totals):
                with when(j0 + j < n):
                    result = total.get() + bias[span] if biased else total.get()
                    (out + (part * n + j0 + j) * channels)[span] = canonical(result)


def product(a: Tensor, b: Tensor, bias: Tensor | None, rows: Table, columns: Table, n: int, chain: int) -> Tensor:
    """out[part, j, c] is the sum over p of a[part, p, c] * b[part, rows[p] + columns[j] + c]. All are contiguous."""
    (parts, k, channels), strips = a.shape, ceil_div(n, _COLUMNS)
    out, sizes = new_empty(a, (parts, n, channels)), (k, n, channels, b.numel() // parts, chain, strips)
    _kernel(a.dtype, bias is not None)(parts * strips, a.numel() * n // 4, a, b, bias, out, rows, columns, *sizes)
    return out
