"""Adds up the gradients of a model that `fully_shard` has sharded, in the order of the tree.

FSDP2 gathers the weights as usual, and we take the place of its reduce-scatter. The ranks take the micro-batches in
turn, so those of one pass are neighbours in the tree. An all-to-all brings each rank its slice of each one's gradient.
So a rank holds the open nodes of one tree over its slice, and never a whole gradient beyond that of the current layer.
Under hybrid sharding the replicas of a shard each add up a part of it, and gather the parts at the end of the batch.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from samebits import torch_internals as internals
from samebits.training import tree
from samebits.training.buffers import widened
from samebits.training.exchange import Partial
from samebits.training.ranks import world


def is_sharded(tensor: Any) -> bool:
    """Whether it is a DTensor."""
    return hasattr(tensor, "placements")


def local(tensor: Any) -> torch.Tensor:
    """What this rank holds of it."""
    return tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[no-any-return]


def like(parameter: Any, values: torch.Tensor) -> torch.Tensor:
    """The tensor that is sharded as the parameter is, and of which this rank holds these values."""
    if not is_sharded(parameter):
        return values
    from torch.distributed.tensor import DTensor

    mesh, placements = parameter.device_mesh, parameter.placements
    return DTensor.from_local(values, mesh, placements, shape=parameter.shape, stride=parameter.stride())


def refuse_other_layouts(model: torch.nn.Module) -> None:
    """Only `fully_shard` over all ranks adds no floats of its own."""
    managed = {id(each) for unit in internals.fsdp_units(model) for each in unit.parameters()}
    parameters: dict[str, Any] = {name: each for name, each in model.named_parameters() if is_sharded(each)}
    for name, parameter in parameters.items():
        *replicas, last = parameter.placements
        if id(parameter) not in managed or not last.is_shard() or not all(each.is_replicate() for each in replicas):
            raise TypeError(
                f"{name} is placed as {parameter.placements}, and not by fully_shard alone; tensor and expert "
                "parallelism add in orders of their own, so samebits.DataParallel cannot make them exact"
            )
        if parameter.device_mesh.size() != world()[1]:
            raise TypeError(
                f"{name} is sharded over {parameter.device_mesh.size()} of {world()[1]} ranks; samebits.DataParallel "
                "cannot make pipeline, tensor, expert or context parallelism beside fully_shard exact"
            )


class _Unit:
    """The parameters that FSDP2 gathers together, and the sum so far of this rank's slice of their gradients."""

    def __init__(self, unit: internals.FsdpUnit, slots: dict[int, int], count: int) -> None:
        self.unit, self._count = unit, count
        self._parameters: dict[int, Any] = {slots[id(x)]: x for x in unit.parameters() if x.requires_grad}
        self._sums = tree.Sums(count, torch.Tensor.add_)
        self.passes: set[int] = set()

    @functools.cached_property
    def _mesh(self) -> Any:
        return next(iter(self._parameters.values())).device_mesh

    @functools.cached_property
    def _owners(self) -> torch.Tensor:
        """The ranks, with a row for each shard and a column for each replica."""
        ranks: torch.Tensor = self._mesh.mesh.cpu().reshape(-1, self._mesh.shape[-1])
        return ranks.sort(0).values.T

    def _widths(self) -> list[int]:
        """The elements of each parameter in a shard, padded as FSDP2 pads them, and then the shard's own padding."""
        shards, replicas = self._owners.shape
        rows = {slot: each.size(each.placements[-1].dim) for slot, each in self._parameters.items()}
        widths = [-(-rows[slot] // shards) * (x.numel() // max(1, rows[slot])) for slot, x in self._parameters.items()]
        return [*widths, -sum(widths) % replicas]

    def add(self, number: int, gradients: Partial, factor: float) -> None:
        """Exchange those of this pass. It takes the tensors out of `gradients`, so that their memory is freed."""
        self.passes.add(number)
        ranks, widths, first = world()[1], self._widths(), next(iter(gradients.values()))
        # Adding minus zero changes no bit of any number, so it stands for a gradient that this rank lacks.
        sent = first.new_full((len(self._owners), sum(widths)), -0.0, dtype=widened(first.dtype))
        del first
        for (slot, parameter), columns in zip(self._parameters.items(), sent.split(widths, 1), strict=False):
            if slot in gradients and parameter.numel():
                flat = gradients.pop(slot).movedim(parameter.placements[-1].dim, 0).reshape(-1)
                for row, piece in zip(columns, flat.split(columns.size(1)), strict=False):
                    row[: len(piece)].copy_(piece)
        sent = (sent if factor == 1 else sent.mul_(factor)).view(ranks, -1)
        if (owners := self._owners.flatten().tolist()) != sorted(owners):
            sent = sent[[owners.index(rank) for rank in range(ranks)]]
        dist.all_to_all_single(received := torch.empty_like(sent), sent)
        for index, row in zip(range(number * ranks, self._count), received, strict=False):
            self._sums.push((index, index + 1), row)
        # A row would keep all that was received alive.
        self._sums.values = [x.clone() if x.untyped_storage().nbytes() > x.nbytes else x for x in self._sums.values]

    def total(self) -> Iterator[tuple[int, torch.Tensor]]:
        """By slot, this rank's shard of the sum."""
        if len(self.passes) != -(-self._count // world()[1]):
            name = self.unit.name
            raise RuntimeError(f"the sharded module {name} has gradients in some micro-batches of a batch, but not all")
        [flat], replicas = self._sums.values, self._owners.size(1)
        if replicas > 1:
            part, flat = flat, flat.new_empty(replicas * len(flat))
            dist.all_gather(list(flat.view(replicas, -1)), part, group=self._mesh.get_group(0))
        for (slot, parameter), values in zip(self._parameters.items(), flat.split(self._widths()), strict=False):
            dim = parameter.placements[-1].dim
            form = local(parameter).movedim(dim, 0)
            yield slot, values[: form.numel()].view(form.shape).movedim(0, dim).contiguous().to(form.device)


class Shards:
    """Of one batch of `count` micro-batches. A model without sharded parameters has none."""

    def __init__(self, units: list[internals.FsdpUnit], parameters: dict[int, Any], count: int) -> None:
        self._slots = {id(each): slot for slot, each in parameters.items()}
        self._units = [_Unit(each, self._slots, count) for each in units]
        self._passes = 0
        #: The slots for which one of this rank's micro-batches has had a gradient.
        self.used: set[int] = set()

    @contextlib.contextmanager
    def backward_pass(self, factor: float, *, counts: bool) -> Iterator[None]:
        """Every rank makes as many. One that only keeps the others company does not count."""

        @torch.no_grad()
        def add(unit: _Unit, taken: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
            gradients = {self._slots[id(parameter)]: gradient for parameter, gradient in taken}
            taken.clear()
            if gradients and self._passes in unit.passes:
                raise RuntimeError(
                    f"the sharded module {unit.unit.name} gets gradients twice in one micro-batch; "
                    "checkpoint with use_reentrant=False, and call no backward in the loss function"
                )
            if gradients:
                self.used.update(gradients if counts else ())
                unit.add(self._passes, gradients, factor)

        with contextlib.ExitStack() as stack:
            for each in self._units:
                stack.enter_context(each.unit.handing_gradients_to(functools.partial(add, each)))
            yield
        for each in self._units:
            add(each, each.unit.take_gradients())
        self._passes += 1

    def total(self) -> Partial:
        """This rank's shards of the sums."""
        return {slot: values for each in self._units if each.passes for slot, values in each.total()}
