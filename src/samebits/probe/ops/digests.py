"""Digests of what ops read and write, without reading a large tensor twice.

An input is usually the output of an earlier op, whose hash is remembered. NumPy and native code can write behind the
dispatcher's back, so that hash is trusted only for a large tensor that NumPy has no view of, and whose bytes still
match at a few dozen places. Before a difference is called unexplained, trials run that trust nothing.
On a device, where kernels often go round the dispatcher and a sample would cost a wait, nothing is remembered.
"""

from __future__ import annotations

import torch

from samebits import devices
from samebits import torch_internals as internals
from samebits.recording.device import Digest, digest_later
from samebits.recording.digest import MEMORY, PLAIN_TYPES, digest_tensor, finish_digest
from samebits.recording.hashing import hash_number

_LEAST_REMEMBERED_BYTES = 1 << 15
_SAMPLES = 48
_USUAL_DTYPES = {torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32, torch.bool}
_MOST_REMEMBERED = 1 << 14
_MOST_PARTS = 64


class OpDigests:
    """Unless it is `trusting`, every tensor is read each time."""

    def __init__(self, *, trusting: bool) -> None:
        self._trusting = trusting
        #: By storage: where its bytes were, a sample of them, their hash, and the digests of parts that were read.
        self._known: dict[int, tuple[int, bytes, int, dict[object, tuple[int, str] | None]]] = {}

    def forget(self, storage: int) -> None:
        """Something has written to this storage unseen."""
        self._known.pop(storage, None)

    def digest(self, tensor: torch.Tensor, is_input: bool) -> tuple[int, Digest] | None:
        """As `digest_later`, except that a permuted input is read as it lies in memory."""
        if devices.MAY_USE_TRITON and devices.uses_triton(tensor):
            is_usual = type(tensor) in PLAIN_TYPES and tensor.dtype in _USUAL_DTYPES
            return digest_later(tensor, as_it_lies=is_input and is_usual)
        try:
            if type(tensor) in PLAIN_TYPES and tensor.is_cpu and (dtype := tensor.dtype) in _USUAL_DTYPES:
                storage, start, size = tensor.untyped_storage(), tensor.data_ptr() - 1, tensor.nbytes
                # The only real tensor that is lazily negated, the imaginary part of a conjugate, is never whole.
                whole = size == storage.nbytes()
                if start > 0 and whole and (tensor.is_contiguous() or (is_input and 0 not in tensor.stride())):
                    identity = internals.storage_identity(storage)
                    if size < _LEAST_REMEMBERED_BYTES or not self._trusting:
                        number = hash_number(MEMORY[start : start + size])
                    else:
                        number = self._large(identity, start, size, is_input and _is_private(storage))
                    return identity, finish_digest(number, dtype, tensor.shape)
                if is_input and size >= _LEAST_REMEMBERED_BYTES and (parts := self._parts(storage)) is not None:
                    key = start, dtype, tensor.shape, tensor.stride(), tensor.is_neg()
                    return parts.get(key) or parts.setdefault(key, digest_tensor(tensor))
        except RuntimeError:  # An unusual layout.
            pass
        found = digest_tensor(tensor)
        if found is not None and not is_input:
            self.forget(found[0])
        return found

    def _parts(self, storage: torch.UntypedStorage) -> dict[object, tuple[int, str] | None] | None:
        known, start = self._known.get(internals.storage_identity(storage)), storage.data_ptr() - 1
        if known and known[0] == start and _is_private(storage) and known[1] == _sample(start, storage.nbytes()):
            return known[3] if len(known[3]) < _MOST_PARTS else None
        return None

    def _large(self, storage: int, start: int, size: int, may_be_known: bool) -> int:
        known = self._known.get(storage) if may_be_known else None
        if known is not None and known[0] == start and known[1] == _sample(start, size):
            return known[2]
        if len(self._known) >= _MOST_REMEMBERED:
            self._known.clear()
        number = hash_number(MEMORY[start : start + size])
        self._known[storage] = start, _sample(start, size), number, {}
        return number


def _sample(start: int, size: int) -> bytes:
    return MEMORY[start : start + size : size // _SAMPLES | 1].tobytes()


def _is_private(storage: torch.UntypedStorage) -> bool:
    """Sharing a storage with NumPy, in either direction, makes it unresizable."""
    return bool(storage.resizable() and not storage.is_shared())
