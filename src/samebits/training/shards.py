"""Adds up the gradients of a model that `fully_shard` has sharded, in the order of the tree.

FSDP2 gathers the weights as usual, and we take the place of its reduce-scatter. The ranks take the micro-batches in
turn, so those of one pass are neighbours in the tree. An all-to-all brings each rank its slice of each one's gradient.
So a rank holds the open nodes of one tree over its slice, and never a whole gradient beyond that of the current layer.
Under hybrid sharding the replicas of a shard each add up a part of it, and gather the parts at the end of the batch.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from samebits.errors import ReplicaMismatchError
from samebits.torch_internals.distributed import FsdpUnit, is_sharded, local, placed
from samebits.training import tree
from samebits.training.batches import GlobalBatch
from samebits.training.buffers import widened
from samebits.training.exchange import Partial
from samebits.training.ranks import are_same, gathered


def like(parameter: Any, values: torch.Tensor) -> torch.Tensor:
    """The tensor that is sharded as the parameter is, and of which this rank holds these values."""
    if not is_sharded(parameter):
        return values
    return placed(values, parameter.device_mesh, parameter.placements, parameter.shape)  # type: ignore[no-any-return]


class _Unit:
    """The parameters that FSDP2 gathers together, and the sum so far of this rank's slice of their gradients."""

    def __init__(self, unit: FsdpUnit, slots: dict[int, int], batch: GlobalBatch) -> None:
        self.unit, self._mesh = unit, unit.mesh()
        self._count, self._ranks, self._group = batch.micro_batches, batch._world[1], batch._group
        self._layouts = {slots[id(x)]: each for x, each in zip(unit.parameters(), unit.layouts(), strict=True)}
        self._parameters: dict[int, Any] = {slots[id(x)]: x for x in unit.parameters() if x.requires_grad}
        self._sums = tree.Sums(self._count, torch.Tensor.add_)
        self.passes: set[int] = set()

    @functools.cached_property
    def _owners(self) -> torch.Tensor:
        """The ranks, with a row for each shard and a column for each replica."""
        ranks: torch.Tensor = self._mesh.mesh.cpu().reshape(-1, self._mesh.shape[-1])
        return ranks.sort(0).values.T

    def _widths(self) -> list[int]:
        """The elements of each parameter in a shard, padded as FSDP2 pads them, and then the shard's own padding."""
        shards, replicas = self._owners.shape
        layouts = (self._layouts[slot] for slot in self._parameters)
        widths = [-(-shape[dim] // shards) * (shape.numel() // max(1, shape[dim])) for dim, shape in layouts]
        return [*widths, -sum(widths) % replicas]

    def add(self, number: int, gradients: Partial, factor: float) -> None:
        """Exchange those of this pass. It takes the tensors out of `gradients`, so that their memory is freed."""
        self.passes.add(number)
        ranks, widths, first = self._ranks, self._widths(), next(iter(gradients.values()))
        # Adding minus zero changes no bit of any number, so it stands for a gradient that this rank lacks.
        sent = first.new_full((len(self._owners), sum(widths)), -0.0, dtype=widened(first.dtype))
        del first
        for slot, columns in zip(self._parameters, sent.split(widths, 1), strict=False):
            if slot in gradients and columns.numel():
                flat = gradients.pop(slot).movedim(self._layouts[slot][0], 0).reshape(-1)
                for row, piece in zip(columns, flat.split(columns.size(1)), strict=False):
                    row[: len(piece)].copy_(piece)
        sent = (sent if factor == 1 else sent.mul_(factor)).view(ranks, -1)
        if (owners := self._owners.flatten().tolist()) != sorted(owners):
            sent = sent[[owners.index(rank) for rank in sorted(owners)]]
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=self._group)
        for index, row in zip(range(number * ranks, self._count), received, strict=False):
            self._sums.push((index, index + 1), row)
        # A row would keep all that was received alive.
        self._sums.values = [x.clone() if x.untyped_storage().nbytes() > x.nbytes else x for x in self._sums.values]

    def total(self) -> Iterator[tuple[int, torch.Tensor]]:
        """By slot, this rank's shard of the sum."""
        if len(self.passes) != -(-self._count // self._ranks):
            name = self.unit.name
            raise RuntimeError(f"the sharded module {name} has gradients in some micro-batches of a batch, but not all")
        [flat], replicas = self._sums.values, self._owners.size(1)
        if replicas > 1:
            part, flat = flat, flat.new_empty(replicas * len(flat))
            dist.all_gather(list(flat.view(replicas, -1)), part, group=self._mesh.get_group(0))
        for (slot, parameter), values in zip(self._parameters.items(), flat.split(self._widths()), strict=False):
            dim = self._layouts[slot][0]
            form = local(parameter).movedim(dim, 0)
            yield slot, values[: form.numel()].view(form.shape).movedim(0, dim).contiguous().to(form.device)


class Shards:
    """Of one batch. A model that is not under `fully_shard` has none."""

    def __init__(self, units: list[FsdpUnit], parameters: dict[int, Any], batch: GlobalBatch) -> None:
        self._slots = {id(each): slot for slot, each in parameters.items()}
        self._units = [_Unit(each, self._slots, batch) for each in units]
        self.slots = {self._slots[id(each)] for unit in units for each in unit.parameters()}
        self._passes = 0
        #: The slots for which one of this rank's micro-batches has had a gradient.
        self.used: set[int] = set()
        self._group, self._is_wary = batch._group, False
        self._calls: list[str] = []
        self._hooks: list[Any] = []

    def watch_calls(self, *, is_wary: bool) -> None:
        """Ranks that run different modules gather each other's weights, or wait for ever.

        The calls are compared at the end of the batch. To be wary is to do so before each, which makes the ranks wait.
        """
        self._is_wary = is_wary
        for unit in (each.unit for each in self._units):
            note = functools.partial(self.note_call, f"the module {unit.name}")
            self._hooks.append(unit.module.register_forward_pre_hook(note, prepend=True))

    def stop_watching(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def note_call(self, what: str, *_: object) -> None:
        if self._units:
            self._calls.append(what)
            if self._is_wary:
                self._compare_calls()

    def _compare_calls(self) -> None:
        calls, self._calls = self._calls, []
        if not all(are_same((calls,), self._group)):
            rows = itertools.zip_longest(*gathered(calls, self._group), fillvalue="the end of the batch")
            first, second, *_ = next(sorted(set(row)) for row in rows if len(set(row)) > 1)
            raise ReplicaMismatchError(
                f"one rank came to {first} where another came to {second}; under fully_shard every micro-batch must "
                "run the same sharded modules, so shard those that the data chooses between together, as one"
            )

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
        if self._units:
            self._compare_calls()
        return {slot: values for each in self._units if each.passes for slot, values in each.total()}
