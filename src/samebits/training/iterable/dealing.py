"""Deals the virtual workers' micro-batches out to the batches, and to the ranks that are to compute them."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from samebits.errors import ReplicaMismatchError, ReproducibilityWarning
from samebits.training import batches, ranks, tree
from samebits.training.iterable.reading import Item, Job, Reader, Snapshot, digest_of, items
from samebits.training.values import has_state

#: For each virtual worker, the micro-batches `taken` and the last of its `snapshots`; and the samples `pooled` so far.
Position = dict[str, Any]

_ENDED, _FULL, _WITH_SNAPSHOT = range(3)


class _Host(data.IterableDataset[list[Item]]):
    """The data set that PyTorch's loader is given. A real worker yields one item of each of its virtual ones."""

    def __init__(self, job: Job, starts: list[tuple[int, int, Snapshot | None]]) -> None:
        self._job, self._starts = job, starts

    def __iter__(self) -> Iterator[list[Item]]:
        info = data.get_worker_info()
        starts = self._starts[info.id :: info.num_workers] if info else self._starts
        workers = [items(self._job, *start) for start in starts]
        while workers:
            with contextlib.nullcontext() if info else batches.like_a_worker():
                found = [next(each) for each in workers]
            workers = [each for each, item in zip(workers, found, strict=True) if item.is_full]
            yield found


