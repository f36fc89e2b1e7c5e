"""`samebits.load_checkpoint`"""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from samebits.errors import CheckpointError, ReproducibilityWarning
from samebits.recording import generators
from samebits.torch_internals.distributed import is_sharded, local_shards
from samebits.training import directory, saving, streams, values
from samebits.training.directory import METADATA, VALUES
from samebits.training.filling import Filling
from samebits.training.ranks import from_each, from_first, meet, world
from samebits.training.reader import Reader
from samebits.training.saving import FORMAT_VERSION, GENERATORS
from samebits.training.stages import Stages


def load_checkpoint(folder: str | os.PathLike[str], state: MutableMapping[str, Any]) -> bool:
    """Load the newest whole checkpoint in `folder` into `state` and the global generators. False if there is none.

    Every rank must call it. A damaged checkpoint is passed over with a warning. If all are, or the newest does not fit
    `state`, it raises CheckpointError. `folder` may also be one checkpoint.
    """
    meet("load_checkpoint")
    saving.check_names(state)
    problems: list[str] = []
    for checkpoint in from_first(lambda: _candidates(Path(folder).absolute())):
        try:
            loaded = _read(checkpoint, state)
        except directory.Damaged as problem:
            saving.damaged.add(checkpoint)
            problems.append(f"{checkpoint} is damaged: {problem}")
            continue
        notes = [f"{problem}; using {checkpoint.name} instead" for problem in problems] + loaded.notes()
        for note in notes:
            warnings.warn(f"samebits.load_checkpoint: {note}", ReproducibilityWarning, stacklevel=2)
        from_each(functools.partial(loaded.restore, state))
        return True
    if problems:
        raise CheckpointError(f"no checkpoint is whole; to start anew, move {folder} away\n" + "\n".join(problems))
    return False


def _candidates(folder: Path) -> list[Path]:
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{folder} is a file, and not a folder that save_checkpoint wrote")
    if directory.NAME.fullmatch(folder.name) and not folder.exists():
        raise CheckpointError(f"there is no checkpoint {folder}; for the newest, name the folder above it")
    if not (found := directory.newest_first(folder)) and (folder / METADATA).exists():
        if not any((folder / name).exists() for name in (VALUES, directory.SUMS)):
            raise CheckpointError(f"{folder} was written by torch.distributed.checkpoint, and not by save_checkpoint")
        return [folder]
    return found


@dataclass
class _Loaded:
    checkpoint: Path
    head: dict[str, Any]
    entries: dict[str, Any]
    #: The layouts of the program's DTensors, or None if its state has no model and no optimizer.
    meshes: list[str] | None

    def notes(self) -> list[str]:
        """Why the run may not go on as an unbroken one would."""
        found, own, now = [], self.head["ranks"], saving.conditions()
        names = sorted({name for each in own for name in each} & self.entries.keys())
        if names == [saving.GENERATORS] and len(own) != world()[1]:
            found.append(
                f"the global generators differed between the {len(own)} ranks that saved, so {world()[1]} go on "
                "exactly only if nothing draws from them outside samebits's DataLoader and DataParallel; "
                "samebits.seed makes them equal"
            )
        elif names and len(own) != world()[1]:
            found.append(
                f"{', '.join(names)} differed between the {len(own)} ranks that saved, so {world()[1]} cannot go on "
                "exactly; each rank that existed gets its own, and a new one that of rank 0, with new generators"
            )
        has_moved = len(own) != world()[1] or self.head.get("meshes", self.meshes) != self.meshes
        if has_moved and self.meshes is not None and not self.head.get("exact", True):
            found.append(
                f"the {len(own)} rank(s) that saved were laid out in another way than these {world()[1]}, and did not "
                "train through samebits.DataParallel; the state is loaded exactly, but gradients will be added in "
                "another order, so the run goes on to other bits than an unbroken one"
            )
        if now["threads"] != self.head["threads"] and not (now["portable"] or self.head["portable"]):
            found.append(
                f"the thread count was {self.head['threads']} and is {now['threads']}, and PyTorch's kernels round "
                "differently with another count; call torch.set_num_threads first, or use samebits.portable()"
            )
        return found

    def restore(self, state: MutableMapping[str, Any]) -> None:
        """Put the entries into `state`, and set the global generators."""
        states = self.entries.pop(GENERATORS)
        filling = Filling(state)
        for name, saved in self.entries.items():
            try:
                state[name] = filling.restore(state.get(name), saved, name)
            except (RuntimeError, ValueError, KeyError, TypeError) as error:
                raise CheckpointError(f"{name!r} in {self.checkpoint} does not fit: {error}") from error
        if torch.cuda.is_available() and "cuda:0" in states:
            torch.cuda.init()
        for name, generator in generators.global_ones().items():
            if name in states:
                generators.set_state(generator, states[name])
        rank, own = world()[0], self.head["ranks"]
        if rank >= len(own) and any(GENERATORS in each for each in own):
            streams.enter("new rank", generators.digest(), rank, devices=True)


