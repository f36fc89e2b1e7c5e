"""`samebits.DataParallel`"""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from samebits import torch_internals as internals
from samebits.errors import ReplicaMismatchError, ReproducibilityWarning
from samebits.training import exchange, replicas, streams, tree
from samebits.training.batches import GlobalBatch
from samebits.training.buffers import Buffers, widened
from samebits.training.exchange import Partial
from samebits.training.ranks import gathered, meet, world

#: The slot of the weighted loss and its weight. Those of the parameters follow, and then those of the buffers.
_LOSS = 0


class DataParallel:
    """Computes a batch's loss, gradients and buffer updates to the same bits on any number of ranks, or with none.

    The model is not wrapped or changed. All ranks must hold the same weights, which is checked now, and then at every
    `check_every`-th call of `backward`.
    """

    def __init__(self, model: torch.nn.Module, *, check_every: int = 1) -> None:
        _refuse_unfit(model)
        if operator.index(check_every) < 1:
            raise ValueError(f"check_every must be at least 1, but is {check_every}")
        self._model, self._check_every, self._calls = model, check_every, 0
        self._uses: WeakKeyDictionary[GlobalBatch, int] = WeakKeyDictionary()
        self._has_warned = False
        if world()[1] > 1:
            meet("DataParallel")
            advice = "seed every rank alike before it builds the model"
            replicas.insist_on_same(replicas.digests(model), "the ranks start from different weights", advice)

    def backward(self, batch: GlobalBatch, loss_fn: Callable[[Any], Any], *, scaler: Any = None) -> torch.Tensor:
        """Add the batch's gradients to `.grad`, and return its loss. Every rank must call it.

        `loss_fn` gets each of this rank's micro-batches. It returns the mean loss over the samples, or `(sum, count)`
        where some tokens are masked. With a GradScaler the gradients are scaled, and the loss is not.
        """
        if not isinstance(batch, GlobalBatch):
            given = type(batch).__name__
            raise TypeError(f"backward takes a batch of a samebits.DataLoader with a micro_batch_size, not a {given}")
        if batch._world != world():
            raise ValueError("this batch was shared out before the process group began or ended; iterate again")
        self._uses[batch] = use = self._uses.get(batch, -1) + 1
        step = _Step(self._model, batch, scaler)
        if world()[1] > 1:
            self._compare_ranks((*batch._name, batch.size, batch._micro_batch_size, use), step)
        self._calls += 1
        with step, streams.borrowed():
            try:
                for index, micro_batch in enumerate(batch, tree.share(step.count, *world())[0]):
                    streams.enter("micro-batch", *batch._name, use, index, devices=True)
                    result = loss_fn(micro_batch)
                    if not self._has_warned and micro_batch is batch[0]:
                        self._warn_of_outsiders(result, step)
                    step.add(index, result)
            except Exception as error:
                step.survey(error)  # The other ranks are waiting there.
                raise
            return step.finish()

    def _compare_ranks(self, name: tuple[int, ...], step: _Step) -> None:
        digests = replicas.digests(self._model) if self._calls % self._check_every == 0 else {}
        call = "backward" if torch.is_grad_enabled() else "backward under no_grad"
        if meet(call, (name, step.slots, tuple(digests.values()))):
            return
        if ranks := replicas.odd_one_out(names := gathered(name)):
            words = "batch {2} of epoch {1} (seed {0}, {3} samples in micro-batches of {4})"
            at = "; ".join(f"rank {rank} is at {words.format(*names[rank])}" for rank in ranks)
            raise ReplicaMismatchError(f"the ranks must have equal loaders, and iterate them alike: {at}")
        situation = f"the replicas have drifted apart before batch {name[2]} of epoch {name[1]}"
        advice = (
            "every rank must change the model alike, and a forward pass must not change a parameter; "
            "if that is so, suspect that rank's threads or hardware"
        )
        replicas.insist_on_same(replicas.digests(self._model), situation, advice)

    def _warn_of_outsiders(self, result: Any, step: _Step) -> None:
        ours = set(map(id, step.parameters.values()))
        for leaf in internals.leaves_of(result if isinstance(result, tuple | list) else [result]):
            if isinstance(leaf, torch.nn.Parameter) and id(leaf) not in ours and not self._has_warned:
                self._has_warned = True
                message = (
                    f"samebits.DataParallel: the loss depends on a parameter of shape {list(leaf.shape)} outside the "
                    "model, whose gradient differs by rank; pass both in an nn.ModuleList, or freeze it"
                )
                warnings.warn(message, ReproducibilityWarning, stacklevel=3)


