"""`samebits.DataLoader`. It decides what is loaded and under which seeds; PyTorch's loader runs the workers."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils import data

from samebits.errors import ReproducibilityWarning
from samebits.torch_internals.distributed import group_of
from samebits.training import batches, order, rebuilding, streams
from samebits.training.batches import Draw, GlobalBatch, Task
from samebits.training.iterable.dealing import Dealer, Position
from samebits.training.iterable.reading import Job
from samebits.training.ranks import world

_STATE_VERSION = 1
_FRAMEWORKS = {"accelerate", "lightning", "pytorch_lightning"}


class DataLoader:
    """PyTorch's loader, with batches that depend only on `seed` and the epoch.

    Each sample is loaded with the global generators seeded from the seed, the epoch and its index, and those of the
    main process are left alone. `state_dict` and `load_state_dict` resume in mid-epoch.

    With `micro_batch_size`, `batch_size` is that of all ranks together, and each batch is for `DataParallel.backward`.
    An iterable data set is read by one virtual worker for each micro-batch of a batch. `mesh` is the DeviceMesh of the
    ranks that share out a batch, which a sharded or pipelined model needs.
    """

    dataset: Any = rebuilding.Attribute()
    batch_sampler: Any = rebuilding.Attribute()
    collate_fn: Any = rebuilding.Attribute()
    worker_init_fn: Any = rebuilding.Attribute()
    generator: Any = rebuilding.Attribute()

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        micro_batch_size: int | None = None,
        mesh: Any = None,
    ) -> None:
        self._is_iterable = isinstance(dataset, data.IterableDataset)
        if not self._is_iterable:
            _refuse_unfit(dataset, needs_length=sampler is None and batch_sampler is None)
        if not in_order:
            raise ValueError("in_order=False lets timings decide the order of batches; leave it out")
        # PyTorch checks these arguments against each other.
        one: Any = dataset if self._is_iterable else range(1)
        usual = data.DataLoader(one, batch_size, shuffle, sampler, batch_sampler, 0, collate_fn, drop_last=drop_last)
        self.dataset, self.batch_sampler = dataset, batch_sampler
        self._sampler = sampler if batch_sampler is None else batch_sampler
        #: The epoch that each of the user's samplers was last seen to have, and the seed that its generator came with.
        self._told = [getattr(each, "epoch", None) for each in self._samplers()]
        self._own_seeds = [(found := _generator_of(each)) and found.initial_seed() for each in self._samplers()]
        self.batch_size, self.drop_last, self.collate_fn = usual.batch_size, drop_last, usual.collate_fn
        self.num_workers, self.pin_memory = num_workers, pin_memory
        self.worker_init_fn, self.generator, self.timeout = worker_init_fn, generator, timeout
        self.prefetch_factor, self.multiprocessing_context = prefetch_factor, multiprocessing_context
        self._shuffle, self._is_batched = bool(shuffle), usual.batch_sampler is not None
        self._seed = _integer("seed", (generator.initial_seed() if generator else 0) if seed is None else seed)
        self._micro_batch_size = None if micro_batch_size is None else self._checked(micro_batch_size)
        self._place = None if mesh is None else self._place_in(mesh)
        self._group = None if mesh is None else group_of(mesh)
        self._epoch = self._done = 0
        #: Whether a pass has begun and not ended, and whether all that has happened so far may be a look at one batch.
        self._is_in_pass, self._may_be_a_look = False, True
        self._start = (0, 0)
        #: For an iterable data set, by epoch and batch: where the last pass began, and where it has got to.
        self._positions: dict[tuple[int, int], Position] = {}
        self._has_begun = False
        self._options: dict[str, Any] = {
            "num_workers": num_workers,
            "collate_fn": batches.unchanged,
            "pin_memory": pin_memory,
            "timeout": timeout,
            "multiprocessing_context": multiprocessing_context,
            "generator": torch.Generator().manual_seed(self._seed % 2**63),  # Or a pass would draw from the global one.
            "prefetch_factor": prefetch_factor,
            "persistent_workers": persistent_workers,
            "pin_memory_device": pin_memory_device,
        }
        self._tasks = _Tasks()
        self._loading = batches.Loading(dataset, self.collate_fn, self._is_batched)
        self._start_worker = functools.partial(batches.start_worker, dataset, worker_init_fn)
        self._workers = data.DataLoader(
            self._loading, None, sampler=self._tasks, worker_init_fn=self._start_worker, **self._options
        )

    def _checked(self, micro_batch_size: int) -> int:
        if (size := _integer("micro_batch_size", micro_batch_size)) < 1:
            raise ValueError(f"micro_batch_size must be at least 1, but is {size}")
        if not self._is_batched:
            raise ValueError("micro_batch_size needs a batch_size, which is that of all ranks together")
        if self._is_iterable and (self.batch_size or 1) % size:
            raise ValueError(f"for an iterable data set, batch_size must be a multiple of micro_batch_size ({size})")
        if any(isinstance(each, data.DistributedSampler) for each in self._samplers()):
            raise ValueError(
                "with micro_batch_size the loader shares each batch among the ranks itself; "
                "leave out the DistributedSampler, and give the batch_size of all ranks together"
            )
        return size

    def _place_in(self, mesh: Any) -> tuple[int, int]:
        """This rank among those of the mesh, and how many they are."""
        if not isinstance(mesh, torch.distributed.device_mesh.DeviceMesh):
            raise TypeError(f"mesh must be a DeviceMesh, but is a {type(mesh).__name__}")
        if self._micro_batch_size is None:
            raise ValueError("mesh needs a micro_batch_size, since it is the micro-batches that its ranks share out")
        members = sorted(mesh.mesh.flatten().tolist())
        if world()[0] not in members:
            raise ValueError(f"rank {world()[0]} is not in the mesh, whose ranks are {members}")
        return members.index(world()[0]), len(members)

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or else the next. It advances when a pass ends."""
        return self._epoch

    @property
    def sampler(self) -> Any:
        """The one that was given, or else the loader's own order."""
        return _Order(self) if self._sampler is None or self.batch_sampler is not None else self._sampler

    def set_epoch(self, epoch: int) -> None:
        """Have the next pass be this epoch, from its start, or from the loaded position if that lies in it."""
        if (epoch := _integer("epoch", epoch)) != self._epoch:
            self._done = 0
        elif self._is_in_pass:
            self._done = self._start[1] if self._may_be_a_look else 0
        self._epoch, self._is_in_pass, self._may_be_a_look = epoch, False, False

    def __len__(self) -> int:
        if self.batch_sampler is not None:
            return len(self.batch_sampler)
        samples, size = len(self.dataset if self._sampler is None else self._sampler), self.batch_size or 1  # type: ignore[arg-type]
        return samples // size if self.drop_last else -(-samples // size)

    def __iter__(self) -> Iterator[Any]:
        return _Pass(self)

    def _begin(self) -> tuple[Any, tuple[int, int, int], tuple[int, int]]:
        """At the first `next`, since a framework may make an iterator before it loads a state or sets the epoch."""
        for at, sampler in enumerate(self._samplers()):
            if isinstance(epoch := getattr(sampler, "epoch", None), int) and epoch != self._told[at]:
                self.set_epoch(epoch)
        if self._is_in_pass:  # The last one was left early.
            self._epoch, self._done = self._start if self._may_be_a_look else (self._epoch + 1, 0)
            self._may_be_a_look = False
        self._is_in_pass, self._start = True, (self._epoch, self._done)
        # Setting the count stops MKL from choosing its own. Loading without workers sets it, so all loaders must.
        torch.set_num_threads(torch.get_num_threads())
        name, ranks = (self._seed, *self._start), self._place or world()
        self._tell_samplers()
        is_first, self._has_begun = not self._has_begun, True
        if is_first and ranks[1] > 1:
            self._warn_if_unshared()
        if self._is_iterable:
            return self._dealer(checks=is_first), name, ranks
        self._tasks.make = lambda: self._tasks_of(*name, ranks)
        return iter(self._workers), name, ranks

    def _warn_if_unshared(self) -> None:
        """These frameworks share out PyTorch's loaders, so their users expect that of any."""
        is_split = self._is_iterable or any(hasattr(each, "rank") for each in self._samplers())
        if self._micro_batch_size is None and not is_split and not _FRAMEWORKS.isdisjoint(sys.modules):
            message = (
                "samebits.DataLoader without micro_batch_size gives every rank the same samples, and Accelerate and "
                "Lightning do not share it out; add a DistributedSampler, or give PyTorch's loader to "
                "samebits.transformers.Trainer, samebits.lightning.Trainer or samebits.accelerate.Accelerator"
            )
            warnings.warn(message, ReproducibilityWarning, stacklevel=4)

    def _dealer(self, *, checks: bool) -> Dealer:
        micro, size = self._micro_batch_size, self._micro_batch_size or self.batch_size
        workers = (self.batch_size or 1) // (size or 1)
        job = Job(
            self.dataset, self.collate_fn, self.worker_init_fn, self._seed, self._epoch, workers, size, bool(micro)
        )
        position = self._positions[self._start] if self._done else None
        return Dealer(
            job, position, self._options, drop_last=self.drop_last, checks=checks, place=self._place, group=self._group
        )

    def _parts(self) -> dict[str, Any]:
        """For `rebuilding`."""
        if self._is_iterable or self._micro_batch_size:
            raise TypeError(
                "skip_first_batches cannot rebuild this samebits.DataLoader; resume it with load_state_dict, or give "
                "PyTorch's loader to samebits.transformers.Trainer or samebits.accelerate.Accelerator"
            )

        def tasks() -> Iterator[Task]:
            self._tell_samplers()
            return self._tasks_of(self._seed, self._epoch, 0, world())

        return {
            "dataset": self._loading,
            "batch_sampler": rebuilding.Batches(self, tasks),
            "collate_fn": rebuilding.only_group,
            "worker_init_fn": self._start_worker,
            "generator": self._options["generator"],
        }

    def _tell_samplers(self) -> None:
        for at, sampler in enumerate(self._samplers()):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self._epoch)
            self._told[at] = getattr(sampler, "epoch", None)

    def _samplers(self) -> Iterator[Any]:
        sampler: Any = self._sampler
        while sampler is not None:
            yield sampler
            sampler = getattr(sampler, "sampler", None)

    def _draws(self, seed: int, epoch: int, done: int) -> Iterator[list[Draw]]:
        size = self.batch_size or 1
        if self._sampler is None:
            count, start = len(self.dataset), done * size
            indices = order.shuffled(count, seed, epoch, start) if self._shuffle else range(start, count)
            return batches.cut(zip(indices, itertools.repeat(0)), size, drop_last=self.drop_last)

        def of_sampler() -> Iterable[Iterable[Any]]:
            for sampler, own in zip(self._samplers(), self._own_seeds, strict=True):
                if generator := _generator_of(sampler):
                    generator.manual_seed(int.from_bytes(streams.words(("sampler", seed, epoch, own), 8), "little"))
            if self.batch_sampler is not None:
                given: Iterable[Iterable[Any]] = self.batch_sampler
                return given
            return batches.cut(iter(self.sampler), size, drop_last=self.drop_last)

        return itertools.islice(batches.sampled(of_sampler, seed, epoch), done, None)

    def _tasks_of(self, seed: int, epoch: int, done: int, ranks: tuple[int, int]) -> Iterator[Task]:
        for draws in self._draws(seed, epoch, done):
            size, in_turn = self._micro_batch_size, self._place is not None
            groups = batches.share_of(draws, size, *ranks, in_turn=in_turn) if size else [draws]
            yield Task(seed, epoch, len(draws), groups)

    def _layout(self) -> dict[str, Any]:
        """What gives a position in an epoch its meaning."""
        samples = len(self.dataset) if hasattr(self.dataset, "__len__") else None
        layout = {"samples": samples, "batch_size": self.batch_size, "shuffle": self._shuffle}
        return layout | ({"micro_batch_size": self._micro_batch_size} if self._is_iterable else {})

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out. It is the same on all ranks."""
        self._may_be_a_look &= not self._is_in_pass
        position: dict[str, Any] = {"seed": self._seed, "epoch": self._epoch, "batches": self._done}
        if self._is_iterable:
            position["workers"] = self._positions.get((self._epoch, self._done))
        return {"version": _STATE_VERSION, **position, **self._layout()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Have the next pass go on from there, with the seed that was saved."""
        if not isinstance(state_dict, Mapping) or not self.state_dict().keys() <= state_dict.keys():
            kind = " of an iterable data set" if self._is_iterable else ""
            raise ValueError(f"this is not the state of a samebits.DataLoader{kind}")
        if state_dict["version"] != _STATE_VERSION:
            raise ValueError(f"the loader's state has version {state_dict['version']}; upgrade samebits to read it")
        for name, value in self._layout().items():
            if state_dict["batches"] and state_dict[name] != value:
                raise ValueError(
                    f"the loader was saved in mid-epoch with {name}={state_dict[name]}, and now has {name}={value}; "
                    "that can change only between epochs"
                )
        self._seed, self._epoch, self._done = (int(state_dict[name]) for name in ("seed", "epoch", "batches"))
        self._positions = {(self._epoch, self._done): state_dict["workers"]} if self._is_iterable else {}
        self._is_in_pass, self._may_be_a_look = False, True


