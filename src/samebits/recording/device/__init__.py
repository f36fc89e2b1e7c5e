"""Digests of CUDA tensors that are computed on the device and read later. They equal those of `recording.digest`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from samebits import devices
from samebits import torch_internals as internals
from samebits.recording import hashing
from samebits.recording.digest import PLAIN_TYPES, Quiet, digest_tensor, finish_digest

#: A function stands for a digest that is still on the device. Calling it waits for the stream.
Digest: TypeAlias = str | Callable[[], str]

#: A strided tensor is copied on the device first. A larger one, such as an expanded mask, goes to the host in parts.
_MOST_COPIED_BYTES = 1 << 30


def settled(value: Any) -> Any:
    """The value itself, once the device has given it."""
    return value() if callable(value) else value


def digest_later(tensor: torch.Tensor, *, as_it_lies: bool = False) -> tuple[int, Digest] | None:
    """As `digest_tensor`. `as_it_lies` reads a tensor that fills its storage in the order of memory."""
    with internals.no_function_modes():
        if not devices.uses_triton(tensor) or internals.holds_no_data(tensor):
            return digest_tensor(tensor)
        if devices.is_capturing():
            return None
        if (parts := internals.inner_tensors(tensor)) is not None:
            found = [each for part in parts if (each := digest_later(part))]
            return (found[-1][0], lambda: hashing.hash_text("".join(settled(d) for _, d in found))) if found else None
    with Quiet():
        storage = tensor.untyped_storage()
        is_whole = tensor.nbytes == storage.nbytes() and 0 not in tensor.stride()
        is_permuted = as_it_lies and is_whole and not tensor.is_contiguous()
        data = tensor.detach().as_strided((tensor.numel(),), (1,)) if is_permuted else tensor
        identity, dtype, shape = internals.storage_identity(storage), tensor.dtype, tensor.shape
        if (slot := _started(data)) is None:
            now = digest_tensor(data.view(shape) if is_permuted else tensor)
            return now and (identity, now[1])
    from samebits.recording.device.streams import hash_in

    return identity, lambda: finish_digest(hash_in(slot()), dtype, shape)


def item_later(tensor: torch.Tensor) -> Callable[[], Any] | None:
    """The one number that a tensor on a device holds now, if it can be fetched along with the digests."""
    with Quiet():
        if type(tensor) not in PLAIN_TYPES or tensor.layout != torch.strided or tensor.is_nested or tensor.numel() != 1:
            return None
        if not devices.uses_triton(tensor) or internals.holds_no_data(tensor) or tensor.is_quantized:
            return None
        if devices.is_capturing():
            return lambda: None
        slot, dtype = _started(tensor), tensor.dtype

    def item() -> Any:
        assert slot is not None
        with Quiet():
            return internals.plain_item(torch.frombuffer(bytearray(slot()), dtype=dtype, count=1))

    return None if slot is None else item


def _started(tensor: torch.Tensor) -> Callable[[], bytes] | None:
    """None if the tensor has to be copied to the host instead."""
    storage, size = tensor.untyped_storage(), tensor.nbytes
    if not (size and storage.nbytes() and storage.data_ptr() and _works_on(tensor.device)):
        return None
    from samebits.recording.device import streams

    try:
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg() or tensor.data_ptr() % 8:
            if size > _MOST_COPIED_BYTES:
                return None
            tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
        batch, number = streams.start(tensor.device, tensor.data_ptr(), size)
    except torch.OutOfMemoryError:
        return None
    return functools.partial(batch.slot, number)


@functools.cache
def _works_on(device: torch.device) -> bool:
    fault = devices.why_no_triton() if hashing.NAME == "xxh3-64" else "xxhash is not installed"
    if fault is None:
        from samebits.recording.device import streams

        fault = (failure := streams.fault_on(device)) and f"it failed its self-check ({failure})"
    if fault:
        note = f"samebits: the digest kernel is refused on {device}, so tensors are copied to the host: {fault}\n"
        os.write(2, note.encode(errors="replace"))
    return not fault
