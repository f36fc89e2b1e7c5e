"""Follows the plain tensors that tensor parallelism hands from one layer to the next.

`ColwiseParallel` gives out each rank's piece of an activation, and forgets where that lies in the whole. Dropout needs
to know, and so does the next layer if the pieces are uneven. So a dispatch mode carries a `Split` from op to op. It is
switched on by the first piece that a module makes. It is off in a backward pass, where some formulas would notice it
and round differently, except while activation checkpointing runs a part of the forward pass again.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from samebits import torch_internals
from samebits.kernels import parts
from samebits.kernels.sharded.draws import BY_ELEMENT
from samebits.kernels.sharded.placing import sharded_dim, span_of
from samebits.runtime import patching
from samebits.runtime.pieces import Split, followers, mark, splits

aten = torch.ops.aten
_RESHAPING = {aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten._reshape_alias.default}
_MOST_KNOWN = 8192

#: By the op and the forms of its arguments, the split of each result.
_known: dict[Any, list[Split | None]] = {}
#: The tensors that were drawn without a piece to go by, and what has been made of them element by element.
_noise = torch_internals.weak_tensor_dict()


class _Following(torch_internals.DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:
            return op(*args, **kwargs)
        tensors = [each for each in _flat(args) if isinstance(each, Tensor)]
        pieces, is_random = [x for x in tensors if x in splits], _is_random(op)
        noise = [x for x in tensors if x in _noise] if _noise else []
        if not pieces:
            result = op(*args, **kwargs)
            if isinstance(result, Tensor) and (is_random or any(x.numel() == result.numel() for x in noise)):
                _noise[result] = True
            return result
        if noise and _is_pointwise(op) and any(_is_as_long(x, piece) for x in noise for piece in pieces):
            parts.warn_of_unknown_place()
        if op in BY_ELEMENT:
            with parts.setting(parts.drawn, parts.part_of(args[0])):
                result = op(*args, **kwargs)
        else:
            if is_random:
                parts.warn_of_unknown_place()
            result = op(*args, **kwargs)
        results = [each for each in _flat([result]) if isinstance(each, Tensor)]
        key = op, _form(args), _form(list(kwargs.values()))
        if key not in _known:
            if len(_known) > _MOST_KNOWN:
                _known.clear()
            _known[key] = _splits_of(op, args, kwargs, pieces, results)
        for each, split in zip(results, _known[key], strict=False):
            if split:
                splits[each] = split
        return result


@functools.cache
def _is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def _is_pointwise(op: Any) -> bool:
    return torch.Tag.pointwise in getattr(op, "tags", ())


def _is_as_long(noise: Tensor, piece: Tensor) -> bool:
    """Whether it was drawn for just this piece, as by `torch.rand(piece.shape)`."""
    if noise in splits or (dim := splits[piece].dim) is None:
        return False
    return bool(noise.dim() >= piece.dim() - dim and noise.shape[dim - piece.dim()] == piece.shape[dim] > 1)


def _made_like(split: Split, old: Sequence[int], new: Sequence[int]) -> Split | None:
    """For a tensor from `new_empty` and its like, such as a mask with one number for each channel."""
    if split.dim is None or old == new:
        return split if old == new else None
    if len(old) == len(new) and old[split.dim] == new[split.dim]:
        return split if old[split.dim] > 1 else split._replace(dim=None)
    return None


def _flat(values: Sequence[Any]) -> list[Any]:
    return [each for value in values for each in (value if isinstance(value, list | tuple) else (value,))]


def _form(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, splits.get(value)
    if isinstance(value, list | tuple):
        return tuple(map(_form, value))
    return value if isinstance(value, int) else None


def _splits_of(op: Any, args: Any, kwargs: Any, pieces: list[Tensor], results: list[Tensor]) -> list[Split | None]:
    x = next((each for each in pieces if splits[each].dim is not None), pieces[0])
    split, name = splits[x], str(op)
    if name.startswith("aten.new_"):
        return [_made_like(split, x.shape, each.shape) for each in results]
    if split.dim is None or not x.numel():
        return [split._replace(dim=None)] * len(results)
    if op in _RESHAPING:
        return [_reshaped(split, x.shape, results[0].shape)]
    is_aligned = op is aten.expand.default or op in BY_ELEMENT or name.startswith("samebits.")
    if is_aligned or _is_pointwise(op):
        dims = [split.dim + each.dim() - x.dim() for each in results]
        return [split._replace(dim=dim if dim >= 0 else None) for dim in dims]
    dims_that_grow = _grown(op, args, kwargs, results)
    return [split._replace(dim=found[0] if len(found) == 1 else None) for found in dims_that_grow]


def _grown(op: Any, args: Any, kwargs: Any, results: list[Tensor]) -> list[list[int]]:
    """For each result, the dimensions that are twice as long if the pieces are. The op is run without data."""

    def doubled(x: Tensor) -> Tensor:
        split = splits.get(x)
        shape = [2 * size if split and dim == split.dim else size for dim, size in enumerate(x.shape)]
        return torch.empty(shape, dtype=x.dtype, device="meta")

    if torch.Tag.dynamic_output_shape in getattr(op, "tags", ()) and op is not aten.index.Tensor:
        return [[] for _ in results]
    try:
        larger = op(*torch_internals.map_tensors(doubled, args), **_without_device(kwargs)) if results else []
        shapes = [each.shape for each in _flat([larger]) if isinstance(each, Tensor)]
        pairs = [list(zip(x.shape, shape, strict=True)) for x, shape in zip(results, shapes, strict=True)]
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return [[] for _ in results]
    return [[dim for dim, (size, other) in enumerate(each) if other == 2 * size] for each in pairs]


def _without_device(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name != "device"}


def _reshaped(split: Split, old: Sequence[int], new: Sequence[int]) -> Split:
    """The number of runs stays. Dimensions of size 1 leave a choice, which goes by how heads are made."""
    assert split.dim is not None
    if old[: split.dim + 1] == new[: split.dim + 1]:
        return split
    outer, has_one = math.prod(old[: split.dim]) * split.runs, old[split.dim] == split.runs
    before = [math.prod(new[:dim]) for dim in range(len(new) + 1)]
    ones = [dim for dim, size in enumerate(new) if size == 1 and before[dim] == outer]
    if ones and (has_one or (ones[-1] == split.dim and len(new) > len(old))):
        return split._replace(dim=ones[-1], runs=1)
    dim = next((dim for dim in range(len(new)) if before[dim + 1] > outer - has_one), None)
    if dim is None or outer % before[dim] or before[dim + 1] % outer:
        return split._replace(dim=None)
    return split._replace(dim=dim, runs=outer // before[dim])


_mode = _Following()  # type: ignore[no-untyped-call]


def _to_local(original: Callable[..., Tensor], x: Any, **kwargs: Any) -> Tensor:
    piece, dim = original(x, **kwargs), sharded_dim(x)
    if dim is not None and not isinstance(x, torch.nn.Parameter) and torch_internals.is_in_module_call():
        mark(piece, Split(dim, 1, *span_of(x.shape[dim], x.device_mesh), x.shape[dim]))
    return piece


def _from_local(
    original: Callable[..., Any], local_tensor: Tensor, device_mesh: Any = None, placements: Any = None, **kwargs: Any
) -> Any:
    """DTensor would take every rank's piece to be as large as this one's."""
    split = splits.get(local_tensor)
    if split and kwargs.get("shape") is None and [type(each) for each in placements or ()] == [Shard]:
        shape, dim = list(local_tensor.shape), placements[0].dim
        if shape[dim] == split.size and split.total % device_mesh.size():
            shape[dim], local_tensor = split.total, local_tensor.contiguous()
            kwargs |= {"shape": torch.Size(shape), "stride": torch.empty(shape, device="meta").stride()}
    return original(local_tensor, device_mesh, placements, **kwargs)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For a backward pass."""
    was_on = _mode.stay_beneath(is_on=False)
    try:
        yield
    finally:
        _mode.stay_beneath(is_on=was_on)


def _recompute(*_: Any, **__: Any) -> None:
    """Autograd puts the modes back after each node."""
    if splits:
        _mode.stay_beneath(is_on=True)


def install(changes: contextlib.ExitStack) -> None:
    """Until `changes` is closed."""
    from_local = functools.wraps(DTensor.from_local)(functools.partial(_from_local, DTensor.from_local))
    changes.callback(patching.replace(DTensor, "from_local", staticmethod(from_local)))
    changes.callback(patching.wrap(DTensor, "to_local", _to_local))
    for owner, name in torch_internals.recomputations():
        changes.callback(patching.wrap(owner, name, patching.before(_recompute)))
    followers.append(functools.partial(_mode.stay_beneath, is_on=True))
    changes.callback(followers.clear)
    changes.callback(splits.clear)
    changes.callback(_mode.stay_beneath, is_on=False)
