"""`samebits.DataParallel`"""

from __future__ import annotations

import contextlib
import operator
import warnings
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from samebits import torch_internals as internals
from samebits.errors import ReplicaMismatchError, ReproducibilityWarning
from samebits.training import clipping, collectives, pipeline, replicas, saving, streams
from samebits.training.batches import GlobalBatch
from samebits.training.layout import Layout
from samebits.training.ranks import are_same, gathered, meet, world
from samebits.training.step import Step


class DataParallel:
    """Computes a batch's loss, gradients and buffer updates to the same bits on any number of ranks, or with none.

    The model is not wrapped or changed. All ranks must hold the same weights, which is checked now, and then at every
    `check_every`-th call of `backward`. Or `fully_shard` and `parallelize_module` may have sharded them, and then the
    loader needs its `mesh`. So it does for a pipeline, where `model` is this rank's `PipelineStage`, and `schedule` is
    the class `Schedule1F1B`, which is the default, or `ScheduleGPipe`.
    """

    def __init__(self, model: Any, *, check_every: int = 1, schedule: type | None = None) -> None:
        self._stage, self._schedule = pipeline.checked(model, schedule)
        self._model = model = model if self._stage is None else self._stage.submod
        _refuse_unfit(model)
        if operator.index(check_every) < 1:
            raise ValueError(f"check_every must be at least 1, but is {check_every}")
        self._check_every, self._calls = check_every, 0
        self._uses: WeakKeyDictionary[GlobalBatch, int] = WeakKeyDictionary()
        self._has_warned = False
        layout = Layout(model, self._stage)
        saving.is_on_exact_path = True
        if world()[1] > 1:
            meet("DataParallel")
            if self._stage is not None:
                pipeline.look_over_stages(self._stage)
            advice = "seed every rank alike before it builds the model"
            if layout.is_shared_out and not all(are_same((torch.initial_seed(),))):
                message = (
                    "samebits.DataParallel: the ranks have different seeds, so unless the weights are loaded, each "
                    f"has its part of another model; {advice}"
                )
                warnings.warn(message, ReproducibilityWarning, stacklevel=2)
            for group, digests in layout.replicas(None):
                replicas.insist_on_same(digests, "the ranks start from different weights", advice, group)

    def backward(self, batch: GlobalBatch, loss_fn: Callable[..., Any], *, scaler: Any = None) -> torch.Tensor:
        """Add the batch's gradients to `.grad`, and return its loss. Every rank must call it.

        `loss_fn` gets each of this rank's micro-batches. It returns the mean loss over the samples, or `(sum, count)`
        where some tokens are masked. With a GradScaler the gradients are scaled, and the loss is not.

        In a pipeline, all stages but the last return a tensor or a tuple of them. The next stage's `loss_fn` gets those
        as further arguments.
        """
        if not isinstance(batch, GlobalBatch):
            given = type(batch).__name__
            raise TypeError(f"backward takes a batch of a samebits.DataLoader with a micro_batch_size, not a {given}")
        if not batch._in_turn and batch._world != world():
            raise ValueError("this batch was shared out before the process group began or ended; iterate again")
        self._uses[batch] = use = self._uses.get(batch, -1) + 1
        step = self._begin(batch, use, scaler)

        def forward(index: int | None, micro_batch: Any, *received: Any, states: Any = None) -> Any:
            streams.enter("micro-batch", *batch._name, use, index, devices=True)
            if states is not None:
                streams.set_states(states, step.device)
            # A cast kept from an earlier micro-batch would hand on its gradient later than a new one does.
            torch.clear_autocast_cache()
            result = loss_fn(micro_batch, *received)
            if not self._has_warned and index is not None and micro_batch is batch[0]:
                self._warn_of_outsiders(result, step)
            return result

        passes = batch._even_passes() if step.units else batch._passes()
        with step, streams.borrowed():
            try:
                with collectives.guarded() if batch._in_turn else contextlib.nullcontext():
                    if self._stage is None:
                        for index, micro_batch in passes:
                            step.add(index, forward(index, micro_batch))
                    else:
                        pipeline.run(self._stage, self._schedule, step, passes, forward)
            except Exception as error:
                if not step.layout.is_shared_out:  # The other ranks are waiting there, unless they wait for this one.
                    step.survey(error)
                raise
            loss = step.finish()
            if step.layout.tensor_mesh is not None and passes:
                _compare_tensor_ranks(loss, step.layout.tensor_mesh.get_group())
            return loss

    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """Scale the model's gradients down to this 2-norm if theirs is greater, and return theirs.

        The bits do not depend on how the ranks share out the model. If they do share it, every rank must call it.
        """
        if not float(max_norm) >= 0:
            raise ValueError(f"max_norm must be at least 0, but is {max_norm}")
        layout, ranks = Layout(self._model, self._stage), 0
        if layout.is_shared_out:
            meet("clip_grad_norm_")
            ranks = world()[1] // len(layout.stage_ranks)
        gradients = [each.grad for each in self._model.parameters() if each.grad is not None]
        dtype = torch.float64 if any(each.dtype == torch.float64 for each in gradients) else torch.float32
        device = gradients[0].device if gradients else "cpu"
        return torch.tensor(clipping.clip(gradients, float(max_norm), ranks), dtype=dtype, device=device)

    def _begin(self, batch: GlobalBatch, use: int = 0, scaler: Any = None) -> Step:
        layout = Layout(self._model, self._stage)
        layout.insist_on_fit(batch)
        if scaler is not None and scaler.is_enabled() and (layout.tensor_mesh or layout.stage):
            raise TypeError(
                "a GradScaler would skip a step on some ranks only under tensor or pipeline parallelism; use bfloat16"
            )
        if layout.is_shared_out and not self._calls and not saving.conditions()["portable"]:
            message = (
                "samebits.DataParallel: with PyTorch's own kernels, rounding and random numbers depend on how the "
                "ranks share out the model; train under samebits.portable()"
            )
            warnings.warn(message, ReproducibilityWarning, stacklevel=3)
        step = Step(layout, batch, scaler, is_first=not self._calls)
        if world()[1] > 1:
            self._compare_ranks((*batch._name, batch.size, batch._micro_batch_size, use), step, batch)
        self._calls += 1
        return step

    def _compare_ranks(self, name: tuple[int, ...], step: Step, batch: GlobalBatch) -> None:
        groups = step.layout.replicas(batch) if self._calls % self._check_every == 0 else []
        everywhere = [tuple(digests.values()) for group, digests in groups if group is None]
        call = "backward" if torch.is_grad_enabled() else "backward under no_grad"
        is_same = meet(call, (name, step.slots if self._stage is None else 0, everywhere))
        if not is_same and (ranks := replicas.odd_one_out(names := gathered(name))):
            words = "batch {2} of epoch {1} (seed {0}, {3} samples in micro-batches of {4})"
            at = "; ".join(f"rank {rank} is at {words.format(*names[rank])}" for rank in ranks)
            raise ReplicaMismatchError(f"the ranks must have equal loaders, and iterate them alike: {at}")
        situation = f"the replicas have drifted apart before batch {name[2]} of epoch {name[1]}"
        advice = (
            "every rank must change the model alike, and a forward pass must not change a parameter; "
            "if that is so, suspect that rank's threads or hardware"
        )
        if step.layout.tensor_mesh is not None:
            advice = f"a parameter that is applied to a sharded activation must be in the parallel plan, {advice}"
        for group, digests in groups if is_same else step.layout.replicas(batch):
            if not is_same or (group is not None and not all(are_same((digests,), group))):
                replicas.insist_on_same(digests, situation, advice, group)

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
        raise TypeError(f"samebits.DataParallel takes an nn.Module or a PipelineStage, not a {type(model).__name__}")
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            raise TypeError(f"samebits.DataParallel takes the place of {type(module).__name__}; pass the plain model")
        if isinstance(module, torch.nn.SyncBatchNorm):
            raise TypeError(f"{name} is a SyncBatchNorm, whose statistics depend on the ranks; use BatchNorm")
    for name, parameter in model.named_parameters():
        if torch.nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ValueError(f"{name} has no values yet; initialise the model first, alike on every rank")


def _compare_tensor_ranks(loss: torch.Tensor, group: Any) -> None:
    has_same_loss, has_same_draws = are_same((loss.item(), streams.states()[-1]), group)
    if not has_same_loss:
        raise ReplicaMismatchError(
            "the ranks of tensor parallelism have different losses; each must compute the loss of the whole "
            "micro-batch, from replicated logits or from a DTensor"
        )
    if not has_same_draws:
        raise ReplicaMismatchError(
            "the ranks of tensor parallelism have drawn different random numbers; each must make the same draws, "
            "which dropout does not on an empty shard"
        )
