"""Buffers that a forward pass updates, such as BatchNorm's statistics.

Every micro-batch starts from the values that the batch found. A floating-point buffer then moves by the mean of the
changes, weighted by samples, which is one update a batch. An integer or boolean one takes the greatest new value.
Buffers that are not in the `state_dict` are caches, and each rank keeps its own.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from samebits import torch_internals as internals
from samebits.training.exchange import Partial

#: Stands for "no micro-batch has changed it".
_UNCHANGED = torch.iinfo(torch.int64).min


def widened(dtype: torch.dtype) -> torch.dtype:
    """At least float32."""
    return torch.promote_types(dtype, torch.float32)


class Buffers:
    def __init__(self, model: torch.nn.Module, first_slot: int) -> None:
        self._places = list(internals.persistent_buffers(model))
        self._saved = [getattr(module, name).detach().clone() for _, module, name in self._places]
        self._first_slot = first_slot
        self.slots = {first_slot + at: saved for at, saved in enumerate(self._saved)}
        self._counters: dict[int, torch.Tensor] = {}

    def take_changes(self, weight: float) -> Partial:
        """What a micro-batch has done to them, which is then undone."""
        changes: Partial = {}
        for (path, module, name), (slot, saved) in zip(self._places, self.slots.items(), strict=True):
            now = getattr(module, name)
            if now is None or now.shape != saved.shape:
                raise ValueError(
                    f"the buffer {path} changed its shape in a micro-batch, so the changes cannot be combined; "
                    "if it is a cache, register it with persistent=False"
                )
            if torch.equal(now, saved):
                continue
            if self.is_counter(slot):
                value = now.to(torch.int64, copy=True)
                self._counters[slot] = torch.maximum(self._counters.get(slot, value), value)
            else:
                moved = now.to(widened(saved.dtype)) - _finite(saved)
                changes[slot] = torch.where(now == saved, 0.0, moved).mul_(weight)
            self._assign(slot, saved)
        return changes

    def copies(self) -> list[torch.Tensor]:
        """For a micro-batch that runs while others are under way."""
        return [saved.clone() for saved in self._saved]

    @contextlib.contextmanager
    def standing_in(self, copies: list[torch.Tensor]) -> Iterator[None]:
        """Inside, the model has these in place of its own. The list keeps what the model makes of them."""

        def swap() -> None:
            for at, (_, module, name) in enumerate(self._places):
                other, copies[at] = copies[at], getattr(module, name)
                setattr(module, name, other)

        swap()
        try:
            yield
        finally:
            swap()

    def is_counter(self, slot: int) -> bool:
        return not (self.slots[slot].is_floating_point() or self.slots[slot].is_complex())

    def changed_counters(self) -> list[int]:
        return list(self._counters)

    def counters(self, slots: list[int], device: torch.device) -> torch.Tensor:
        """This rank's new values, end to end. The greatest over all ranks are for `set_counters`."""
        values = (
            self._counters.get(slot, torch.full(self.slots[slot].shape, _UNCHANGED, dtype=torch.int64))
            for slot in slots
        )
        return torch.cat([value.to(device).flatten() for value in values])

    def set_counters(self, slots: list[int], values: torch.Tensor) -> None:
        for slot, value in zip(slots, values.split([self.slots[slot].numel() for slot in slots]), strict=True):
            self._assign(slot, value.view(self.slots[slot].shape))

    def move(self, total: Partial) -> None:
        for slot, saved in self.slots.items():
            if slot in total:
                self._assign(slot, torch.where(total[slot] == 0, saved, _finite(saved) + total[slot]))

    def reset(self) -> None:
        for (_, module, name), (slot, saved) in zip(self._places, self.slots.items(), strict=True):
            if (now := getattr(module, name)) is not None and now.shape == saved.shape:
                self._assign(slot, saved)

    def _assign(self, slot: int, value: torch.Tensor) -> None:
        _, module, name = self._places[slot - self._first_slot]
        if (now := getattr(module, name)).grad_fn is not None:
            setattr(module, name, now := now.detach())
        now.copy_(value)


def _finite(saved: torch.Tensor) -> torch.Tensor:
    """A running minimum starts at infinity, from which no change can be measured."""
    return torch.where(saved.isfinite(), saved, 0.0).to(widened(saved.dtype))