class _Tasks:
    """The sampler that PyTorch's loader is given."""

    make: Callable[[], Iterator[Task]]

    def __iter__(self) -> Iterator[Task]:
        return self.make()


class _Order:
    """Frameworks and DDP's idiom name the epoch through `loader.sampler.set_epoch`."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader, self.set_epoch = loader, loader.set_epoch

    def __len__(self) -> int:
        return len(self._loader.dataset)

    def __iter__(self) -> Iterator[int]:
        loader = self._loader
        return order.shuffled(len(self), loader._seed, loader.epoch) if loader._shuffle else iter(range(len(self)))


class _Pass(Iterator[Any]):
    def __init__(self, loader: DataLoader) -> None:
        self._loader, self._has_begun = loader, False

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if not self._has_begun:
            self._loaded, (self._seed, self._epoch, self._first), self._ranks = self._loader._begin()
            self._has_begun, self._done = True, self._first
        loader, number = self._loader, self._done
        if self._loaded is None:
            raise StopIteration
        try:
            self._done += 1  # A batch that fails to load is used up too.
            samples, groups = next(self._loaded)
        except StopIteration:
            self._loaded = None
            loader._epoch, loader._done, loader._is_in_pass, loader._may_be_a_look = self._epoch + 1, 0, False, False
            raise
        loader._epoch, loader._done, loader._is_in_pass = self._epoch, self._done, True
        loader._may_be_a_look &= number == self._first
        if isinstance(self._loaded, Dealer):
            kept = {at: each for at, each in loader._positions.items() if at == loader._start}
            loader._positions = kept | {(self._epoch, self._done): self._loaded.position()}
        if loader._micro_batch_size is None:
            return groups[0]
        size, name, in_turn = loader._micro_batch_size, (self._seed, self._epoch, number), loader._place is not None
        own = 0 if in_turn and self._ranks[0] * size >= samples else len(groups)
        return GlobalBatch(groups[:own], samples, size, name, self._ranks, in_turn, groups[own:], loader._group)


def _generator_of(sampler: Any) -> torch.Generator | None:
    return found if isinstance(found := getattr(sampler, "generator", None), torch.Generator) else None


def _integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, but is {value!r}")
    return operator.index(value)


def _refuse_unfit(dataset: Any, *, needs_length: bool) -> None:
    if not (hasattr(dataset, "__getitem__") and (hasattr(dataset, "__len__") or not needs_length)):
        raise TypeError(
            "samebits.DataLoader needs an IterableDataset, or a map-style data set with __getitem__ and __len__, but "
            f"has {type(dataset).__name__}"
        )
