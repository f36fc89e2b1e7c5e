"""Gives a framework the micro-batches of a `samebits.DataLoader` one by one, in place of its own loader's batches."""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils import data

from samebits.errors import CheckpointError, ReplicaMismatchError
from samebits.training import streams, tree
from samebits.training.batches import GlobalBatch, like_a_worker, start_worker
from samebits.training.iterable.reading import digest_of
from samebits.training.loader import DataLoader
from samebits.training.ranks import from_first, gathered, world


class Turn(NamedTuple):
    """One micro-batch on this rank."""

    batch: GlobalBatch
    #: Its place in the batch. A rank that would have fewer turns than the others gets a stand-in, which has none.
    place: int | None
    is_first: bool
    is_last: bool
    #: The state of the loader after the batch.
    after: dict[str, Any]


class Feed:
    """Stands for a loader of PyTorch's, and has its attributes. All ranks get equally many micro-batches.

    A batch is `micro_batches` of that loader's in a row. A framework may fetch ahead, so each micro-batch leaves an
    entry in `turns`, and the position moves only when a batch has been trained on.
    """

    def __init__(self, loader: Any, micro_batches: int, seed: int, *, most_batches: int | None = None) -> None:
        if not isinstance(loader, data.DataLoader):
            raise TypeError(
                f"exact training takes one torch.utils.data.DataLoader, which it shares among the ranks itself, but "
                f"has a {type(loader).__module__}.{type(loader).__name__}"
            )
        self._original, self._loader = loader, _converted(loader, micro_batches, seed)
        self.micro_batches, self._most_batches = micro_batches, most_batches
        self.turns: deque[Turn] = deque()
        self._position, self._has_moved, self._has_compared = self._loader.state_dict(), False, False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name.endswith("state_dict"):  # The position is ours to save.
            raise AttributeError(name)
        return getattr(self._original, name)

    def __len__(self) -> int:
        loader, size = self._loader, self._original.batch_size or 1
        if isinstance(loader.dataset, data.IterableDataset):
            count = len(loader) * self.micro_batches if loader.drop_last else -(-len(loader.dataset) // size)  # type: ignore[arg-type]
        else:
            count = len(loader.sampler)
        return -(-count // world()[1])

    def __iter__(self) -> Iterator[Any]:
        self.turns.clear()
        if not self._has_compared and world()[1] > 1:
            _compare_data_sets(self._original.dataset)
        self._has_compared = True
        if self._has_moved:  # The last pass was left early.
            self.set_position(_next_epoch(self._position))
        self._loader.load_state_dict(self._position)
        batches = iter(self._loader)
        batch = next(batches, None)
        while batch is not None:
            after = self._loader.state_dict()
            following = None if after["batches"] == self._most_batches else next(batches, None)
            yield from self._turns_of(batch, _next_epoch(after) if following is None else after)
            batch = following

    def _turns_of(self, batch: GlobalBatch, after: dict[str, Any]) -> Iterator[Any]:
        rank, ranks = world()
        turns = list[tuple[int | None, Any]](enumerate(batch, tree.share(batch.micro_batches, rank, ranks)[0]))
        if batch.micro_batches % ranks:  # The model's code may call collectives, and then no rank can sit a turn out.
            stand_in = from_first(lambda: batch[0])
            turns += [(None, stand_in)] if len(turns) <= batch.micro_batches // ranks else []
        for at, (place, micro_batch) in enumerate(turns):
            self.turns.append(Turn(batch, place, at == 0, at == len(turns) - 1, after))
            yield micro_batch

    def trained_on(self, turn: Turn) -> None:
        """The batch of this turn is done."""
        self._position, self._has_moved = turn.after, turn.after["batches"] > 0

    @property
    def position(self) -> dict[str, Any]:
        """The loader's state after the last batch that was trained on, or at the start of the next epoch."""
        return self._position

    def set_position(self, position: dict[str, Any]) -> None:
        """Have the next pass begin there."""
        self._position, self._has_moved = position, False

    def layout(self) -> dict[str, int | None]:
        """What a resume must keep."""
        return {"micro_batches": self.micro_batches, "size": self._original.batch_size, "most": self._most_batches}

    def resume(self, layout: dict[str, int | None], position: dict[str, Any]) -> None:
        """Raises CheckpointError unless the batches are as they were."""
        now, ranks = self.layout(), world()[1]
        if layout != now:
            count = layout["micro_batches"] or 0
            advice = (
                f"accumulate {count // ranks} on these {ranks} ranks"
                if count % ranks == 0
                else "use fewer or more ranks"
            )
            raise CheckpointError(
                f"the checkpoint was made with {_words(layout)}, and this job has {_words(now)}; an exact resume needs "
                f"the same per-device size and accumulation x ranks = {count}"
                + (f", so {advice}" if count != self.micro_batches else "")
            )
        try:
            self._loader.load_state_dict(position)
        except ValueError as error:
            raise CheckpointError(str(error)) from error
        self.set_position(position)


def _words(layout: dict[str, int | None]) -> str:
    size = f" of {layout['size']} samples" if layout["size"] else ""
    limit = f", {layout['most']} of them in an epoch" if layout["most"] else ""
    return f"a global batch of {layout['micro_batches']} micro-batches{size}{limit}"


def _next_epoch(position: dict[str, Any]) -> dict[str, Any]:
    return {**position, "epoch": position["epoch"] + 1, "batches": 0}


def _compare_data_sets(dataset: Any) -> None:
    """One that is split among the ranks already would lose most of its samples. Streams have their own check."""
    if isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__len__"):
        return

    def first() -> str | None:
        with like_a_worker(), contextlib.suppress(LookupError, TypeError, NotImplementedError):
            streams.enter("first sample")
            return digest_of(dataset[0])
        return None

    found = gathered((len(dataset), first(), first()))
    is_steady = all(once == again for _, once, again in found)
    if len({each if is_steady else each[0] for each in found}) > 1:
        raise ReplicaMismatchError(
            "the ranks have different training sets; exact training shares the samples among them itself, so build the "
            "whole data set alike on all"
        )


def _converted(loader: Any, micro_batches: int, seed: int) -> DataLoader:
    options = {name: getattr(loader, name) for name in _OPTIONS}
    if not isinstance(loader.dataset, data.IterableDataset):
        # Each of its batches is one sample of ours, so that its sampler decides what they hold.
        sampler = _unsplit(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
        dataset = _Batches(loader.dataset, loader.collate_fn, loader.batch_sampler is not None)
        start = functools.partial(start_worker, loader.dataset, loader.worker_init_fn)
        options |= {"sampler": sampler, "collate_fn": _only, "worker_init_fn": start}
        return DataLoader(dataset, micro_batches, seed=seed, micro_batch_size=1, **options)
    size = loader.batch_size or 1
    collate = loader.collate_fn if loader.batch_size else functools.partial(_only, collate=loader.collate_fn)
    options |= {"collate_fn": collate, "worker_init_fn": loader.worker_init_fn, "drop_last": loader.drop_last}
    return DataLoader(loader.dataset, micro_batches * size, seed=seed, micro_batch_size=size, **options)


_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers", "in_order"),
)


def _unsplit(sampler: Any) -> Any:
    """The same for all ranks together."""
    if type(sampler) is data.DistributedSampler:
        dataset: Any = sampler.dataset
        return data.RandomSampler(dataset) if sampler.shuffle else data.SequentialSampler(dataset)
    if type(sampler) is data.BatchSampler:
        return data.BatchSampler(_unsplit(sampler.sampler), sampler.batch_size, sampler.drop_last)
    if hasattr(sampler, "rank"):
        raise ValueError(
            f"{type(sampler).__name__} gives each rank its own samples, so the batches would depend on the ranks; "
            "use a sampler of the whole data set"
        )
    return sampler


def _only(samples: list[Any], collate: Callable[[Any], Any] | None = None) -> Any:
    return collate(samples[0]) if collate else samples[0]


class _Batches(data.Dataset[Any]):
    """Its indices are those of a batch of PyTorch's loader."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], is_batched: bool) -> None:
        self.dataset, self.collate_fn, self._is_batched = dataset, collate, is_batched

    def __len__(self) -> int:
        return len(self.dataset) if hasattr(self.dataset, "__len__") else 0

    def __getitem__(self, indices: Any) -> Any:
        dataset = self.dataset
        if not self._is_batched:
            return self.collate_fn(dataset[indices])
        fetch = getattr(dataset, "__getitems__", None)
        return self.collate_fn(fetch(indices) if fetch else [dataset[index] for index in indices])
