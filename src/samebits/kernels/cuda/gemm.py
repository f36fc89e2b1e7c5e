"""Matrix products.

In float32, `tl.dot` with IEEE precision is a chain of fused multiply-adds in the order of the terms. In float64 the
chain is written out. Two 16-bit operands go to the tensor cores, in one uncut sum whose order is the hardware's. The
tiles are the same for every shape, so no row can change another.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from samebits import devices
from samebits.kernels.cuda.source import element_of, raw, reader, storer
from samebits.kernels.lang.memory import working_dtype
from samebits.kernels.numerics import CHAIN
from samebits.kernels.offsets import Table, TableProduct


@triton.jit
def _chain(
    total: tensor, a: tensor, b: tensor, b_rows: tensor, a_step: tensor, b_step: tensor, rows: tensor, columns: tensor,
    first: tensor, last: tensor, k: tensor, read: constexpr, CAREFUL: constexpr, K: constexpr,
) -> tensor:  # fmt: skip
    for start in range(first, last, K):
        p = (start + tl.arange(0, K)).to(tl.int64)
        places = p * b_step if b_rows is None else tl.load(b_rows + p, p < k, 0)
        left = tl.load(a + p[None, :] * a_step, rows & (p[None, :] < k), 0)
        right = tl.load(b + places[:, None], columns & (p[:, None] < k), 0)
        if read is None:
            total = tl.dot(left, right, total)
        elif K > 1:
            total = tl.dot(read(left), read(right), total, input_precision="ieee")
        elif CAREFUL:
            total = tl.where(left == 0, total, tl.fma(left, right.to(tl.float64), total))
        else:
            total = tl.fma(left, right, total)
    return total


# Were the length of a chain known, Triton could fold the addition after it into `tl.dot`.
@triton.jit(do_not_specialize=["chain"])
def _kernel(
    a: tensor, b: tensor, bias: tensor, out: tensor, b_rows: tensor, b_columns: tensor, m: tensor, n: tensor, k: tensor,
    chain: tensor, inner: tensor, a_steps: tensor, b_steps: tensor, read: constexpr, read_bias: constexpr,
    store: constexpr, WIDE: constexpr, CUT: constexpr, CONTINUES: constexpr, CAREFUL: constexpr, M: constexpr,
    N: constexpr, K: constexpr,
) -> None:  # fmt: skip
    down, across = tl.cdiv(m, M), tl.cdiv(n, N)
    batch, tile = (tl.program_id(0) // (down * across)).to(tl.int64), tl.program_id(0) % (down * across)
    band = tile // (8 * across) * 8  # Neighbouring programs share operands in the cache.
    height, within = tl.minimum(down - band, 8), tile % (8 * across)
    i = ((band + within % height).to(tl.int64) * M + tl.arange(0, M))[:, None]
    j = ((within // height).to(tl.int64) * N + tl.arange(0, N))[None, :]
    rows, columns, out = i < m, j < n, out + ((batch * m + i) * n + j)
    a += batch // inner * a_steps[0] + batch % inner * a_steps[1] + i * a_steps[2]
    b += batch // inner * b_steps[0] + batch % inner * b_steps[1]
    b += j * b_steps[3] if b_columns is None else tl.load(b_columns + j, columns, 0)
    zeros = tl.zeros((M, N), tl.float64 if WIDE else tl.float32)
    total = tl.load(out, rows & columns, 0) if CONTINUES else zeros
    if CUT:
        for first in range(0, k, chain):
            last = tl.minimum(first + chain, k)
            total += _chain(zeros, a, b, b_rows, a_steps[3], b_steps[2], rows, columns, first, last, k, read, False, K)
    else:
        total = _chain(total, a, b, b_rows, a_steps[3], b_steps[2], rows, columns, 0, k, k, read, CAREFUL, K)
    if bias is not None:
        if b_rows is None:
            total += read_bias(tl.load(bias + j, columns, 0))
        else:
            total += read_bias(tl.load(bias + batch % inner * m + i, rows, 0))
    tl.store(out, store(total), rows & columns)


def _tiles(dtype: torch.dtype, on_tensor_cores: bool, device: torch.device) -> dict[str, int]:
    if not on_tensor_cores:
        return {"M": 64, "N": 64, "K": 1 if dtype is torch.float64 else 16}
    has_room = devices.capability(device)[0] == 9
    return {"M": 128, "N": 256 if has_room else 128, "K": 64, "num_warps": 8, "num_stages": 3}


def _launch(
    a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, tables: tuple[Any, Any], sizes: tuple[int, ...],
    batches: tuple[int, int], steps: tuple[tuple[int, ...], ...], chain: int, continues: bool = False,
    careful: bool = False, in_order: bool = False,
) -> Tensor:  # fmt: skip
    """Each operand's steps are along the outer and inner batch, its rows and its columns. A chain of 0 is uncut."""
    on_cores, own = a.dtype.itemsize == 2 and not in_order, element_of(a.dtype)
    tiles, read = _tiles(a.dtype, on_cores, a.device), reader(a.dtype, own)
    programs = batches[0] * batches[1] * triton.cdiv(sizes[0], tiles["M"]) * triton.cdiv(sizes[1], tiles["N"])
    tensors = *((a, b) if on_cores else (raw(a), raw(b))), None if bias is None else raw(bias), raw(out), *tables
    parts = None if on_cores else read, read, storer(out.dtype, own)
    flags = a.dtype is torch.float64, chain > 0 and not on_cores, continues, careful
    devices.launch(_kernel, a.device, programs, *tensors, *sizes, chain, batches[1], *steps, *parts, *flags, **tiles)
    return out


