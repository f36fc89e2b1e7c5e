"""Writing and accumulating at indices. Terms are taken in the row-major order of the index, and the last write wins."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.kernels import table
from samebits.kernels.backend import accumulate, converted
from samebits.kernels.deterministic import picking
from samebits.kernels.lang.memory import working_dtype
from samebits.kernels.monoids import ADD, MAXIMUM, MINIMUM, MULTIPLY, Monoid
from samebits.kernels.operands import broadcast_shape, require_float
from samebits.kernels.ops.arguments import axis, check, check_range, is_integral, same_float
from samebits.kernels.table import op

MONOIDS = {
    "sum": ADD,
    "add": ADD,
    "mean": ADD,
    "prod": MULTIPLY,
    "multiply": MULTIPLY,
    "amax": MAXIMUM,
    "amin": MINIMUM,
}


def _monoid(name: str) -> Monoid:
    check(name in MONOIDS, f"reduce argument must be either sum, prod, mean, amax or amin, got {name}")
    return MONOIDS[name]


def _check_index(index: Tensor) -> None:
    check(index.dtype in (torch.int64, torch.int32) or not index.numel(), f"an index can't have dtype {index.dtype}")


def reduced_at(
    x: Tensor, dim: int, index: Tensor, source: Tensor, name: str, include_self: bool = True, into: Tensor | None = None
) -> Tensor:
    """The rows of `source` along `dim`, combined into those of `x` that the flat `index` names."""
    monoid, working = _monoid(name), working_dtype(x.dtype)
    check_range(index, 0, x.shape[dim])
    direct = into is not None and x.dtype is working and x.is_contiguous() and not _shares_memory(x, source)
    total = x if direct else x.to(working, memory_format=torch.contiguous_format, copy=True)
    if not include_self:
        total.index_fill_(dim, index.long(), monoid.identity)
    accumulate(total, dim, index, source, monoid)
    if name == "mean":
        counts = (torch.bincount(index, minlength=x.shape[dim]) + int(include_self)).clamp_(min=1)
        total.div_(counts.view(-1, *[1] * (x.dim() - dim - 1)))
    return total if direct else converted(total, x.dtype) if into is None else into.copy_(converted(total, x.dtype))


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


@op("index_reduce", writes=True)
def index_reduce(
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    name: str,
    *,
    include_self: bool = True,
    into: Tensor | None = None,
) -> Any:
    if is_integral(x):
        return NotImplemented
    same_float(x, source)
    _check_index(index)
    dim, (rows, source) = axis(dim, x), torch.atleast_1d(x, source)
    shape = (*rows.shape[:dim], index.numel(), *rows.shape[dim + 1 :])
    check(index.dim() <= 1 and source.shape == shape, f"expected a source of size {list(shape)} and a flat index")
    result = reduced_at(rows, dim, index.reshape(-1), source, name, include_self, None if into is None else rows)
    return into if into is not None else result if x.dim() else result.resize_(())


@op("index_add", writes=True)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1, into: Tensor | None = None) -> Any:
    if is_integral(x):
        return NotImplemented
    return index_reduce(x, dim, index, source if alpha == 1 else source * alpha, "sum", into=into)


@op("scatter_reduce", writes=True)
def scatter_reduce(
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    name: str,
    *,
    include_self: bool = True,
    into: Tensor | None = None,
) -> Any:
    if is_integral(x) or not index.numel():
        return NotImplemented
    same_float(x, source)
    _check_index(index)
    dim, (rows, index, source) = axis(dim, x), torch.atleast_1d(x, index, source)
    check(
        rows.dim() == index.dim() == source.dim(),
        "Index tensor must have the same number of dimensions as self and src",
    )
    limits = [min(b, a if i != dim else b) for i, (a, b) in enumerate(zip(rows.shape, source.shape, strict=True))]
    check(
        all(map(int.__le__, index.shape, limits)), f"Expected index {list(index.shape)} to be no larger than {limits}"
    )
    source = source[tuple(map(slice, index.shape))]
    others = [i for i in range(rows.dim()) if i != dim]
    if all(index.shape[i] == rows.shape[i] and (index.shape[i] == 1 or not index.stride(i)) for i in others):
        flat = index.as_strided((index.shape[dim],), (index.stride(dim),))  # Whole rows move, as in a graph network.
    else:
        check_range(index, 0, rows.shape[dim])
        flat = index.long() * math.prod(rows.shape[dim + 1 :])
        for i in others:
            steps = torch.arange(index.shape[i], device=x.device) * math.prod(rows.shape[i + 1 :])
            flat = flat + steps.view(-1, *[1] * (rows.dim() - i - 1))
        rows, dim, flat, source = rows.reshape(-1), 0, flat.reshape(-1), source.reshape(-1)
    result = reduced_at(rows, dim, flat, source, name, include_self).resize_(x.shape)
    return result if into is None else into.copy_(result)


@op("scatter_add", writes=True)
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, into: Tensor | None = None) -> Any:
    return scatter_reduce(x, dim, index, source, "sum", into=into)


@op("scatter", writes=True)
def scatter(
    x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str | None = None, into: Tensor | None = None
) -> Any:
    """On the CPU, the stock kernel writes in the order of the index."""
    if reduce not in ("add", "multiply"):
        return NotImplemented
    return scatter_reduce(
        x, dim, index, source if isinstance(source, Tensor) else x.new_full(index.shape, source), reduce, into=into
    )


def _last_writes(flat: Tensor, size: int) -> Tensor | None:
    """For each position of the index, the last one with the same value. None if no value repeats."""
    order = torch.arange(len(flat), device=flat.device)
    last = flat.new_zeros(size).scatter_reduce_(0, flat, order, "amax").gather(0, flat)
    return None if torch.equal(last, order) else last


def _as_positions(x: Tensor, indices: Sequence[Tensor | None]) -> dict[int, Tensor]:
    """An index of integers for each dimension that is indexed."""
    found: dict[int, Tensor] = {}
    dim = 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and is_mask and index.shape != x.shape[dim : dim + index.dim()]:
            raise IndexError(f"The shape of the mask {list(index.shape)} does not match the tensor's {list(x.shape)}")
        for each in index.nonzero().unbind(1) if index is not None and is_mask else [index]:
            if each is not None:
                if dim >= x.dim() or each.dtype not in (torch.int64, torch.int32):
                    raise IndexError(f"too many indices for {x.dim()} dimensions, or one of dtype {each.dtype}")
                check_range(each, -x.shape[dim], x.shape[dim])
                found[dim] = each
            dim += 1
    return found


@op("_index_put_impl_")
def index_put(x: Tensor, indices: Sequence[Any], values: Tensor, adding: bool = False, unsafe: bool = False) -> Any:
    given = [each for each in indices if each is not None]
    cannot_repeat = all(each.dtype is torch.bool or each.numel() == 1 for each in given)
    if (is_integral(x) if adding else cannot_repeat or values.numel() == 1) or not x.numel() or not x.dim():
        return NotImplemented
    check(values.dtype is x.dtype, f"Index put requires the same dtypes, got {x.dtype} and {values.dtype}")
    positions = _as_positions(x, indices)
    if not positions:
        return NotImplemented
    dims, shape = list(positions), broadcast_shape(*(each.shape for each in positions.values()))
    flat = torch.zeros(shape, dtype=torch.int64, device=x.device)
    for dim, index in positions.items():
        flat = flat * x.shape[dim] + index.to(x.device).remainder(x.shape[dim])  # A CUDA tensor takes a CPU's index.
    flat, size = flat.view(-1), math.prod(x.shape[dim] for dim in dims)
    last = None if adding else _last_writes(flat, size)
    if not adding and last is None:
        return NotImplemented
    front = x.movedim(dims, list(range(len(dims))))
    rest = front.shape[len(dims) :]
    place = (
        dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    )  # Where the index's dimensions stand among the values.
    whole = (*rest[:place], *shape, *rest[place:])
    values = values.reshape(values.shape[max(0, values.dim() - len(whole)) :]).expand(whole)
    rows = values.reshape(*rest[:place], len(flat), *rest[place:])
    if last is not None:
        return table.stock("aten::_index_put_impl_", x)(
            x, indices, rows.index_select(place, last).view(whole), False, unsafe
        )
    require_float(x.dtype)
    front.copy_(reduced_at(front.reshape(size, *rest), 0, flat, rows.movedim(place, 0), "sum").view(front.shape))
    return x


@op("index_copy", writes=True)
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor, *, into: Tensor | None = None) -> Any:
    if index.dim() != 1 or index.dtype is not torch.int64 or len(index) < 2 or source.dim() != x.dim() or not x.dim():
        return NotImplemented
    check_range(index, 0, x.shape[axis(dim, x)])
    last = _last_writes(index, x.shape[dim])
    if last is None or len(index) != source.shape[dim]:
        return NotImplemented
    name = "aten::index_copy" if into is None else "aten::index_copy_"
    return table.stock(name, x)(x, dim, index, source.index_select(dim, last))


op("put_")(picking.put)
