"""Runs a batch through a pipeline, in the order of one of PyTorch's schedules.

The schedule drives a stage of ours in place of PyTorch's, which has fixed shapes and adds gradients up as they come.
Each message has a header. It carries the shapes and the global generators, so that a stage draws on from where its
neighbour stopped, as one process does. On the way back it carries the loss too, which every stage then adds up alike.
"""

from __future__ import annotations

import pickle
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from samebits.errors import ReproducibilityWarning
from samebits.listing import listed
from samebits.runtime.pieces import Split, mark, splits
from samebits.torch_internals.distributed import DrivenStage, gradient_of, is_sharded, local, placed
from samebits.training import replicas, shards, streams
from samebits.training.ranks import gathered
from samebits.training.step import Step, understood

_HEADER_BYTES = 1 << 15


def checked(model: Any, schedule: type | None) -> tuple[Any, Any]:
    """The stage and the class of the schedule, or None twice for a model that is no stage."""
    pipelining: Any = sys.modules.get("torch.distributed.pipelining")
    if pipelining is None or not isinstance(model, pipelining.PipelineStage):
        if schedule is not None:
            raise TypeError(f"a schedule needs a PipelineStage, but the model is a {type(model).__name__}")
        return None, None
    if schedule not in (None, pipelining.ScheduleGPipe, pipelining.Schedule1F1B):
        raise TypeError(f"schedule must be one of the classes ScheduleGPipe and Schedule1F1B, but is {schedule!r}")
    if (model.stage_index, model.num_stages) != (model.group_rank, model.group_size):
        raise ValueError(
            f"rank {model.group_rank} of the {model.group_size} in the pipeline's group has stage {model.stage_index} "
            f"of {model.num_stages}; each rank must have the one stage of its own number"
        )
    return model, schedule or pipelining.Schedule1F1B


def look_over_stages(stage: Any) -> None:
    """Each parameter must belong to one stage. All ranks call it."""
    model, digests = stage.submod, replicas.digests(stage.submod)
    own = {name: digests.get(name) for name, _ in model.named_parameters()}
    stages = gathered(own, stage.group)
    if twice := [name for name, count in Counter(name for each in stages for name in each).items() if count > 1]:
        raise ValueError(
            f"several stages have {listed(twice, 1)}; a parameter must belong to one stage, and keep the name that it "
            "has in the whole model"
        )
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.Embedding) and (digest := own.get(name := f"{path}.weight".lstrip("."))):
            for other in (x for each in stages for x in each if each[x] == digest and x not in own):
                message = (
                    f"samebits.DataParallel: {name} and {other} are equal, and lie on different stages; if the whole "
                    "model ties them, the pipeline trains another model, since each now gets only its own gradient"
                )
                warnings.warn(message, ReproducibilityWarning, stacklevel=3)


def run(
    stage: Any, schedule: Any, step: Step, passes: list[tuple[int | None, Any]], forward: Callable[..., Any]
) -> None:
    """`forward` takes a pass, the tensors from the stage before, and the `states` in which that left the generators."""
    from torch.distributed.pipelining import ScheduleGPipe

    if passes:
        schedule = ScheduleGPipe if len(passes) < stage.num_stages else schedule  # 1F1B takes no fewer.
        own = _Stage(stage, step, passes, forward)
        with torch.enable_grad():  # The schedule insists. Its losses and targets only keep it going.
            schedule(own, len(passes), loss_fn=lambda *_: None).step(
                target=torch.arange(len(passes)), return_outputs=False
            )
        for _, work in own.headers:
            work.wait()


@dataclass
class _Pass:
    """A micro-batch that is under way."""

    buffers: list[torch.Tensor]
    #: What has come from the stage before, and what this one's loss function has made of it.
    header: Any = None
    inputs: list[Any] = field(default_factory=list)
    result: Any = None
    states: Any = None
    #: A header and gradients: first those that come from the next stage, and then those for the one before.
    returning: list[torch.Tensor] = field(default_factory=list)


