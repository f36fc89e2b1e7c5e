"""The private APIs of DTensor, FSDP2, the pipeline schedules and the collectives."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

#: It takes an op on DTensors, its arguments and its keywords.
Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

#: The module of `loss_parallel`, and the functions with which that installs and removes its handlers.
LOSS_PARALLEL = "torch.distributed.tensor.parallel.loss", ("_enable_custom_loss_ops", "_disable_custom_loss_ops")
#: What `torch.distributed.tensor.rand` and its like call.
DTENSOR_FACTORY = "torch.distributed.tensor._api", "_dtensor_init_helper"
#: Every collective that reduces comes down to one of these. Each has the position of its `ReduceOp`.
REDUCING_COLLECTIVES = {
    "c10d::allreduce_": 2,
    "c10d::allreduce_coalesced_": 2,
    "c10d::reduce_": 2,
    "c10d::reduce_scatter_": 3,
    "c10d::_reduce_scatter_base_": 3,
    "c10d::reduce_scatter_tensor_coalesced_": 3,
}
#: The nodes of autograd that only lay a gradient out anew, and the one with which FSDP2 marks a module's inputs.
LAYOUT_NODES = ("_FromTorchTensorBackward", "_ToTorchTensorBackward", "RedistributeBackward")
FSDP_NODE = "RegisterPostBackwardFunctionBackward"
#: What activation checkpointing and `torch.compile` put into the names of parameters.
WRAPPERS = r"(_checkpoint_wrapped_module|_orig_mod)\."


def is_sharded(tensor: Any) -> bool:
    """Whether it is a DTensor."""
    return hasattr(tensor, "placements")


def local(tensor: Any) -> Any:
    """What this rank holds of a DTensor, out of autograd's sight. Anything else stays as it is."""
    own = tensor._local_tensor if is_sharded(tensor) else tensor
    return own.wait() if type(own).__name__ == "AsyncCollectiveTensor" else own


