"""`samebits.save_checkpoint`"""

from __future__ import annotations

import errno
import json
import operator
import os
import warnings
from collections import ChainMap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed.checkpoint as dcp

from samebits.errors import CheckpointError
from samebits.files.sums import sha256_of
from samebits.recording import generators
from samebits.recording.digest import digest_tensor
from samebits.runtime.portability import is_portable
from samebits.torch_internals.distributed import is_sharded
from samebits.training import directory, values
from samebits.training.ranks import from_each, from_first, gathered, meet, world
from samebits.training.stages import Stages

FORMAT_VERSION = 1
#: The entry that holds the global generators.
GENERATORS = "(generators)"
#: The checkpoints that this process has had to pass over.
damaged: set[Path] = set()
#: Whether it has made a `DataParallel`.
is_on_exact_path = False


def save_checkpoint(folder: str | os.PathLike[str], state: Mapping[str, Any], *, keep: int | None = 3) -> None:
    """Add a checkpoint of `state` and of the global generators to `folder`, and remove all but the last `keep`.

    Every rank must call it. If it fails, as with an OSError for a full disk, the earlier checkpoints are untouched.
    """
    meet("save_checkpoint")
    check_names(state)
    if keep is not None and operator.index(keep) < 1:
        raise ValueError(f"keep must be at least 1, or None for all, but is {keep}")
    folder, contents, parts = Path(folder).absolute(), _Contents(), Stages(state)
    from_each(lambda: contents.take(parts.renumbered()))
    contents.set_apart(parts.from_firsts(contents.digests))
    contents.require_equal_copies()
    contents.entries |= parts.joined(contents.entries)
    staging = None
    try:
        staging = from_first(lambda: directory.begin(folder))
        _write(staging, contents, parts.whole_names())
    except BaseException as error:
        if staging is not None and world()[0] == 0:
            directory.discard(staging)
        if isinstance(error, OSError):
            message = f"cannot save a checkpoint, and the earlier ones are untouched: {error.strerror or error}"
            raise OSError(error.errno, message, str(folder)) from error
        raise
    if keep is not None:
        from_first(lambda: directory.prune(folder, keep, damaged))


def check_names(state: Any) -> None:
    """Raises TypeError unless the state is a mapping whose keys can name entries."""
    if not isinstance(state, Mapping) or not all(isinstance(name, str) and name != GENERATORS for name in state):
        raise TypeError(f'the state must be a dict by names, such as {{"model": model}}, not {state!r:.60}')


def conditions() -> dict[str, Any]:
    """The settings on which the bits of a resumed run depend."""
    return {"threads": torch.get_num_threads(), "portable": is_portable()}


def meshes_of(tensors: Iterable[Any]) -> list[str]:
    """How the DTensors among these are laid out."""
    return sorted({f"{list(x.placements)} on {list(x.device_mesh.shape)}" for x in tensors if is_sharded(x)})


