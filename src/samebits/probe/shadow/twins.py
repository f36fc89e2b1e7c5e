"""Keeps one float64 copy of each storage, so that views and writes in place need no bookkeeping."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from samebits import devices
from samebits.probe.shadow.places import Where
from samebits.recording.digest import MEMORY, Quiet, logical_bytes
from samebits.recording.hashing import hash_number
from samebits.recording.nodes import Node

#: A storage that is larger than the first is told from what it was by this many pieces of this many bytes.
_WHOLE_BYTES, _PIECES, _PIECE_BYTES = 1 << 16, 64, 512
#: The offset, the shape and the strides of a view.
Geometry = tuple[int, tuple[int, ...], tuple[int, ...]]


@dataclass(slots=True)
class Slice:
    """The op that picked a part of a storage, and the node of that part once another op has read it."""

    op: str
    scalars: str
    where: Where
    node: Node | None = None


@dataclass(slots=True)
class Copy:
    """What is known of one storage, read as one dtype."""

    size: int
    stamp: int
    #: Flat. None for integers, and until it is needed.
    values: torch.Tensor | None = None
    #: The nodes that wrote it, oldest first, and where. None stands for all of it.
    writers: dict[Geometry | None, Node] = field(default_factory=dict)
    #: Whether PyTorch allocated it and no op has written to it.
    is_fresh: bool = False
    #: The views of a part of it that were made lately.
    slices: dict[Geometry | None, Slice] = field(default_factory=dict)
    #: Where a tensor of it that has a gradient was last detached.
    detached: Where | None = None


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """That of the twin."""
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def geometry_of(tensor: torch.Tensor) -> Geometry | None:
    """None if it covers its whole storage."""
    if tensor.nbytes == tensor.untyped_storage().nbytes() and 0 not in tensor.stride():
        return None
    return int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()


def overlap(a: Geometry | None, b: Geometry | None) -> bool:
    """Whether the stretches of memory between their first and last elements do."""
    if a is None or b is None:
        return True
    last_a, last_b = (
        at + sum((n - 1) * step for n, step in zip(shape, steps, strict=True)) for at, shape, steps in (a, b)
    )
    return a[0] <= last_b and b[0] <= last_a


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """All of its storage as a flat tensor. Complex numbers come as pairs."""
    return torch.empty(0, dtype=_element(tensor), device=tensor.device).set_(tensor.untyped_storage())


def _element(tensor: torch.Tensor) -> torch.dtype:
    return tensor.dtype.to_real() if tensor.dtype.is_complex else tensor.dtype


def _stamp(tensor: torch.Tensor) -> int:
    """It changes when code that the dispatcher does not see writes to the storage."""
    storage = tensor.untyped_storage()
    size, start = storage.nbytes(), storage.data_ptr() - 1
    if not (size and start > 0):
        return 0
    if devices.uses_triton(tensor):
        with Quiet():
            data = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            return hash_number(b"".join(map(bytes, logical_bytes(_pieces(data)))))
    if not tensor.is_cpu:
        return 0
    memory = MEMORY[start : start + size]
    return hash_number(memory if size <= _WHOLE_BYTES else _pieces(numpy.frombuffer(memory, "u1")).tobytes())


def _pieces(data: Any) -> Any:
    """Of a flat tensor or array of bytes."""
    size = len(data)
    return data if size <= _WHOLE_BYTES else data[: size - size % _PIECES].reshape(_PIECES, -1)[:, -_PIECE_BYTES:]


class Twins:
    """A twin lives as long as its storage."""

    def __init__(self) -> None:
        self._copies: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[torch.dtype, Copy]]
        self._copies = weakref.WeakKeyDictionary()

    def copy_of(self, tensor: torch.Tensor) -> Copy:
        """What is known of its storage."""
        storage, dtype = tensor.untyped_storage(), _element(tensor)
        copies = self._copies.get(storage) or self._copies.setdefault(storage, {})
        copy = copies.get(dtype)
        if copy is None:
            copy = copies[dtype] = Copy(storage.nbytes(), _stamp(tensor))
        elif copy.size != storage.nbytes():
            kept, copy.values = copy.values, None
            copy.size, copy.stamp = storage.nbytes(), _stamp(tensor)
            if not copy.size:
                copy.writers.clear()
            elif kept is not None:
                values = self._values(tensor, copy)
                values[: len(kept)] = kept[: len(values)]
        return copy

    def is_stale(self, tensor: torch.Tensor, copy: Copy) -> bool:
        """Whether the storage was written behind the dispatcher's back. If so, the twin starts again from it."""
        stamp, copy.stamp = copy.stamp, _stamp(tensor)
        if stamp != copy.stamp:
            copy.values = None
        return stamp != copy.stamp

    def copy_storage(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """All the bytes of one storage have been copied to another."""
        known, stamp = self._copies.get(source.untyped_storage(), {}), _stamp(target)
        copies = {
            dtype: Copy(
                each.size,
                stamp,
                None if each.values is None else each.values.to(target.device, copy=True),
                dict(each.writers),
            )
            for dtype, each in known.items()
            if each.writers and each.stamp == _stamp(source)
        }
        self._copies[target.untyped_storage()] = copies

    def other_writers(self, tensor: torch.Tensor) -> list[Node]:
        """The nodes that wrote its storage, under any dtype."""
        return [node for copy in self._copies[tensor.untyped_storage()].values() for node in copy.writers.values()]

    def view(self, tensor: torch.Tensor, copy: Copy) -> torch.Tensor:
        """The twin of a float tensor."""
        values = self._values(tensor, copy)
        if tensor.dtype.is_complex:
            values = values[: len(values) // 2 * 2].view(torch.complex128)
        twin = values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return twin.conj() if tensor.is_conj() else -twin if tensor.is_neg() else twin

    def store(self, tensor: torch.Tensor, copy: Copy, values: torch.Tensor, *, may_keep: bool) -> torch.Tensor:
        """Make `values` the twin of `tensor`, and return that. If we `may_keep` them, nothing else uses them."""
        is_alike = values.stride() == tensor.stride() and values.dtype == wide_dtype(tensor.dtype)
        if may_keep and is_alike and geometry_of(tensor) is geometry_of(values) is None and not values.is_conj():
            copy.values = whole(values)
            return values
        twin = self.view(tensor, copy)
        if 0 in twin.stride():  # Such a tensor cannot be written as it is.
            first = tuple(slice(None) if step else slice(1) for step in twin.stride())
            twin[first].copy_(values[first])
        else:
            twin.copy_(values)
        return twin

    @staticmethod
    def restamp(tensor: torch.Tensor, copy: Copy) -> None:
        """An op has written to it."""
        copy.stamp, copy.is_fresh = _stamp(tensor), False

    @staticmethod
    def _values(tensor: torch.Tensor, copy: Copy) -> torch.Tensor:
        if copy.values is None:
            copy.values = whole(tensor).to(torch.float64, copy=True)
        return copy.values
