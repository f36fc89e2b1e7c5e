"""Ops whose stock kernels are portable on the CPU, and add in another order, draw otherwise or break ties on a GPU."""

from __future__ import annotations

import functools
from typing import Any, cast

import torch
from torch import Tensor

from samebits.kernels import table
from samebits.kernels.deterministic import counting, pooling
from samebits.kernels.ops import indexing
from samebits.kernels.ops.arguments import axis, check, check_range
from samebits.kernels.ops.sampling import Generator, draw_key
from samebits.kernels.table import on_cuda

for _name, _kernel in {**pooling.ALL, "bincount": counting.bincount}.items():
    on_cuda(_name, decomposed=True)(_kernel)


def by_way_of_the_cpu(name: str, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """For an op such as "aten::mode"."""
    moved = (each.cpu() if isinstance(each, Tensor) else each for each in (x, *args))
    result = functools.reduce(getattr, name.split("::"), cast(Any, torch.ops))(*moved, **kwargs)
    return result.to(x.device) if isinstance(result, Tensor) else tuple(each.to(x.device) for each in result)


_RARE = "col2im unfold_backward median nanmedian mode fractional_max_pool2d fractional_max_pool3d"
for _name in _RARE.split():
    on_cuda(_name, decomposed=True)(functools.partial(by_way_of_the_cpu, f"aten::{_name}"))


def _for_the_cpu(generator: Generator) -> Generator:
    if generator is None or generator.device.type == "cpu":
        return generator
    return torch.Generator("cpu").manual_seed(draw_key(generator))


@on_cuda("random_")
def random_integers(x: Tensor, *bounds: int, generator: Generator = None) -> Tensor:
    return x.copy_(x.new_empty(x.shape, device="cpu").random_(*bounds, generator=_for_the_cpu(generator)))


@on_cuda("randperm", needs_dtype=True)
def permutation(count: int, *, generator: Generator = None, dtype: torch.dtype) -> Tensor:
    return torch.randperm(count, generator=_for_the_cpu(generator), dtype=dtype, device="cpu")


@on_cuda("dropout", decomposed=True, composite=True)
def dropout(x: Tensor, probability: float, train: bool) -> Any:
    """PyTorch's steps on the CPU. On a GPU it takes a fused op, which scales by another rounding."""
    if not train or not 0 < probability < 1 or not x.numel():
        return NotImplemented
    return x * torch.empty_like(x).bernoulli_(1 - probability).div_(1 - probability)


@on_cuda("scatter", writes=True)
def scatter(
    x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str | None = None, into: Tensor | None = None
) -> Any:
    """Writes to one place all carry the value of the last, so that their race is harmless."""
    if reduce is not None or not isinstance(source, Tensor) or not index.numel() or not index.dim():
        return indexing.scatter(x, dim, index, source, reduce=reduce, into=into)
    check(
        x.dim() == index.dim() == source.dim(), "Index tensor must have the same number of dimensions as self and src"
    )
    dim = axis(dim, x)
    if index.shape[dim] == 1:
        return NotImplemented
    check_range(index, 0, x.shape[dim])
    order = torch.arange(index.shape[dim], device=x.device).view(-1, *[1] * (x.dim() - dim - 1)).expand_as(index)
    shape = (*index.shape[:dim], x.shape[dim], *index.shape[dim + 1 :])
    last = order.new_zeros(shape).scatter_reduce_(dim, index, order, "amax").gather(dim, index)
    name = "aten::scatter.src" if into is None else "aten::scatter_.src"
    return table.stock(name, x)(x, dim, index, source.gather(dim, last))
