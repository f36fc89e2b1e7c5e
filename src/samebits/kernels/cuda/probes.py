"""For each kernel, a short trial like a call that is about to be made: the same formula, dtypes and options.

A probe takes the kernel, a source of samples and the call's arguments. The first dimension of each of its results, if
there is one, is that of the batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits.kernels.broadcasting import Formula, walk_of
from samebits.kernels.numerics import SUM_BLOCK
from samebits.kernels.offsets import TableProduct, offsets
from samebits.kernels.operands import AttentionOptions
from samebits.kernels.taps import Taps

Kernel = Callable[..., Any]

_ROWS, _LENGTH = 3, 83
_UNUSUAL = (0.0, -0.0, 1.0, -1.0, 0.5, 2.5, math.inf, -math.inf, math.nan, 1e-40, -3e-310, 6e-8, 90.0, -3e11, 3e38)


class Samples:
    """The same numbers each time. `part` picks from the batch, and `widened` gives 16-bit numbers as float32."""

    def __init__(self, device: torch.device, part: slice = slice(None), widened: bool = False) -> None:
        self._device, self._part, self._widened = device, part, widened
        self._random = np.random.Generator(np.random.PCG64(0))

    def shared(self, like: Any, *shape: int, unusual: bool = False, below: int = 3) -> Any:
        """With the dtype of `like`. What is not a tensor stays as it is."""
        if not isinstance(like, Tensor):
            return like
        values: Any = self._random.standard_normal(shape)
        if unusual:
            values = np.where(self._random.random(shape) < 0.3, self._random.choice(_UNUSUAL, shape), values)
        if not like.is_floating_point():
            values = self._random.integers(below, size=shape)
        made = torch.from_numpy(np.asarray(values)).to(like.dtype)
        return (made.float() if self._widened and like.dtype.itemsize == 2 else made).to(self._device)

    def rows(self, count: int) -> range:
        """Which of a batch of that many are to be computed."""
        return range(count)[self._part]

    def batch(self, like: Any, *shape: int, rows: int = _ROWS, **options: Any) -> Any:
        made = self.shared(like, rows, *shape, **options)
        return made[self._part].clone() if isinstance(like, Tensor) else made


def _elementwise(
    run: Kernel, make: Samples, formula: Formula, *operands: Any, dtype: Any = None, into: Any = None
) -> Any:
    dtype = walk_of(operands, dtype, () if into is None else (into,)).dtype
    samples = [make.batch(each, _LENGTH, unusual=True) for each in operands]
    return [run(formula, *samples, dtype=dtype, into=make.batch(into, _LENGTH))]


def _update(run: Kernel, make: Samples, formula: Formula, targets: Sequence[Tensor], *others: Any) -> Any:
    samples = [make.batch(each, _LENGTH, unusual=True) for each in (*targets, *others)]
    run(formula, samples[: len(targets)], *samples[len(targets) :])
    return samples[: len(targets)]


def _fill(run: Kernel, make: Samples, formula: Formula, targets: Sequence[Tensor], *operands: Any) -> Any:
    results = _update(run, make, formula, targets, *operands)
    return [each.where(each == each, math.nan) for each in results]  # A copy keeps its kind of NaN.


def _kind(number: int) -> int:
    """Triton compiles another binary for an integer that is 1, and for one or an address that divides by 16."""
    return 1 if number == 1 else 16 if number % 16 == 0 else 0


def kinds_of(x: Any) -> tuple[int, ...]:
    """What of an operand of a product decides which binary runs."""
    if isinstance(x, TableProduct):
        return (*map(_kind, (*x.sizes, x.a_stride, x.batches[1], *x.batch_strides)),)
    return (*map(_kind, (*x.shape[-2:], *x.stride(), x.data_ptr())),) if isinstance(x, Tensor) else ()


def _size_like(size: int, odd: int) -> int:
    return {1: 1, 16: odd + -odd % 16, 0: odd}[_kind(size)]


def _laid_out_like(x: Any, values: Any) -> Any:
    """With strides and an address of the same kinds."""
    if x is None:
        return None
    strides, extent = [0] * x.dim(), 1
    for dim in sorted(range(x.dim()), key=lambda each: (x.stride(each) != 1, x.shape[each] > 1, x.stride(each))):
        strides[dim] = {1: extent, 16: extent + -extent % 16, 0: extent | 3}[_kind(x.stride(dim))]
        extent = max(extent, strides[dim] * values.shape[dim]) if x.shape[dim] > 1 else extent
    offset = x.data_ptr() % 16 // x.itemsize
    return values.new_empty(offset + extent).as_strided(values.shape, strides, offset).copy_(values)


def _factors(make: Samples, a: Tensor, b: Tensor, terms: int) -> tuple[Tensor, Tensor]:
    """More than one tile, for the very binary that `a` and `b` get."""
    m, k, n = _size_like(a.shape[-2], 131), _size_like(a.shape[-1], terms), _size_like(b.shape[-1], 19)
    if a.dim() == 2:
        left, right = make.batch(a, k, rows=m), make.shared(b, k, n)
    else:
        left, right = make.batch(a, m, k, rows=min(2, len(a))), make.batch(b, k, n, rows=min(2, len(a)))
    return _laid_out_like(a, left), _laid_out_like(b, right)


def _product(run: Kernel, make: Samples, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Any:
    left, right = _factors(make, a, b, 275)  # More than one chain.
    return [run(left, right, _laid_out_like(bias, make.shared(bias, right.shape[-1])))]


def _uncut_product(run: Kernel, make: Samples, a: Tensor, b: Tensor) -> Any:
    return [run(*_factors(make, a, b, 211))]  # Enough to fill a pipeline of three stages, within one chain.


def _go_on(run: Kernel, make: Samples, sums: Tensor, a: Tensor, b: Tensor, *in_chain: bool) -> Any:
    left, right = _factors(make, a, b, 211 if all(in_chain) else 275)
    rows = _size_like(len(a), 131) if a.dim() == 2 else min(2, len(a))
    sums = make.batch(sums, *left.shape[1:-1], right.shape[-1], rows=rows)
    run(sums, left, right, *in_chain)
    return [sums]


def _table_product(run: Kernel, make: Samples, a: Tensor, b: Tensor, bias: Tensor | None, *rest: Any) -> Any:
    """The operands are only read, so their rows may overlap, and a stride needs no more than its kind."""
    real: TableProduct = rest[-1]
    m, n, k = map(_size_like, real.sizes, (5, 19, real.chain + 19))
    a_stride, inner = _size_like(real.a_stride, 7), _size_like(real.batches[1], 2)
    a_outer, a_inner, b_outer, b_inner = (_size_like(each, 3) for each in real.batch_strides)

    def flat(like: Any, size: int) -> Any:
        return None if like is None else make.shared(like, size + 16)[like.data_ptr() % 16 // like.itemsize :]

    left = flat(a, a_outer + inner * a_inner + m * a_stride + k)
    right, bias, rows = flat(b, b_outer + inner * b_inner + k + n), flat(bias, inner * m), make.rows(2)
    batches, strides = (len(rows), inner), (a_outer, a_inner, b_outer, b_inner)
    layout = TableProduct((*batches, m, n), (m, n, k), a_stride, batches, strides, "j", real.chain)
    operands = left[rows[0] * a_outer :], right[rows[0] * b_outer :], bias
    return [run(*operands, offsets((k,), (1,)), offsets((n,), (1,)), layout)]


def _rowwise(run: Kernel, make: Samples, *arguments: Any) -> Any:
    return [run(*(make.batch(each, length) for each in arguments)) for length in (_LENGTH, 1100)]


def _reduce(run: Kernel, make: Samples, x: Tensor, axes: Any, keepdim: bool, *rest: Any) -> Any:
    return [run(make.batch(x, *shape), (1,), False, *rest) for shape in ((SUM_BLOCK + 5,), (37, 5))]


def _scan(run: Kernel, make: Samples, x: Tensor, dim: int, *rest: Any) -> Any:
    return [run(make.batch(x, 19, 5), 1, *rest)]


def _accumulate(run: Kernel, make: Samples, out: Tensor, dim: int, index: Tensor, source: Tensor, *rest: Any) -> Any:
    out = make.batch(out, 7, 5)
    run(out, 1, make.shared(index, 19, below=6), make.batch(source, 19, 5), *rest)
    return [out]


def _resample(run: Kernel, make: Samples, x: Tensor, *_: Any) -> Any:
    taps = Taps.of_windows(19, np.arange(7), np.arange(7) * 3, lambda outputs, inputs: 1 / (3 + outputs + inputs))
    return [run(make.batch(x, 19, 5), 1, taps)]


def _norm_input(make: Samples, x: Tensor, by_row: bool) -> Any:
    return make.batch(x, 2 if by_row else 1, _LENGTH).transpose(0, 1)


def _norm(run: Kernel, make: Samples, x: Tensor, _: Any, weight: Any, bias: Any, eps: float, by_row: bool) -> Any:
    x = _norm_input(make, x, by_row)
    parameters = (make.batch(each) if by_row else make.shared(each, _LENGTH) for each in (weight, bias))
    out, *statistics = run(x, tuple(x.shape), *parameters, eps, by_row)
    return [out.transpose(0, 1), *statistics]


def _norm_backward(
    run: Kernel, make: Samples, grad: Tensor, x: Tensor, _: Any, weight: Any, mean: Tensor, rstd: Tensor, by_row: bool
) -> Any:
    grad, x = _norm_input(make, grad, by_row), _norm_input(make, x, by_row)
    weight = make.batch(weight) if by_row else make.shared(weight, _LENGTH)
    results = run(grad, x, tuple(x.shape), weight, make.batch(mean), make.batch(rstd), by_row)
    return [each.transpose(0, 1) if each.dim() == 3 else each for each in results]


def _pick(run: Kernel, make: Samples, x: Tensor, target: Tensor, weight: Tensor | None, *_: Any) -> Any:
    samples = make.batch(x, 5, rows=11), make.batch(target, rows=11, below=5), make.shared(weight, 5)
    return [each for reduction in range(3) for each in run(*samples, reduction, 1)]


def _pick_backward(run: Kernel, make: Samples, grad: Tensor, x: Tensor, target: Tensor, weight: Any, *_: Any) -> Any:
    samples = make.batch(x, 5, rows=11), make.batch(target, rows=11, below=5), make.shared(weight, 5)
    grads = make.batch(grad, rows=11), make.shared(grad), make.shared(grad)
    return [run(each, *samples, reduction, 1, make.shared(x)) for reduction, each in enumerate(grads)]


_QUERIES, _KEYS, _DEPTH = 9, 11, 19


def _attending(make: Samples, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: AttentionOptions) -> list[Any]:
    tensors = make.batch(q, _QUERIES, _DEPTH), make.batch(k, _KEYS, _DEPTH), make.batch(v, _KEYS, _DEPTH)
    return [*tensors, make.batch(mask, _QUERIES, _KEYS), options._replace(scale=0.3)]


def _attention(run: Kernel, make: Samples, *arguments: Any) -> Any:
    return [run(*_attending(make, *arguments))]


def _attention_backward(run: Kernel, make: Samples, grad: Tensor, deltas: Tensor, *rest: Any) -> Any:
    grad, deltas = make.batch(grad, _QUERIES, _DEPTH), make.batch(deltas, _QUERIES)
    return run(grad, deltas, *_attending(make, *rest[:-1]), rest[-1])


#: By the kernel's module and name.
PROBES: dict[str, Callable[..., Sequence[Tensor]]] = {
    "elementwise.elementwise": _elementwise,
    "elementwise.update": _update,
    "elementwise.fill": _fill,
    "gemm.product": _product,
    "gemm.uncut_product": _uncut_product,
    "gemm.go_on": _go_on,
    "gemm.continue_chains": _go_on,
    "gemm.continue_in_order": _go_on,
    "gemm.table_product": _table_product,
    "softmax.forward": _rowwise,
    "softmax.backward": _rowwise,
    "reduce.reduce": _reduce,
    "reduce.scan": _scan,
    "scatter.accumulate": _accumulate,
    "resample.along": _resample,
    "norm.forward": _norm,
    "norm.backward": _norm_backward,
    "pick.forward": _pick,
    "pick.backward": _pick_backward,
    "attention.forward": _attention,
    "attention.backward": _attention_backward,
}
