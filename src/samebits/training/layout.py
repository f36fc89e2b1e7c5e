"""How the ranks share out a model: by `fully_shard`, by tensor parallelism, and as the stages of a pipeline."""

from __future__ import annotations

from typing import Any

import torch

from samebits.torch_internals.distributed import fsdp_units, is_sharded
from samebits.training import replicas
from samebits.training.batches import GlobalBatch
from samebits.training.ranks import members, world

_REFUSAL = "samebits.DataParallel cannot make expert or context parallelism exact"


class Layout:
    """Raises TypeError for a model that is sharded in some other way."""

    def __init__(self, model: torch.nn.Module, stage: Any) -> None:
        self.model, self.stage, self.units = model, stage, fsdp_units(model)
        #: By the id of each parameter under `fully_shard`, the mesh that shards it further, or None.
        self._inner = {
            id(x): mesh for unit in self.units for x, mesh in zip(unit.parameters(), unit.inner_meshes(), strict=True)
        }
        self.tensor_mesh: Any = None
        self._split: set[int] = set()
        parameters: dict[str, Any] = {name: each for name, each in model.named_parameters() if is_sharded(each)}
        for name, parameter in parameters.items():
            if (mesh := self._inner.get(id(parameter), parameter.device_mesh)) is None:
                continue
            placement = parameter.placements[-1]
            if mesh.ndim > 1 or placement.is_partial() or (self.tensor_mesh is not None and mesh != self.tensor_mesh):
                raise TypeError(
                    f"{name} is placed as {parameter.placements} on {parameter.device_mesh}, and tensor parallelism "
                    f"takes one mesh of one dimension; {_REFUSAL}"
                )
            self.tensor_mesh = mesh
            self._split.update([] if placement.is_replicate() else [id(parameter)])
        self.stage_ranks = [world()[0]] if stage is None else members(stage.group)
        self.is_shared_out = bool(self.units) or self.tensor_mesh is not None or stage is not None

    def insist_on_fit(self, batch: GlobalBatch) -> None:
        """Every rank must have its own combination of micro-batches, shards and stage."""
        if self.is_shared_out and not batch._in_turn:
            raise TypeError(
                "the ranks share out the model, so give samebits.DataLoader the mesh of those that share out a batch: "
                "the one that fully_shard was given, or else the dimension for data, even if its size is 1"
            )
        if not batch._in_turn:
            return
        data = members(batch._group)
        tensor = [world()[0]] if self.tensor_mesh is None else self.tensor_mesh.mesh.tolist()
        for unit in self.units:
            if (ranks := sorted(unit.mesh().mesh.flatten().tolist())) != data:
                raise ValueError(
                    f"the module {unit.name} is sharded over the ranks {ranks}, but the loader's mesh has {data}; "
                    f"they must be the same, since {_REFUSAL}"
                )
        groups = data, tensor, self.stage_ranks
        is_apart = len({rank for each in groups for rank in each}) == sum(map(len, groups)) - 2
        if not is_apart or len(data) * len(tensor) * len(self.stage_ranks) != world()[1]:
            raise ValueError(
                f"the loader's mesh has the ranks {data}, tensor parallelism {tensor} and the pipeline "
                f"{self.stage_ranks}; these must be separate dimensions of one mesh of all {world()[1]}, since "
                f"{_REFUSAL}"
            )

    def replicas(self, batch: GlobalBatch | None) -> list[tuple[Any, dict[str, str]]]:
        """Process groups, each with the digests that its ranks must agree in. Only a batch names that of the data."""
        found = []
        if self.tensor_mesh is not None:
            found.append((self.tensor_mesh.get_group(), replicas.digests(self.model, self._split)))
        if batch._world[1] > 1 if batch is not None else self.tensor_mesh is None and self.stage is None:
            found.append((batch._group if batch is not None else None, replicas.digests(self.model, self._inner)))
        return found