class _Contents:
    """What this rank has to save."""

    def __init__(self) -> None:
        self.entries: dict[str, Any] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self._nodes: dict[str, dict[str, Any]] = {}

    def take(self, state: Mapping[str, Any]) -> None:
        """Encode the state and the global generators."""
        states = {name: generators.state_of(each) for name, each in generators.global_ones().items()}
        for name, value in {**state, GENERATORS: states}.items():
            self.entries[name] = values.encode(value, name, self._keep)

    def _keep(self, key: str, tensor: torch.Tensor) -> dict[str, Any]:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if not (is_plain or is_sharded(tensor)) or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
            raise TypeError(f"cannot save {key}: a checkpoint holds only dense tensors that have values, and DTensors")
        while key in self.tensors:  # A name with a dot in it can spell the path of another.
            key += "'"
        self.tensors[key] = tensor.detach().resolve_conj().resolve_neg()
        node = self._nodes.setdefault(key, {"is": "tensor", "key": key})
        if is_plain and not tensor.is_contiguous():  # Kernels round differently in another memory format.
            node["strides"] = list(torch.empty_like(tensor, device="meta").stride())
        return node

    def digests(self) -> dict[str, str | None]:
        """Those of the plain tensors, if there are other ranks to compare them with."""
        plain = {key: tensor for key, tensor in self.tensors.items() if world()[1] > 1 and not is_sharded(tensor)}
        return {key: (found := digest_tensor(tensor)) and found[1] for key, tensor in plain.items()}

    def set_apart(self, of_firsts: list[dict[str, str | None]]) -> None:
        """PyTorch would take tensors of one name for copies, and keep any one of them."""
        rank, of_first = world()[0], ChainMap(*of_firsts)
        if rank == 0:
            return
        for key, digest in self.digests().items():
            if digest != of_first.get(key):
                self._nodes[key]["key"] = own = f"{key}@{rank}"
                self.tensors[own] = self.tensors.pop(key)

    def require_equal_copies(self) -> None:
        """Of DTensors that lie on several meshes under one name, PyTorch keeps any one. Compare their first shards."""
        firsts = {
            key: (found := digest_tensor(x.to_local())) and found[1]
            for key, x in cast("dict[str, Any]", self.tensors).items()
            if is_sharded(x) and x.device_mesh.size() < world()[1] and not any(x.device_mesh.get_coordinate() or [1])
        }
        seen: dict[str, Any] = {}
        for rank, digests in enumerate(gathered(firsts)):
            for key, digest in digests.items():
                if seen.setdefault(key, (rank, digest))[1] != digest:
                    raise CheckpointError(
                        f"ranks {seen[key][0]} and {rank} hold different tensors as {key}, and only one could be kept; "
                        "the stages of a pipeline must keep the names that their layers have in the whole model"
                    )


def _write(staging: Path, contents: _Contents, parameters: dict[str, Any]) -> None:
    rank, ranks = world()
    shared = from_first(lambda: contents.entries)

    def own_entries() -> dict[str, Any]:
        if not staging.is_dir():
            raise CheckpointError(f"rank {rank} cannot see {staging.parent}; all ranks must share that file system")
        if names := contents.entries.keys() ^ shared.keys():
            raise CheckpointError(f"only one of the ranks 0 and {rank} has {min(names)!r} in its state")
        return {name: node for name, node in contents.entries.items() if json.dumps(node) != json.dumps(shared[name])}

    own = from_each(own_entries)
    _write_tensors(staging, contents.tensors)

    def write_values() -> list[str]:
        head = {"format": FORMAT_VERSION, **conditions(), "exact": is_on_exact_path, "parameters": parameters}
        head["meshes"] = meshes_of(contents.tensors.values())
        directory.write(staging / directory.VALUES, json.dumps({**head, "entries": shared, "ranks": own}))
        return sorted(os.listdir(staging))

    names = from_first(write_values)[rank::ranks]
    sums = from_each(lambda: {name: sha256_of(staging / name) for name in names})
    from_first(lambda: directory.commit(staging, {name: digest for each in sums for name, digest in each.items()}))


def _write_tensors(staging: Path, tensors: dict[str, torch.Tensor]) -> None:
    """All ranks call it. Those that have a plain tensor under one name share the work of writing."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="torch.distributed is (disabled|unavailable)")
            dcp.save(tensors, storage_writer=dcp.FileSystemWriter(staging), no_dist=world()[1] == 1)  # type: ignore[attr-defined]
    except dcp.CheckpointException as bundle:  # type: ignore[attr-defined]
        # The failure itself, in place of PyTorch's bundle of tracebacks, which is no `Exception`.
        raise _root_of(next(iter(bundle.failures.values()))[0]) from None


def _root_of(error: BaseException) -> BaseException:
    """`torch.save` hides a failed write behind an error of its own, and only that one reaches the other ranks."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__context__
    if cause is None and "unexpected pos" in str(error):
        return OSError(errno.EIO, f"{os.strerror(errno.EIO)}; the disk may be full")
    return cause or error