class _Stage(DrivenStage):
    def __init__(
        self, stage: Any, step: Step, passes: list[tuple[int | None, Any]], forward: Callable[..., Any]
    ) -> None:
        super().__init__(stage)
        self._step, self._passes, self._forward, self._is_training = step, passes, forward, torch.is_grad_enabled()
        self._open: dict[int, _Pass] = {}
        #: Those that may still be on their way, each with the work that sends it.
        self.headers: list[tuple[torch.Tensor, Any]] = []

    def _ops(self, op: Any, tensors: list[Any], direction: int) -> list[dist.P2POp]:
        peer = self.stage_index + direction
        return [dist.P2POp(op, local(each).detach(), group=self.group, group_peer=peer) for each in tensors]

    def _packed(self, header: Any = None) -> torch.Tensor:
        data = pickle.dumps(header)
        if len(data) > _HEADER_BYTES:
            raise ValueError("a stage returns too many tensors for the next; stack them")
        return torch.frombuffer(bytearray(data.ljust(_HEADER_BYTES)), dtype=torch.uint8).to(self.device)

    def get_fwd_recv_ops(self, number: int) -> list[dist.P2POp]:
        self._open[number] = own = _Pass(self._step.buffers.copies())
        if self.is_first:
            return []
        dist.recv(header := self._packed(), group=self.group, group_src=self.stage_index - 1)
        own.states, own.header = _unpacked(header)
        own.inputs = [torch.empty(shape, dtype=dtype, device=self.device) for shape, dtype, *_ in own.header]
        return self._ops(dist.irecv, own.inputs, -1)

    def forward_one_chunk(self, number: int, *_: Any, **__: Any) -> None:
        own = self._open[number]
        for at, (_, _, needs_gradient, layout) in enumerate(own.header or ()):
            if isinstance(layout, Split):
                mark(own.inputs[at], layout)
            elif layout is not None:
                own.inputs[at] = placed(own.inputs[at], self._step.layout.tensor_mesh, *layout)
            own.inputs[at].requires_grad_(needs_gradient)
        with torch.set_grad_enabled(self._is_training), self._step.buffers.standing_in(own.buffers):
            copies = (each.clone() for each in own.inputs)  # A leaf must not be changed in place.
            own.result = self._forward(*self._passes[number], *copies, states=own.states)
            if not self.is_last:
                own.result = _outputs(own.result, self.stage_index)
        own.states = streams.states(self._step.device)

    def get_fwd_send_ops(self, number: int) -> list[dist.P2POp]:
        if self.is_last:
            return []
        own = self._open[number]
        forms = [
            (local(x).shape, x.dtype, x.requires_grad, (x.placements, x.shape) if is_sharded(x) else splits.get(x))
            for x in own.result
        ]
        # The schedule may hold the tensors back, and the next stage cannot ask for them before it has their shapes.
        header = self._packed((own.states, forms))
        self.headers.append((header, dist.isend(header, group=self.group, group_dst=self.stage_index + 1)))
        return self._ops(dist.isend, [local(each).contiguous() for each in own.result], 1)

    def get_bwd_recv_ops(self, number: int) -> list[dist.P2POp]:
        if self.is_last:
            return []
        own = self._open[number]
        own.returning = [self._packed(), *(local(x).new_empty(local(x).shape) for x in own.result if x.requires_grad)]
        return self._ops(dist.irecv, own.returning, 1)

    def backward_one_chunk(self, number: int, **_: Any) -> None:
        own, step, roots = self._open[number], self._step, None
        with torch.set_grad_enabled(self._is_training), step.buffers.standing_in(own.buffers):
            if self.is_last:
                loss, count = understood(own.result)
            else:
                own.states, value, count, step.may_overflow, arrived = _unpacked(own.returning[0])
                loss, outputs = torch.tensor(value, dtype=torch.float64), [x for x in own.result if x.requires_grad]
                pairs = [pair for *pair, has in zip(outputs, own.returning[1:], arrived, strict=True) if has]
                if pairs:
                    roots = [x for x, _ in pairs], [shards.like(x, gradient) for x, gradient in pairs]
            streams.set_states(own.states, step.device)
            step.add(self._passes[number][0], loss if count is None else (loss, count), roots)
        inputs = [each for each in own.inputs if each.requires_grad]
        header = (
            streams.states(step.device),
            loss.item(),
            count,
            step.may_overflow,
            [x.grad is not None for x in inputs],
        )
        with torch.no_grad():
            gradients = [local(x) if x.grad is None else gradient_of(x).contiguous() for x in inputs]
        own.returning = [self._packed(header), *gradients]

    def get_bwd_send_ops(self, number: int) -> list[dist.P2POp]:
        own = self._open.pop(number)
        return [] if self.is_first else self._ops(dist.isend, own.returning, -1)


def _unpacked(header: torch.Tensor) -> Any:
    return pickle.loads(header.cpu().numpy().tobytes())


def _outputs(result: Any, index: int) -> list[torch.Tensor]:
    """Each gets a node of its own, as the use in the next stage would have in one process."""
    outputs = list(result) if isinstance(result, tuple | list) else [result]
    for each in outputs:
        if not isinstance(each, torch.Tensor):
            raise TypeError(
                f"on stage {index} the loss function must return tensors for the next, not a {type(each).__name__}"
            )
    return [each.view_as(each) for each in outputs]