class _Step:
    """One call of `backward`. If it fails, the gradients and the buffers are left as they were."""

    def __init__(self, model: torch.nn.Module, batch: GlobalBatch, scaler: Any) -> None:
        self._batch, self.count = batch, -(-batch.size // batch._micro_batch_size)
        self.parameters = dict(enumerate(model.parameters(), _LOSS + 1))
        self.device = next((each.device for each in self.parameters.values()), torch.device("cpu"))
        self._buffers = Buffers(model, len(self.parameters) + 1)
        self.slots = 1 + len(self.parameters) + len(self._buffers.slots)
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._may_overflow = bool(self._scaler) or any(each.dtype == torch.half for each in self.parameters.values())
        self._sums = tree.Sums(self.count, exchange.add)
        self._has_means = self._has_counts = False

    def __enter__(self) -> None:
        self._gradients = {slot: each.grad for slot, each in self.parameters.items()}
        for parameter in self.parameters.values():
            parameter.grad = None
        if self._scaler:  # It makes its scale at the first use, and a rank without micro-batches needs one too.
            self._scaler.scale(torch.zeros((), device=self.device))

    def __exit__(self, failure: object, *_: object) -> None:
        for slot, parameter in self.parameters.items():
            parameter.grad = self._gradients[slot]
        if failure:
            with torch.no_grad():
                self._buffers.reset()

    def add(self, index: int, result: Any) -> None:
        size = self._batch._micro_batch_size
        samples = min(size, self._batch.size - index * size)
        loss, count = _understood(result)
        if count is None:
            self._has_means, factor, totals = True, samples / self._batch.size, (samples, float(samples))
        else:  # The count of the whole batch is not known yet. A power of two near it can be taken out again exactly.
            self._has_counts, totals = True, (1, count)
            factor = 0.5 ** math.frexp(max(count, 1) * self.count)[1] if self._may_overflow else 1.0
        with internals.no_autocast():
            if loss.requires_grad:
                weighted = loss.to(widened(loss.dtype)) * factor
                (self._scaler.scale(weighted) if self._scaler else weighted).backward()
            with torch.no_grad():
                partial = self._take_gradients(1.0 if count is None else 1 / factor)
                partial |= self._buffers.take_changes(samples / self._batch.size)
                value = loss.detach().to(self.device, torch.float64) * totals[0]
                partial[_LOSS] = torch.stack([value, torch.full_like(value, totals[1])])
                self._sums.push((index, index + 1), partial)

    def _take_gradients(self, factor: float) -> Partial:
        taken: Partial = {}
        for slot, parameter in self.parameters.items():
            if (gradient := parameter.grad) is not None:
                if gradient.is_sparse:
                    raise ValueError("samebits.DataParallel cannot combine sparse gradients; leave out sparse=True")
                parameter.grad, gradient = None, gradient.to(widened(gradient.dtype))
                taken[slot] = gradient if factor == 1 else gradient.mul_(factor)
        return taken

    def survey(self, failure: Exception | None = None) -> list[int]:
        """The slots that any rank has. If the loss function failed on one, the others raise too."""
        ours = {slot for partial in self._sums.values for slot in partial}.union(self._buffers.changed_counters())
        flags = [slot in ours for slot in range(self.slots)] + [self._has_means, self._has_counts, failure is not None]
        if world()[1] > 1:
            dist.all_reduce(anyones := torch.tensor(flags, dtype=torch.int32, device=self.device), dist.ReduceOp.MAX)
            *flags, self._has_means, self._has_counts, has_failed = anyones.tolist()
            failures = gathered(failure and repr(failure)) if has_failed else []
            for rank, words in enumerate(failures):
                if words and failure is None:
                    raise RuntimeError(f"a micro-batch failed on rank {rank}: {words}")
        return [slot for slot in range(self.slots) if flags[slot]]

    @torch.no_grad()
    def _combine(self) -> Partial:
        partials, counters = self._sums.values, sorted(self._buffers.changed_counters())
        if world()[1] > 1:
            slots = self.survey()
            counters = [slot for slot in slots if slot in self._buffers.slots and self._buffers.is_counter(slot)]
            forms = {slot: self._form(slot) for slot in slots if slot not in counters}
            partials = [exchange.total(partials, self.count, forms)]
        if self._has_means and self._has_counts:
            raise ValueError(
                "the loss function must return a mean for every micro-batch, or (sum, count) for every one"
            )
        if counters:
            values = self._buffers.counters(counters, self.device)
            if world()[1] > 1:
                dist.all_reduce(values, dist.ReduceOp.MAX)
            self._buffers.set_counters(counters, values)
        self._buffers.move(partials[0])
        return partials[0]

    def _form(self, slot: int) -> tuple[torch.Tensor, torch.device]:
        if slot == _LOSS:
            return torch.empty(2, dtype=torch.float64, device="meta"), self.device
        tensor = self.parameters[slot] if slot in self.parameters else self._buffers.slots[slot]
        return torch.empty_like(tensor, dtype=widened(tensor.dtype), device="meta"), tensor.device

    def finish(self) -> torch.Tensor:
        total = self._combine()
        if torch.is_grad_enabled() and total.keys().isdisjoint(self.parameters) and total[_LOSS][1] > 0:
            raise ValueError("the loss depends on no parameter of the model; to evaluate, use torch.no_grad()")
        with torch.no_grad():
            loss, count = total[_LOSS]
            count = torch.where(count == 0, 1.0, count)  # With every token masked, the loss and the gradients are 0.
            for slot, parameter in self.parameters.items():
                if slot in total:
                    gradient = (total[slot].div_(count) if self._has_counts else total[slot]).to(parameter.dtype)
                    earlier = self._gradients[slot]
                    self._gradients[slot] = gradient if earlier is None else earlier.add_(gradient)
            is_double = any(each.dtype == torch.float64 for each in self.parameters.values())
            return torch.div(loss, count).to(torch.float64 if is_double else torch.float32)


def _understood(result: Any) -> tuple[torch.Tensor, float | None]:
    loss, count = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        given = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise TypeError(f"the loss function must return a scalar tensor or (sum, count), but the loss is {given}")
    if isinstance(count, torch.Tensor) and (count.numel() != 1 or count.requires_grad):
        raise TypeError("the count in (sum, count) must be one number, which needs no gradient")
    return loss.reshape(()), None if count is None else float(count)


def _refuse_unfit(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"samebits.DataParallel takes an nn.Module, not a {type(model).__name__}")
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            raise TypeError(f"samebits.DataParallel takes the place of {type(module).__name__}; pass the plain model")
        if isinstance(module, torch.nn.SyncBatchNorm):
            raise TypeError(f"{name} is a SyncBatchNorm, whose statistics depend on the ranks; use BatchNorm")
    for name, parameter in model.named_parameters():
        if torch.nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ValueError(f"{name} has no values yet; initialise the model first, alike on every rank")
        if hasattr(parameter, "placements"):
            raise TypeError(f"{name} is sharded, and samebits.DataParallel needs the whole model on every rank")
