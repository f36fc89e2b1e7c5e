"""Adds up the gradients, the loss and the buffer updates of one batch, a micro-batch at a time."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist

from samebits import torch_internals as internals
from samebits.torch_internals.distributed import fsdp_units, gradient_of, is_sharded, local
from samebits.training import exchange, shards, tree
from samebits.training.batches import GlobalBatch
from samebits.training.buffers import Buffers, widened
from samebits.training.exchange import Partial
from samebits.training.layout import Layout
from samebits.training.ranks import gathered, members

#: The slot of the weighted loss and its weight. Those of the parameters follow, and then those of the buffers.
_LOSS = 0
#: Tensors, and their gradients.
Roots = tuple[list[torch.Tensor], list[Any]]


class Step:
    """Backward passes belong inside `with`. If that fails, the gradients and the buffers are left as they were."""

    def __init__(self, layout: Layout, batch: GlobalBatch, scaler: Any, *, is_first: bool) -> None:
        self._batch, self.count, self.is_first = batch, batch.micro_batches, is_first
        self.layout, self.units, model = layout, layout.units, layout.model
        self.parameters = dict(enumerate(model.parameters(), _LOSS + 1))
        self._model, self._shards = model, shards.Shards(self.units, self.parameters, batch)
        self.device = next((each.device for each in self.parameters.values()), torch.device("cpu"))
        self.buffers = Buffers(model, len(self.parameters) + 1)
        self.slots = 1 + len(self.parameters) + len(self.buffers.slots)
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self.may_overflow = bool(self._scaler) or any(each.dtype == torch.half for each in self.parameters.values())
        self._sums = tree.Sums(self.count, exchange.add)
        self._has_means = self._has_counts = False

    def __enter__(self) -> None:
        self._shards.watch_calls(is_wary=self.is_first)
        self._gradients = {slot: each.grad for slot, each in self.parameters.items()}
        for parameter in self.parameters.values():
            parameter.grad = None
        if self._scaler:  # It makes its scale at the first use, and a rank without micro-batches needs one too.
            self._scaler.scale(torch.zeros((), device=self.device))

    def __exit__(self, failure: object, *_: object) -> None:
        self._shards.stop_watching()
        if self.units and not failure:
            fsdp_units(self._model)  # An evaluation leaves the root's parameters gathered.
        for slot, parameter in self.parameters.items():
            parameter.grad = self._gradients[slot]
        if failure:
            with torch.no_grad():
                self.buffers.reset()

    def _samples(self, index: int) -> int:
        size = self._batch._micro_batch_size
        return min(size, self._batch.size - index * size)

    def add(self, index: int | None, result: Any, roots: Roots | None = None) -> None:
        """Run the backward pass of what a loss function has returned. A stage that has no loss of its own has `roots`.

        A pass without an index counts for nothing. It is made since the other ranks need this one's shards for theirs.
        """
        self._shards.note_call("the end of the forward pass")
        samples, (loss, count) = 0 if index is None else self._samples(index), understood(result)
        if count is None:
            self._has_means, factor, totals = True, samples / self._batch.size, (samples, float(samples))
        else:  # The count of the whole batch is not known yet. A power of two near it can be taken out again exactly.
            self._has_counts, totals = True, (1, count)
            factor = 0.5 ** math.frexp(max(count, 1) * self.count)[1] if self.may_overflow else 1.0
        undoing = 1.0 if count is None else 1 / factor
        with internals.no_autocast():
            if roots is None and loss.requires_grad:
                weighted = loss.to(widened(loss.dtype)) * factor
                roots = [self._scaler.scale(weighted) if self._scaler else weighted], [None]
            if roots is not None:
                with self._shards.backward_pass(undoing, counts=index is not None):
                    torch.autograd.backward(roots[0] if roots[0][1:] else roots[0][0], roots[1])
            if index is not None:
                self._push(index, loss, *totals, undoing)
                return
        with torch.no_grad():
            self._take_gradients(1.0)
            self.buffers.reset()

    def take(self, index: int | None, loss: torch.Tensor) -> None:
        """A framework has weighted this loss, and run its backward pass. Without an index, that is undone."""
        if index is None:
            with torch.no_grad():
                self.buffers.reset()
        else:
            with internals.no_autocast():
                self._push(index, loss.reshape(()), 1, float(not index), 1.0)

    @torch.no_grad()
    def _push(self, index: int, loss: torch.Tensor, weight: int, count: float, factor: float) -> None:
        partial = self._take_gradients(factor)
        partial |= self.buffers.take_changes(self._samples(index) / self._batch.size)
        value = loss.detach().to(self.device, torch.float64) * weight
        partial[_LOSS] = torch.stack([value, torch.full_like(value, count)])
        self._sums.push((index, index + 1), partial)

    def _take_gradients(self, factor: float) -> Partial:
        taken: Partial = {}
        for slot, parameter in self.parameters.items():
            if parameter.grad is not None and slot in self._shards.slots:
                name = next(name for name, each in self._model.named_parameters() if each is parameter)
                raise RuntimeError(
                    f"the loss uses the shards of {name} outside the forward pass of their module, so each rank would "
                    "have a part of that gradient for its own micro-batch only; compute a penalty on the weight "
                    "inside that forward pass, or use the optimizer's weight_decay"
                )
            if parameter.grad is not None:
                if (gradient := gradient_of(parameter)).is_sparse:
                    raise ValueError("samebits.DataParallel cannot combine sparse gradients; leave out sparse=True")
                parameter.grad, gradient = None, gradient.to(widened(gradient.dtype))
                taken[slot] = gradient if factor == 1 else gradient.mul_(factor)
        return taken

    def survey(self, failure: Exception | None = None) -> list[int]:
        """The slots that any rank has. If the loss function failed on one, the others raise too."""
        ours = {slot for partial in self._sums.values for slot in partial}.union(
            self.buffers.changed_counters(), self._shards.used
        )
        flags = [slot in ours for slot in range(self.slots)] + [self._has_means, self._has_counts, failure is not None]
        if self._batch._world[1] > 1:
            anyones, group = torch.tensor(flags, dtype=torch.int32, device=self.device), self._batch._group
            dist.all_reduce(anyones, dist.ReduceOp.MAX, group)
            *flags, self._has_means, self._has_counts, has_failed = anyones.tolist()
            failures = gathered(failure and repr(failure), group) if has_failed else []
            for rank, words in zip(members(group), failures, strict=False):
                if words and failure is None:
                    raise RuntimeError(f"a micro-batch failed on rank {rank}: {words}")
        return [slot for slot in range(self.slots) if flags[slot]]

    @torch.no_grad()
    def _combine(self) -> Partial:
        partials, counters = self._sums.values, sorted(self.buffers.changed_counters())
        slots, sharded = list(self._shards.used), self._shards.total()
        if self._batch._world[1] > 1:
            slots = self.survey()
            counters = [slot for slot in slots if slot in self.buffers.slots and self.buffers.is_counter(slot)]
            forms = {slot: self._form(slot) for slot in slots if slot not in counters and slot not in sharded}
            partials = [exchange.total(partials, self._batch, forms)]
        if self._has_means and self._has_counts:
            raise ValueError(
                "the loss function must return a mean for every micro-batch, or (sum, count) for every one"
            )
        if counters:
            values = self.buffers.counters(counters, self.device)
            if self._batch._world[1] > 1:
                dist.all_reduce(values, dist.ReduceOp.MAX, self._batch._group)
            self.buffers.set_counters(counters, values)
        self.buffers.move(partials[0])
        return partials[0] | {slot: sharded[slot] for slot in slots if slot in sharded}

    def _form(self, slot: int) -> tuple[torch.Tensor, torch.device]:
        if slot == _LOSS:
            return torch.empty(2, dtype=torch.float64, device="meta"), self.device
        tensor = local(self.parameters[slot]) if slot in self.parameters else self.buffers.slots[slot]
        return torch.empty_like(tensor, dtype=widened(tensor.dtype), device="meta"), tensor.device

    def finish(self) -> torch.Tensor:
        """The loss. The gradients are added to `.grad` when the block ends."""
        total = self._combine()
        needs_gradients = torch.is_grad_enabled() and self.layout.stage is None  # A whole stage may be frozen.
        if needs_gradients and total.keys().isdisjoint(self.parameters) and total[_LOSS][1] > 0:
            raise ValueError("the loss depends on no parameter of the model; to evaluate, use torch.no_grad()")
        with torch.no_grad():
            loss, count = total[_LOSS]
            count = torch.where(count == 0, 1.0, count)  # With every token masked, the loss and the gradients are 0.
            for slot, parameter in self.parameters.items():
                if slot in total:
                    gradient = (total[slot].div_(count) if self._has_counts else total[slot]).to(parameter.dtype)
                    gradient, earlier = shards.like(parameter, gradient), self._gradients[slot]
                    self._gradients[slot] = gradient if earlier is None else earlier.add_(gradient)
            is_double = any(each.dtype == torch.float64 for each in self.parameters.values())
            return torch.div(loss, count).to(torch.float64 if is_double else torch.float32)


def understood(result: Any) -> tuple[torch.Tensor, float | None]:
    """The loss and the count in what a loss function has returned."""
    pair = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
    loss, count = (each.full_tensor() if is_sharded(each) else each for each in pair)  # type: ignore[union-attr]
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        given = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise TypeError(f"the loss function must return a scalar tensor or (sum, count), but the loss is {given}")
    if isinstance(count, torch.Tensor) and (count.numel() != 1 or count.requires_grad):
        raise TypeError("the count in (sum, count) must be one number, which needs no gradient")
    return loss.reshape(()), None if count is None else float(count)
