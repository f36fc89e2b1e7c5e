"""Saves the stages of a pipeline as the one model and the one optimizer that they are parts of, and loads a part.

A module in the state is such a part if the ranks have it with different parameters, and none in common. An optimizer
numbers its parameters, and each stage from 0. So a checkpoint lists their names, by which any layout finds its own.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from samebits.errors import CheckpointError
from samebits.listing import listed
from samebits.torch_internals.distributed import WRAPPERS, fsdp_units
from samebits.training.ranks import are_same, from_first, gathered, world

T = TypeVar("T")
#: For each group of an optimizer, the names of its parameters. A module has one group.
Names = list[list[str]]


class Stages:
    """Every rank makes one, and makes the same calls of it, but for `narrow`."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state, self._own = state, _names_in(state)
        everyones = [self._own] if all(are_same((sorted(self._own.items()),))) else gathered(self._own)
        #: By the first rank that has it, each stage's names.
        self._stages = {rank: each for rank, each in enumerate(everyones) if everyones.index(each) == rank}
        self._split = [entry for entry in sorted(self._own) if self._is_split(entry)]

    def _is_split(self, entry: str) -> bool:
        parts = [stage.get(entry, []) for stage in self._stages.values()]
        names = [name for groups in parts for group in groups for name in group]
        return len(parts) > 1 and len(set(map(len, parts))) == 1 and len(set(names)) == len(names)

    def _whole(self, entry: str) -> Names:
        parts = [stage[entry] for stage in self._stages.values()] if entry in self._split else [self._own[entry]]
        return [[name for part in groups for name in part] for groups in zip(*parts, strict=True)]

    def _optimizers(self) -> list[str]:
        return [entry for entry in self._own if isinstance(self._state[entry], torch.optim.Optimizer)]

    def whole_names(self) -> dict[str, Names]:
        """Those of each optimizer, in the order in which the checkpoint numbers them."""
        return {entry: self._whole(entry) for entry in self._optimizers()}

    def renumbered(self) -> dict[str, Any]:
        """The state, with the parameters of each optimizer numbered over all stages."""
        split = (entry for entry in self._optimizers() if entry in self._split)
        return {**self._state, **{x: _Renumbered(self._state[x], self._own[x], self._whole(x)) for x in split}}

    def from_firsts(self, work: Callable[[], T]) -> list[T]:
        """What it gives on the first rank of each stage."""
        if not self._split:
            return [from_first(work)]
        results: list[Any] = gathered(work() if world()[0] in self._stages else None)
        return [results[rank] for rank in self._stages]

    def joined(self, nodes: dict[str, Any]) -> dict[str, Any]:
        """Of the encoded entries, those that are split, each as a whole."""
        stages = self.from_firsts(lambda: {entry: nodes[entry] for entry in self._split}) if self._split else []
        return {entry: _union([*(each[entry] for each in stages), nodes[entry]]) for entry in self._split}

    def claimed_keys(self) -> dict[str, tuple[set[str], set[str]]]:
        """For each module that is split, the keys of this stage's `state_dict`, and those of all stages."""
        own = {x: set(self._state[x].state_dict()) for x in self._split if x not in self._optimizers()}
        stages = self.from_firsts(lambda: own) if self._split else []
        return {entry: (keys, set().union(*(each[entry] for each in stages))) for entry, keys in own.items()}

    def narrow(self, claimed: dict[str, Any], nodes: dict[str, Any], saved: dict[str, Names]) -> dict[str, Any]:
        """Cut a checkpoint's encoded entries down to this stage. Returns each parameter by the path of its state."""
        for entry, (own, anyones) in claimed.items():
            if pairs := _pairs_of(nodes[entry]):
                if unknown := [key for key, _ in pairs if key not in anyones]:
                    raise CheckpointError(f"no stage of {entry!r} has {listed(unknown, 1)}, which the checkpoint has")
                pairs[:] = [pair for pair in pairs if pair[0] in own]
        parameters: dict[str, Any] = {}
        for entry in self._optimizers():
            is_known = list(map(set, saved.get(entry, ()))) == list(map(set, self._whole(entry)))
            if is_known and saved[entry] != self._own[entry]:
                numbers = _pick(nodes[entry], saved[entry], self._own[entry])
                live = (each for group in self._state[entry].param_groups for each in group["params"])
                parameters |= {f"{entry}.state.{number}": x for number, x in zip(numbers, live, strict=True)}
            elif entry in self._split and not is_known and len(claimed) and self._is_whole(nodes[entry], entry):
                raise CheckpointError(
                    f"the checkpoint does not name the parameters of {entry!r} as the stages do, so they cannot share "
                    "it out; load it into the whole model, with that model in the state, and save it again"
                )
        return parameters

    def _is_whole(self, node: Any, entry: str) -> bool:
        groups = dict(_pairs_of(node)).get("param_groups", ())
        return [len(dict(group["of"])["params"]) for group in groups] != list(map(len, self._own[entry]))