class Dealer(Iterator[tuple[int, list[Any]]]):
    """One pass. It gives the size of each batch and this rank's micro-batches. All ranks must take them alike."""

    def __init__(
        self, job: Job, position: Position | None, options: dict[str, Any], *, drop_last: bool, checks: bool,
        place: tuple[int, int] | None, group: Any,
    ) -> None:  # fmt: skip
        """`options` are for PyTorch's loader. `checks` reads the first samples twice, to see that they are the same.

        With a mesh, `place` is this rank's among those of its `group`. They take the micro-batches in turn.
        """
        self._job, self._drop_last, self._checks = job, drop_last, checks and not position
        self._rank, self._ranks = place or (ranks.world() if job.is_shared else (0, 1))
        self._in_turn, self._group = place is not None, group
        self._taken: list[int] = list(position["taken"]) if position else [0] * job.workers
        self._snapshots: list[Snapshot | None] = list(position["snapshots"]) if position else [None] * job.workers
        self._pooled: int = position["pooled"] if position else 0
        self._live, self._left = set(range(job.workers)), dict[int, list[Any]]()
        self._pool: list[Any] | None = None
        ours = self._share_of(job.workers)
        self._queues: dict[int, deque[Item]] = {number: deque() for number in ours}
        if ours:
            host = _Host(job, [(number, self._taken[number], self._snapshots[number]) for number in ours])
            options = {**options, "num_workers": min(options["num_workers"], len(ours)), "persistent_workers": False}
            needs_loader = options["num_workers"] or options["pin_memory"]
            self._rounds = iter(data.DataLoader(host, batch_size=None, **options) if needs_loader else host)
        if position and not has_state(job.dataset) and not self._rank:
            message = (
                f"samebits.DataLoader: {type(job.dataset).__name__} has no state_dict, so to resume, the "
                f"{sum(self._taken) * (job.size or 1):,} samples that this epoch has had are read again"
            )
            warnings.warn(message, stacklevel=1)

    def _share_of(self, count: int) -> range:
        return tree.indices(count, self._rank, self._ranks, in_turn=self._in_turn)

    def _owner(self, index: int, count: int) -> int:
        return index % self._ranks if self._in_turn else index * self._ranks // count

    def position(self) -> Position:
        """After the last batch. It is the same on all ranks."""
        return {"taken": list(self._taken), "snapshots": list(self._snapshots), "pooled": self._pooled}

    def __next__(self) -> tuple[int, list[Any]]:
        job, size = self._job, self._job.size or 1
        #: For each full micro-batch, its virtual worker, and its content if that is one of ours.
        full: list[tuple[int, Any]] = []
        while len(full) < job.workers and self._live:
            full += self._take(job.workers - len(full))
        first = self._pooled
        pooled = self._from_pool((job.workers - len(full)) * size) if len(full) < job.workers else []
        samples = len(full) * size + len(pooled)
        if not samples or (self._drop_last and samples < job.workers * size):
            raise StopIteration
        count = -(-samples // size)
        contents = self._exchanged(full, count)
        found = []
        for at in self._share_of(count) or range(self._in_turn):  # A rank without any gets the first as a spare.
            if at < len(full):
                found.append(contents[at])
            else:
                start = (at - len(full)) * size
                with batches.like_a_worker():
                    found.append(job.collated(pooled[start : start + size], "pool", first + start))
        return samples, found

    def _take(self, most: int) -> list[tuple[int, Any]]:
        """Ask the live virtual workers in their round. Some may turn out to have ended."""
        order = sorted(self._live, key=lambda number: (self._taken[number], number))
        asked = list(itertools.islice(itertools.cycle(order), most))
        ours = {at: item for at, number in enumerate(asked) if (item := self._next_of(number))}
        answers = [_ENDED] * most
        for at, item in ours.items():
            answers[at] = _WITH_SNAPSHOT if item.snapshot else _FULL
        if self._ranks > 1:
            answers = ranks.greatest(answers, self._group)
        if _WITH_SNAPSHOT in answers:
            snapshots = self._merged({at: item.snapshot for at, item in ours.items() if item.snapshot})
            if self._checks and 0 in snapshots:
                self._check_first(snapshots[0]["digest"])
            for at, snapshot in sorted(snapshots.items()):
                self._snapshots[asked[at]] = snapshot
        self._checks = False
        for number, answer in zip(asked, answers, strict=True):
            if answer == _ENDED:
                self._live.discard(number)
            else:
                self._taken[number] += 1
        return [(asked[at], ours[at].content if at in ours else None) for at in range(most) if answers[at] != _ENDED]

    def _next_of(self, number: int) -> Item | None:
        """None if it is another rank's, or has no full micro-batch left."""
        if number not in self._queues or number in self._left:
            return None
        while not self._queues[number]:
            for item in next(self._rounds):
                self._queues[item.worker].append(item)
        if not (item := self._queues[number].popleft()).is_full:
            self._left[number] = item.content
        return item if item.is_full else None

    def _from_pool(self, most: int) -> list[Any]:
        if self._pool is None:
            self._pool = [sample for _, left in sorted(self._merged(self._left).items()) for sample in left]
        samples = self._pool[self._pooled : self._pooled + most]
        self._pooled += len(samples)
        return samples

    def _exchanged(self, full: list[tuple[int, Any]], count: int) -> dict[int, Any]:
        """As long as all virtual workers are live, each rank has loaded its own, and nothing is sent."""
        ours = {at: content for at, (number, content) in enumerate(full) if number in self._queues}
        workers = self._job.workers
        astray = {at for at, (n, _) in enumerate(full) if self._owner(n, workers) != self._owner(at, count)}
        if self._in_turn and full and count < self._ranks:
            astray.add(0)
        return self._merged({at: ours[at] for at in astray & ours.keys()}) | ours if astray else ours

    def _merged(self, ours: dict[int, Any]) -> dict[int, Any]:
        return (
            {k: v for each in ranks.gathered(ours, self._group) for k, v in each.items()} if self._ranks > 1 else ours
        )

    def _check_first(self, digest: str) -> None:
        with batches.like_a_worker():
            is_same = digest_of(Reader(self._job, 0).read()) == digest
        # Under tensor and pipeline parallelism, each group of ranks reads the data set for itself.
        found = ranks.gathered((is_same, digest)) if self._job.is_shared else [(is_same, digest)]
        name = type(self._job.dataset).__name__
        if not found[0][0]:
            message = (
                f"samebits.DataLoader: {name} gives other samples each time that it is read, so the batches are not "
                "reproducible; seed its generators, or draw from the global ones"
            )
            warnings.warn(message, ReproducibilityWarning, stacklevel=1)
        elif len(set(found)) > 1:
            raise ReplicaMismatchError(
                f"{name} gives each rank other samples; the loader shares them among the ranks itself, so build the "
                "data set alike on all, give any shuffle a seed, and split it only by get_worker_info()"
            )