def _read(checkpoint: Path, state: Mapping[str, Any]) -> _Loaded:
    """Nothing of the program's is changed before all of it has been read."""
    rank, ranks = world()
    sums = from_first(lambda: directory.listed_sums(checkpoint))
    if missing := {VALUES, METADATA} - sums.keys():
        raise directory.Damaged(f"{min(missing)} has no checksum")
    from_each(lambda: directory.verify(checkpoint, sorted(sums.items())[rank::ranks]))
    # These may wait for other ranks, so every rank asks, in one order.
    forms = {path: form for name, value in state.items() for path, form in _sharded(value, name)}
    box, stages = [], Stages(state)
    claimed = stages.claimed_keys()

    def read() -> None:
        try:
            box.append(_read_entries(checkpoint, set(sums), state, forms, functools.partial(stages.narrow, claimed)))
        except (CheckpointError, directory.Damaged, MemoryError):
            raise
        except Exception as error:  # Its checksums are right, so nothing suggests that an older one would do better.
            raise CheckpointError(f"cannot read {checkpoint}: {type(error).__name__}: {error}") from error

    from_each(read)
    return box[0]


def _read_entries(
    checkpoint: Path, files: set[str], state: Mapping[str, Any], forms: dict[str, Any], narrow: Callable[..., Any]
) -> _Loaded:
    head = values.parsed((checkpoint / VALUES).read_bytes())
    if head["format"] != FORMAT_VERSION:
        raise CheckpointError(
            f"{checkpoint} has format version {head['format']}, and this samebits reads {FORMAT_VERSION}; upgrade it"
        )
    rank, own = world()[0], head["ranks"]
    nodes = head.pop("entries") | (own[rank] if rank < len(own) else {})
    if missing := [name for name in state if name not in nodes]:
        saved = ", ".join(name for name in nodes if name != GENERATORS)
        raise CheckpointError(f"{checkpoint} has no {missing[0]!r}; it has {saved or 'nothing'}")
    has_model = any(isinstance(each, torch.nn.Module | torch.optim.Optimizer) for each in state.values())
    meshes = saving.meshes_of(forms.values()) if has_model else None
    forms = forms | narrow(nodes, head.get("parameters", {}))
    reader = Reader(checkpoint)
    if unchecked := reader.files() - files:
        raise directory.Damaged(f"{min(unchecked)} has no checksum")

    def tensor_of(node: dict[str, Any]) -> torch.Tensor:
        key = node["key"]
        # An optimizer makes its state at the first step, sharded like the parameter.
        form = forms.get(key, forms.get(key.rpartition(".")[0]))
        if form is None or not is_sharded(form) or form.shape != reader.form(key).shape:
            return reader.tensor(key, node.get("strides"))
        sharded = torch.zeros_like(form, dtype=reader.form(key).dtype, requires_grad=False)
        for corner, part in local_shards(sharded, key):
            reader.fill(part, key, corner)
        return sharded

    decode = values.Decoder(tensor_of).decode
    entries = {name: decode(node) for name, node in nodes.items() if name in state or not values.holds_object(node)}
    return _Loaded(checkpoint, head, entries, meshes)


def _sharded(value: Any, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    """The DTensors in the program's state, which say how their saved values are to be shared out now."""
    if is_sharded(value):
        yield path, value
    elif isinstance(value, torch.optim.Optimizer):
        parameters = [each for group in value.param_groups for each in group["params"]]
        yield from _sharded(parameters, f"{path}.state")
    elif values.has_state(value):
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            yield from _sharded(value.state_dict(), path)
    elif isinstance(value, Mapping | list | tuple):
        for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _sharded(member, f"{path}.{key}")
