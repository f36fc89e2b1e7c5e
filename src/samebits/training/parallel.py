"""`samebits.DataParallel`"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from samebits import torch_internals as internals
from samebits.errors import ReplicaMismatchError, ReproducibilityWarning
from samebits.training import clipping, replicas, saving, shards, streams
from samebits.training.batches import GlobalBatch
from samebits.training.ranks import gathered, meet, world
from samebits.training.step import Step


class DataParallel:
    """Computes a batch's loss, gradients and buffer updates to the same bits on any number of ranks, or with none.

    The model is not wrapped or changed. All ranks must hold the same weights, which is checked now, and then at every
    `check_every`-th call of `backward`. Or `fully_shard` may have sharded them, and then the loader needs its `mesh`.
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
        if batch._in_turn and batch._world[1] < world()[1]:
            raise ValueError(
                f"the loader's mesh has {batch._world[1]} of {world()[1]} ranks; samebits.DataParallel cannot make "
                "pipeline, tensor, expert or context parallelism exact"
            )
        if batch._world != world():
            raise ValueError("this batch was shared out before the process group began or ended; iterate again")
        self._uses[batch] = use = self._uses.get(batch, -1) + 1
        step = self._begin(batch, use, scaler)
        with step, streams.borrowed():
            try:
                for index, micro_batch in batch._even_passes() if step.units else batch._passes():
                    streams.enter("micro-batch", *batch._name, use, index, devices=True)
                    # A cast kept from an earlier micro-batch would hand on its gradient later than a new one does.
                    torch.clear_autocast_cache()
                    result = loss_fn(micro_batch)
                    if index is None:
                        step.keep_company(result)
                        continue
                    if not self._has_warned and micro_batch is batch[0]:
                        self._warn_of_outsiders(result, step)
                    step.add(index, result)
            except Exception as error:
                if not step.units:  # The other ranks are waiting there, unless they wait for this one's shards.
                    step.survey(error)
                raise
            return step.finish()

    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """Scale the model's gradients down to this 2-norm if theirs is greater, and return theirs.

        The bits do not depend on how the parameters are sharded. If any is, every rank must call it.
        """
        if not float(max_norm) >= 0:
            raise ValueError(f"max_norm must be at least 0, but is {max_norm}")
        if internals.fsdp_units(self._model):
            meet("clip_grad_norm_")
        gradients = [each.grad for each in self._model.parameters() if each.grad is not None]
        dtype = torch.float64 if any(each.dtype == torch.float64 for each in gradients) else torch.float32
        device = gradients[0].device if gradients else "cpu"
        return torch.tensor(clipping.clip(gradients, float(max_norm)), dtype=dtype, device=device)

    def _begin(self, batch: GlobalBatch, use: int = 0, scaler: Any = None) -> Step:
        step = Step(self._model, batch, scaler)
        if step.units and not batch._in_turn:
            raise TypeError("the model is sharded, so give samebits.DataLoader the mesh that fully_shard was given")
        if step.units and not self._calls and not saving.conditions()["portable"]:
            message = (
                "samebits.DataParallel: PyTorch's own kernels may round an element by its place in a shard, so the "
                "updates of a sharded model can depend on the number of ranks; train under samebits.portable()"
            )
            warnings.warn(message, ReproducibilityWarning, stacklevel=3)
        if world()[1] > 1:
            self._compare_ranks((*batch._name, batch.size, batch._micro_batch_size, use), step)
        self._calls += 1
        return step

    def _compare_ranks(self, name: tuple[int, ...], step: Step) -> None:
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

    def _warn_of_outsiders(self, result: Any, step: Step) -> None:
        ours = set(map(id, [*step.parameters.values(), *(x for unit in step.units for x in unit.gathered())]))
        for leaf in internals.leaves_of(result if isinstance(result, tuple | list) else [result]):
            if isinstance(leaf, torch.nn.Parameter) and id(leaf) not in ours and not self._has_warned:
                self._has_warned = True
                message = (
                    f"samebits.DataParallel: the loss depends on a parameter of shape {list(leaf.shape)} outside the "
                    "model, whose gradient differs by rank; pass both in an nn.ModuleList, or freeze it"
                )
                warnings.warn(message, ReproducibilityWarning, stacklevel=3)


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
    shards.refuse_other_layouts(model)