def _names_in(state: Mapping[str, Any]) -> dict[str, Names]:
    """Of the modules, and of the optimizers that have only parameters of those."""
    names: dict[int, str] = {}
    found = {}
    for entry, module in state.items():
        if isinstance(module, torch.nn.Module):
            fsdp_units(module)  # It may have been left gathered.
            own = {id(x): f"{entry}.{re.sub(WRAPPERS, '', name)}" for name, x in module.named_parameters()}
            names, found[entry] = own | names, [list(own.values())]
    for entry, optimizer in state.items():
        if isinstance(optimizer, torch.optim.Optimizer):
            groups = [list(map(id, group["params"])) for group in optimizer.param_groups]
            if all(each in names for group in groups for each in group):
                found[entry] = [[names[each] for each in group] for group in groups]
    return found


def _numbers(names: Names) -> dict[str, int]:
    return {name: number for number, name in enumerate(name for group in names for name in group)}


@dataclass
class _Renumbered:
    optimizer: torch.optim.Optimizer
    own: Names
    whole: Names
    load_state_dict = None  # It is saved as an object, and only saved.

    def state_dict(self) -> dict[str, Any]:
        state, names, numbers = self.optimizer.state_dict(), list(_numbers(self.own)), _numbers(self.whole)
        groups = [
            {key: each for key, each in group.items() if key != "param_names"} | {"params": [numbers[x] for x in whole]}
            for group, whole in zip(state["param_groups"], self.whole, strict=True)
        ]
        return state | {"state": {numbers[names[at]]: x for at, x in state["state"].items()}, "param_groups": groups}


def _pairs_of(node: Any) -> list[Any]:
    """The keys and values of an encoded object's state."""
    is_object = isinstance(node, dict) and node["is"] == "object" and isinstance(node["state"], dict)
    return node["state"]["of"] if is_object else []


def _union(nodes: list[Any]) -> Any:
    """Encoded dicts, in the order of the first. Where several have another value for a key, the last counts."""
    own = nodes[-1]
    kinds = {each["is"] if isinstance(each, dict) else None for each in nodes}
    if kinds == {"object"}:
        return own | {"state": _union([each["state"] for each in nodes])}
    if not kinds <= {"dict", "OrderedDict"}:
        return own
    members: dict[str, list[Any]] = {}
    for key, value in (pair for each in nodes for pair in each["of"]):
        members.setdefault(json.dumps(key), []).append(value)
    joined = own | {"of": [[json.loads(key), _union(values)] for key, values in members.items()]}
    # A stage may have an empty module in the place of another's, whose version is the lower.
    versions = sorted((pair for each in nodes if "versions" in each for pair in each["versions"]["of"]), key=json.dumps)
    return joined | (
        {"versions": own["versions"] | {"of": list(map(list, dict(versions).items()))}} if versions else {}
    )


def _pick(node: Any, saved: Names, own: Names) -> list[int]:
    """Leave only these parameters in an encoded optimizer. Returns their numbers."""
    numbers, members = _numbers(saved), dict(_pairs_of(node))
    for group, names in zip(members["param_groups"], own, strict=True):
        others = [pair for pair in group["of"] if pair[0] not in ("params", "param_names")]
        group["of"] = [*others, ["params", [numbers[name] for name in names]]]
    kept = [numbers[name] for name in _numbers(own)]
    members["state"]["of"] = [pair for pair in members["state"]["of"] if pair[0] in kept]
    return kept
