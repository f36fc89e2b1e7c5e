"""Digests of tensors: their dtype, their shape, and their bytes in logical order.

Strides, memory format and device don't matter. Every bit and every position does, the sign of zero included.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import mmap
import operator
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from samebits import torch_internals as internals
from samebits.recording.hashing import hash_number, hash_text, hasher

#: A tensor that must be copied to be read is copied this many bytes at a time.
_CHUNK_BYTES = 1 << 22
#: Buffers for such copies, kept because first touching fresh memory costs more than the copy and the hash together.
_spare_buffers: list[mmap.mmap] = []
# One view of the whole address space. Slicing it costs a tenth of `Tensor.numpy()`, takes every dtype, and does not
# mark the storage as unresizable.
MEMORY = memoryview((ctypes.c_char * (sys.maxsize - 1)).from_address(1)).cast("B")
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_Tensor = torch.Tensor
_PLACE, _TYPE = operator.attrgetter("is_cpu", "is_quantized"), operator.attrgetter("dtype", "shape")
_BYTES = operator.attrgetter("nbytes")


class Quiet:
    """A context in which our own tensor operations are invisible to modes, subclasses and transforms."""

    def __enter__(self) -> None:
        self._guards = (internals.no_dispatch_modes(), internals.no_function_modes(), internals.no_transforms())
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)


def digest_tensor(tensor: torch.Tensor) -> tuple[int, str] | None:
    """The identity of the tensor's storage and the tensor's digest, or None if it holds no data."""
    if type(tensor) in PLAIN_TYPES and tensor.is_cpu and not tensor.is_quantized:
        try:
            if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
                storage, start, size = tensor.untyped_storage(), tensor.data_ptr() - 1, tensor.nbytes
                if 0 < size <= storage.nbytes() and start > 0:
                    number = hash_number(MEMORY[start : start + size]) ^ _hash_of_type(tensor.dtype, tensor.shape)
                    return internals.storage_identity(storage), f"{number:016x}"
        except RuntimeError:  # An unusual layout.
            pass
    with internals.no_function_modes():
        if internals.holds_no_data(tensor):
            return None
        parts = internals.inner_tensors(tensor)
        if parts is not None:
            found = [each for part in parts if (each := digest_tensor(part)) is not None]
            return (found[-1][0], hash_text("".join(digest for _, digest in found))) if found else None
    with Quiet():
        return _digest_strided(tensor)


def digest_tensors(tensors: list[torch.Tensor]) -> Sequence[tuple[int, str] | None]:
    """`digest_tensor` of each. After a training step the caches are cold, and a loop for each question is quicker."""
    if set(map(type, tensors)).issubset(PLAIN_TYPES):
        with contextlib.suppress(RuntimeError):
            are_usual = all(map(_Tensor.is_contiguous, tensors)) and set(map(_PLACE, tensors)) == {(True, False)}
            if are_usual and not any(map(_Tensor.is_conj, tensors)) and not any(map(_Tensor.is_neg, tensors)):
                storages, sizes = list(map(_Tensor.untyped_storage, tensors)), list(map(_BYTES, tensors))
                starts = list(map(_Tensor.data_ptr, tensors))
                if all(starts) and all(map(operator.le, sizes, map(torch.UntypedStorage.nbytes, storages))):
                    views = [MEMORY[start - 1 : start - 1 + size] for start, size in zip(starts, sizes, strict=True)]
                    types = itertools.starmap(_hash_of_type, map(_TYPE, tensors))
                    digests = map("{:016x}".format, map(operator.xor, map(hash_number, views), types))
                    if all(sizes):
                        return list(zip(map(internals.storage_identity, storages), digests, strict=True))
    return list(map(digest_tensor, tensors))


def _digest_strided(tensor: torch.Tensor) -> tuple[int, str] | None:
    storage = tensor.untyped_storage()
    if tensor.numel() and not (storage.nbytes() and storage.data_ptr()):  # Freed, as FSDP does between uses.
        return None
    state = hasher()
    for chunk in logical_bytes(tensor):
        state.update(chunk)
    return internals.storage_identity(storage), finish_digest(int(state.hexdigest(), 16), tensor.dtype, tensor.shape)


def logical_bytes(tensor: torch.Tensor) -> Iterator[memoryview]:
    """The bytes of a strided tensor in logical order. Each chunk is valid until the next. Call it within `Quiet`."""
    if not tensor.numel():
        return
    if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        start = tensor.data_ptr() - 1
        yield MEMORY[start : start + tensor.nbytes]
    elif tensor.nbytes <= _CHUNK_BYTES:
        try:
            buffer = _spare_buffers.pop()
        except IndexError:
            buffer = mmap.mmap(-1, _CHUNK_BYTES, flags=mmap.MAP_PRIVATE)
        torch.frombuffer(buffer, dtype=tensor.dtype, count=tensor.numel()).view(tensor.shape).copy_(tensor.detach())
        yield memoryview(buffer)[: tensor.nbytes]
        _spare_buffers.append(buffer)
    elif len(tensor) == 1:
        yield from logical_bytes(tensor.detach()[0])
    else:
        for rows in tensor.detach().split(max(1, _CHUNK_BYTES * len(tensor) // tensor.nbytes)):
            yield from logical_bytes(rows)


def digest_array(array: Any) -> str | None:
    """The digest of a NumPy array, equal to that of the same data as a tensor. None for an array of objects."""
    if array.dtype.hasobject:
        return None
    if array.dtype.names:  # The padding between fields is arbitrary.
        return hash_text(repr([digest_array(array[name]) for name in array.dtype.names]))
    numpy = sys.modules["numpy"]
    flat = numpy.ascontiguousarray(array).reshape(-1)
    return finish_digest(hash_number(flat.view("u1") if flat.nbytes else b""), array.dtype, array.shape)


def finish_digest(hash_of_bytes: int, dtype: object, shape: tuple[int, ...]) -> str:
    """Mix the dtype and the shape in."""
    return (hash_of_bytes ^ _hash_of_type(dtype, shape)).to_bytes(8, "big").hex()


@functools.lru_cache(maxsize=4096)
def _hash_of_type(dtype: object, shape: tuple[int, ...]) -> int:
    return int(hash_text(f"{str(dtype).removeprefix('torch.')}{list(shape)}"), 16)