def placed(own: torch.Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Any:
    """The DTensor of this shape of which this rank holds `own`. Its dimensions lie in memory as those of `own` do."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    strides, step = [0] * len(shape), 1
    order = range(len(shape)) if own.is_contiguous() else sorted(range(len(shape)), key=lambda dim: -own.stride()[dim])
    for dim in reversed(order):
        strides[dim], step = step, step * max(1, shape[dim])
    spec = DTensorSpec(mesh, tuple(placements), TensorMeta(torch.Size(shape), tuple(strides), own.dtype))
    return DTensor(own, spec, requires_grad=False)


def gradient_of(parameter: Any) -> Any:
    """What this rank holds of its gradient, once that is laid out as the parameter is."""
    gradient = parameter.grad
    if is_sharded(gradient) and not is_sharded(parameter):
        return gradient.full_tensor()
    return local(gradient.redistribute(placements=parameter.placements) if is_sharded(gradient) else gradient)


def corner_of(tensor: Any) -> tuple[int, ...]:
    """Where this rank's shard of a DTensor begins in the whole."""
    return tuple(tensor.__create_chunk_list__()[0].offsets)


def local_shards(tensor: Any, name: str) -> Iterator[tuple[tuple[int, ...], torch.Tensor]]:
    """The parts of a DTensor that this rank holds, each with its offsets in the whole."""
    from torch.distributed.checkpoint.metadata import MetadataIndex

    for number, chunk in enumerate(tensor.__create_chunk_list__()):
        yield tuple(chunk.offsets), tensor.__get_tensor_shard__(MetadataIndex(name, chunk.offsets, number))


def _handlers() -> dict[Any, Handler]:
    from torch.distributed.tensor import DTensor

    return DTensor._op_dispatcher._custom_op_handlers  # type: ignore[return-value]


@contextlib.contextmanager
def handled(handlers: Mapping[Any, Handler]) -> Iterator[None]:
    """Inside, DTensor leaves these ops to these handlers."""
    table = _handlers()
    earlier = {op: table[op] for op in handlers if op in table}
    table.update(handlers)
    try:
        yield
    finally:
        for op in handlers:
            table.pop(op, None)
        table.update(earlier)


def unhandled(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """For a handler: what DTensor would have done without it."""
    handler = (table := _handlers()).pop(op)
    try:
        return op(*args, **kwargs)
    finally:
        table[op] = handler


def group_of(mesh: Any) -> Any:
    """The process group of all the ranks of a mesh, or None for the default one."""
    if mesh.size() == torch.distributed.get_world_size():
        return None
    return (mesh if mesh.ndim == 1 else mesh._flatten()).get_group()


def has_no_order(reduction: Any) -> bool:
    """Whether the `ReduceOp` that a collective's kernel gets is a maximum or a minimum."""
    ops: Any = torch.distributed.ReduceOp
    return reduction.op() in (int(ops.MAX), int(ops.MIN))


class FsdpUnit:
    """The parameters that `fully_shard` gathers and reduces together."""

    def __init__(self, name: str, module: torch.nn.Module, group: Any) -> None:
        self.name, self.module, self._group = name, module, group

    def parameters(self) -> list[Any]:
        """As DTensors."""
        return [each.sharded_param for each in self._group.fsdp_params]

    def mesh(self) -> Any:
        """The one that `fully_shard` was given."""
        return self._group.mesh_info.mesh

    def layouts(self) -> list[tuple[int, torch.Size]]:
        """For each parameter, the dimension that FSDP2 shards, and the shape of what it gathers."""
        return [(each.fsdp_placement.dim, each._orig_size) for each in self._group.fsdp_params]

    def inner_meshes(self) -> list[Any]:
        """For each parameter, the mesh over which what FSDP2 gathers is still sharded, or None."""
        specs = (vars(x).get("_unsharded_dtensor_spec", vars(x).get("_tp_spec")) for x in self._group.fsdp_params)
        return [each and each.mesh for each in specs]

    def gathered(self) -> list[Any]:
        """For each, the whole parameter that autograd sees. None before the first forward pass."""
        return [getattr(each, "_unsharded_param", None) for each in self._group.fsdp_params]

    def take_gradients(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each parameter that has a whole gradient, with that. FSDP2 is left with none to reduce."""
        taken = []
        for parameter, whole in zip(self.parameters(), self.gathered(), strict=True):
            if whole is not None and whole.grad is not None:
                taken.append((parameter, gradient_of(whole)))
                whole.grad = None
        return taken

    @contextlib.contextmanager
    def handing_gradients_to(self, use: Callable[[list[tuple[torch.Tensor, torch.Tensor]]], None]) -> Iterator[None]:
        """Inside, `use` gets them where FSDP2 would reduce them."""
        original = self._group.post_backward

        def post_backward(*args: Any) -> None:
            taken = self.take_gradients()
            original(*args)
            use(taken)

        self._group.post_backward = post_backward
        try:
            yield
        finally:
            del self._group.post_backward


def fsdp_units(model: torch.nn.Module) -> list[FsdpUnit]:
    """Those of the model, which afterwards has its sharded parameters even if a forward pass has left them gathered."""
    units: dict[int, FsdpUnit] = {}
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for name, module in model.named_modules() if fsdp else ():
        if fsdp and isinstance(module, fsdp.FSDPModule):
            module.reshard()
            state = module._get_fsdp_state()
            groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            for group in filter(None, groups):
                units.setdefault(id(group), FsdpUnit(repr(name), module, group))
    return list(units.values())


class DrivenStage:
    """What `ScheduleGPipe` and `Schedule1F1B` ask of a stage, beyond running and passing on its micro-batches."""

    stage_index: int
    is_first: bool
    is_last: bool
    device: torch.device
    group: Any

    def __init__(self, stage: Any) -> None:
        for name in ("stage_index", "num_stages", "is_first", "is_last", "device", "group", "group_size"):
            setattr(self, name, getattr(stage, name))

    def _get_init_p2p_neighbors_ops(self) -> list[Any]:
        return []

    def _nothing(self, *_: Any, **__: Any) -> None:
        """The shapes come with each micro-batch, and the gradients are taken after each."""

    _prepare_forward_infra = _prepare_backward_infra = clear_runtime_states = perform_reduce_grad = _nothing
