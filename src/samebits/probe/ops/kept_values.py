"""Keeps the outputs of ops on disk, so that the size of a difference can be measured once it is located."""

from __future__ import annotations

import _thread
import os

import torch

from samebits import devices
from samebits.recording.digest import PLAIN_TYPES, Quiet, logical_bytes
from samebits.recording.hashing import hash_text
from samebits.recording.model import WORKER, Key, Values
from samebits.runtime.session import Session

#: Unless the plan names an op, each process keeps its first outputs up to this size, which is enough for most faults.
_BUDGET_BYTES = 1 << 26
_WORKER_BUDGET_BYTES = 1 << 22
_LEAST_COST_BYTES = 1 << 14


class KeptValues:
    """Those of one process."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._process, self._budget = "", 0

    def keep(self, key: Key, tensors: list[torch.Tensor]) -> list[Values | None] | None:
        """Where they are kept, if the plan or the budget allows it."""
        session = self._session
        if self._budget <= 0 and self._process == session.name:
            return None
        if self._process != session.name:
            self._process, self._lock = session.name, _thread.allocate_lock()
            self._budget = _WORKER_BUDGET_BYTES if session.role == WORKER else _BUDGET_BYTES
        if session.plan.observe.capture is not None:
            return [self._write(tensor) for tensor in tensors] if list(key) == session.plan.observe.capture else None
        if devices.MAY_USE_TRITON and any(map(devices.uses_triton, tensors)):  # Each would be a wait.
            return None
        self._budget -= max(_LEAST_COST_BYTES, sum(tensor.nbytes for tensor in tensors if is_plain(tensor)))
        return [self._write(tensor) for tensor in tensors] if self._budget > 0 else None

    def _write(self, tensor: torch.Tensor) -> Values | None:
        with self._lock:
            return write_values(self._session, tensor)


def write_values(session: Session, tensor: torch.Tensor) -> Values | None:
    """Append them to the side file of this process."""
    if session.folder is None or not is_plain(tensor):
        return None
    with Quiet(), open(path := os.path.join(session.folder, f"{hash_text(session.name)}.values"), "ab") as file:
        offset = file.tell()
        for chunk in logical_bytes(tensor):
            file.write(chunk)
    return path, offset, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary strided tensor that has data."""
    plain = type(tensor) in PLAIN_TYPES and not tensor.is_meta
    return plain and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