def _strided(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, chain: int, **options: bool) -> Tensor:
    steps = tuple((x.stride(0) if x.dim() == 3 else 0, 0, *x.stride()[-2:]) for x in (a, b))
    sizes, batches = (*out.shape[-2:], a.shape[-1]), (len(a) if a.dim() == 3 else 1, 1)
    return _launch(a, b, bias, out, (None, None), sizes, batches, steps, chain, **options)


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    return _strided(a, b, bias, a.new_empty((*a.shape[:-1], b.shape[-1])), CHAIN)


def uncut_product(a: Tensor, b: Tensor) -> Tensor:
    """Each output is one chain, and stays in the working precision."""
    return _strided(a, b, None, a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=working_dtype(a.dtype)), 0)


def continue_chains(sums: Tensor, weights: Tensor, x: Tensor) -> Tensor:
    """sums += weights @ x. Float64 weights of zero are skipped. For 16-bit weights, the sums are float32."""
    return _strided(weights, x, None, sums, 0, continues=True, careful=True)


def continue_in_order(sums: Tensor, weights: Tensor, x: Tensor) -> Tensor:
    """The same, never on the tensor cores. Those add terms in groups, so zeros before the first would change bits."""
    return _strided(weights, x, None, sums, 0, continues=True, careful=True, in_order=True)


def go_on(sums: Tensor, a: Tensor, b: Tensor, in_chain: bool) -> None:
    """As `cpu.gemm.go_on`. On the tensor cores the one uncut sum goes on, either way."""
    _strided(a, b, None, sums, 0 if in_chain else CHAIN, continues=True)


def table_product(
    a: Tensor, b: Tensor, bias: Tensor | None, rows: Table, columns: Table, layout: TableProduct
) -> Tensor:
    steps = (*layout.batch_strides[:2], layout.a_stride, 1), (*layout.batch_strides[2:], 0, 0)
    tables, out = (rows.on(a.device), columns.on(a.device)), a.new_empty(layout.shape)
    return _launch(a, b, bias, out, tables, layout.sizes, layout.batches, steps, layout.chain, in_order=True)
