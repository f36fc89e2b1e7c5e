"""Which samples make up each batch of an epoch, and loading them, in a worker or in the main process."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch.utils.data import Dataset, get_worker_info

from samebits import torch_internals as internals
from samebits.runtime.processors import using_threads
from samebits.training import private, streams, tree

#: An index, and how often the epoch has had it before.
Draw = tuple[Any, int]


class Task(NamedTuple):
    """What one rank loads for one batch."""

    seed: int
    epoch: int
    samples: int
    groups: list[list[Draw]]


@dataclass(frozen=True, eq=False)
class GlobalBatch(Sequence[Any]):
    """One batch of all ranks together. As a sequence, it is the micro-batches that fall to this rank."""

    _micro_batches: list[Any]
    #: The samples in the batch, over all ranks.
    size: int
    _micro_batch_size: int
    #: The seed, the epoch and the number of the batch.
    _name: tuple[int, int, int]
    _world: tuple[int, int]
    #: Whether the ranks take the micro-batches in turn. One that has none then has the first as a spare.
    _in_turn: bool = False
    _spare: Sequence[Any] = ()
    #: The process group of the ranks that share it out, unless those are all.
    _group: Any = None

    def __getitem__(self, at: Any) -> Any:
        return self._micro_batches[at]

    def __len__(self) -> int:
        return len(self._micro_batches)

    @property
    def micro_batches(self) -> int:
        """How many all ranks have together."""
        return -(-self.size // self._micro_batch_size)

    def _passes(self) -> list[tuple[int | None, Any]]:
        """This rank's micro-batches with their indices."""
        return list(zip(tree.indices(self.micro_batches, *self._world, in_turn=self._in_turn), self, strict=True))

    def _even_passes(self) -> list[tuple[int | None, Any]]:
        """The same, and one without an index if other ranks have more. That may be a micro-batch again."""
        passes = self._passes()
        is_short = len(passes) < -(-self.micro_batches // self._world[1])
        return [*passes, (None, [*self, *self._spare][-1])] if is_short else passes

    def to(self, *args: Any, **kwargs: Any) -> GlobalBatch:
        """The batch with its tensors on a device, which is how Lightning moves it."""
        moved = internals.map_tensors(lambda tensor: tensor.to(*args, **kwargs), [*self, *self._spare])
        # A tokenizer's output is no container that PyTorch knows, and moves itself.
        moved = [x.to(*args, **kwargs) if isinstance(x, Mapping) and hasattr(x, "to") else x for x in moved]
        return replace(self, _micro_batches=moved[: len(self)], _spare=moved[len(self) :])

    def __repr__(self) -> str:
        return f"<batch {self._name[2]} of epoch {self._name[1]}: {self.size} samples, {len(self)} micro-batches here>"


def cut(draws: Iterator[Any], size: int, *, drop_last: bool) -> Iterator[list[Any]]:
    """Into batches of this size."""
    while (batch := list(itertools.islice(draws, size))) and not (drop_last and len(batch) < size):
        yield batch


def sampled(make: Callable[[], Iterable[Iterable[Any]]], seed: int, epoch: int) -> Iterator[list[Draw]]:
    """The batches of a sampler of the user's, which may draw from the global generators at any time."""
    seen: Counter[object] = Counter()
    batches = None
    for number in itertools.count():
        with streams.borrowed():
            streams.enter("sampler", seed, epoch, number)
            batches = batches or iter(make())
            if (batch := next(batches, None)) is None:
                return
            indices = list(batch)
        draws = []
        for index in indices:
            draws.append((index, seen[name := _name_of(index)]))
            seen[name] += 1
        yield draws


def share_of(
    draws: list[Draw], micro_batch_size: int, rank: int, ranks: int, *, in_turn: bool = False
) -> list[list[Draw]]:
    """The micro-batches of one batch that fall to this rank, or else its spare."""
    indices = tree.indices(-(-len(draws) // micro_batch_size), rank, ranks, in_turn=in_turn) or range(in_turn)
    return [draws[at * micro_batch_size : (at + 1) * micro_batch_size] for at in indices]


def _name_of(index: Any) -> object:
    """The same for 3 as an int, a NumPy integer or a tensor, and free of addresses."""
    if type(index) is int or isinstance(index, str):
        return index
    with contextlib.suppress(TypeError):
        return operator.index(index)
    if isinstance(index, Iterable):
        return tuple(map(_name_of, index.items() if isinstance(index, dict) else index))
    if " at 0x" in repr(index):
        raise TypeError(f"cannot seed a sample by its index, a {type(index).__name__} without a repr of its own")
    return repr(index)


@contextlib.contextmanager
def like_a_worker() -> Iterator[None]:
    """For loading in the main process. A worker has one thread, and rounding depends on the count."""
    with streams.borrowed(), using_threads(1):
        yield


def start_worker(dataset: Any, start: Callable[[int], None] | None, worker: int) -> None:
    """The `worker_init_fn` of a data set that wraps another. The user's own finds that one in `get_worker_info`."""
    object.__setattr__(get_worker_info(), "dataset", dataset)
    if start is not None:
        start(worker)


class Loading(Dataset[Any]):
    """The data set that PyTorch's loader is given. Its indices are tasks."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], is_batched: bool) -> None:
        self._dataset, self._collate, self._is_batched = dataset, collate, is_batched
        self._has_looked = False

    def __getitem__(self, task: Task) -> tuple[int, list[Any]]:
        with contextlib.ExitStack() as stack:
            if get_worker_info() is None:
                stack.enter_context(like_a_worker())
            if task.groups and not self._has_looked:
                self._has_looked = True
                stack.enter_context(private.warning_of_draws({"dataset": self._dataset, "collate_fn": self._collate}))
            return task.samples, [self._load(task, group) for group in task.groups]

    def _load(self, task: Task, draws: list[Draw]) -> Any:
        dataset, samples, names = self._dataset, [], []
        loads_only_lists = type(dataset).__getitem__ is Dataset.__getitem__ and hasattr(dataset, "__getitems__")
        for index, repeat in draws:
            names.append((_name_of(index), repeat))
            streams.enter("sample", task.seed, task.epoch, *names[-1])
            samples.append(dataset.__getitems__([index])[0] if loads_only_lists else dataset[index])
        streams.enter("collate", task.seed, task.epoch, *names)
        return self._collate(samples if self._is_batched else samples[0])


def unchanged(loaded: Any) -> Any:
    """A `collate_fn` that does nothing, and can be pickled."""
    return loaded
