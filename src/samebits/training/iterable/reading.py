"""One virtual worker: its copy of the data set, its generators, and the snapshots from which it resumes."""

from __future__ import annotations

import copy
import functools
import itertools
import mmap
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch

from samebits import torch_internals as internals
from samebits.errors import ReproducibilityWarning
from samebits.recording import generators
from samebits.recording.fingerprints import fingerprint
from samebits.training import streams
from samebits.training.values import has_state

#: A resume reads at most this many micro-batches of each virtual worker again.
_BETWEEN_SNAPSHOTS = 32
_DEPTH = 64

#: How many micro-batches came before it, the digest of the next one, and the states, if the data set has one.
Snapshot = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """What the virtual workers of one epoch have in common."""

    dataset: Any
    collate: Callable[[Any], Any]
    start: Callable[[int], None] | None
    seed: int
    epoch: int
    workers: int
    #: The samples in a micro-batch, or None if a sample is a batch by itself.
    size: int | None
    #: Whether the ranks share the virtual workers out, so that the data set must not split itself among them too.
    is_shared: bool

    def collated(self, samples: list[Any], *name: object) -> Any:
        """Under a random stream of that name."""
        if self._may_draw:
            streams.enter("collate", self.seed, self.epoch, *name)
        return self.collate(samples if self.size else samples[0])

    @functools.cached_property
    def _may_draw(self) -> bool:
        """Seeding takes about as long as PyTorch's own collating, which draws nothing."""
        return not internals.is_stock_collate(self.collate)


class Item(NamedTuple):
    """A micro-batch, or else the samples that are left at the end."""

    worker: int
    is_full: bool
    content: Any
    snapshot: Snapshot | None = None


class _Info:
    """What `get_worker_info` returns. It notes whether the data set asks for the number of workers."""

    def __init__(self, number: int, workers: int, dataset: Any) -> None:
        self.id, self.seed, self.dataset = number, torch.initial_seed(), dataset
        self.workers, self.was_asked = workers, False

    @property
    def num_workers(self) -> int:
        self.was_asked = True
        return self.workers


class Reader:
    """Changes the global generators. The data set finds them as it left them, as it would in a process of its own."""

    def __init__(self, job: Job, number: int, snapshot: Snapshot | None = None) -> None:
        self._size, self._has_read, self._generators = job.size or 1, False, streams.Private()
        with self._generators:
            streams.enter("virtual worker", job.seed, job.epoch, number)
            self._dataset = _copy_for(job)
            self._info = _Info(number, job.workers, self._dataset)
            with internals.as_loader_worker(self._info):
                if job.start:
                    job.start(number)
                if snapshot:
                    self._dataset.load_state_dict(copy.deepcopy(snapshot["dataset"]))
                self._samples = iter(self._dataset)
            if snapshot:
                streams.set_states(snapshot["generators"])

    def read(self) -> list[Any]:
        """Those of the next micro-batch."""
        with self._generators, internals.as_loader_worker(self._info):
            samples = list(itertools.islice(self._samples, self._size))
        if not (self._has_read or self._info.was_asked):  # It does not split itself, so the first worker has it all.
            self._info.workers = 1
            return [] if self._info.id else samples
        self._has_read = True
        return samples

    def states(self) -> Snapshot:
        """Nothing, if the data set cannot save its own."""
        if not has_state(self._dataset):
            return {}
        with self._generators, internals.as_loader_worker(self._info):
            return {"dataset": copy.deepcopy(self._dataset.state_dict()), "generators": streams.states()}


def items(job: Job, number: int, taken: int, snapshot: Snapshot | None) -> Iterator[Item]:
    """Those of one virtual worker, after the first `taken`. The last is not full."""
    reader = _resumed(job, number, taken, snapshot) if snapshot else Reader(job, number)
    for at in itertools.count(taken):
        is_due = at % _BETWEEN_SNAPSHOTS == 0
        states = reader.states() if is_due and at else {}
        if len(samples := reader.read()) < (job.size or 1):
            yield Item(number, False, samples)
            return
        snapshot = {"at": at, "digest": digest_of(samples), **states} if is_due else None
        yield Item(number, True, job.collated(samples, number, at), snapshot)


def _resumed(job: Job, number: int, taken: int, snapshot: Snapshot) -> Reader:
    """The snapshot is of a micro-batch that was taken, so its digest shows whether the same samples come again."""
    if "dataset" in snapshot and digest_of((reader := Reader(job, number, snapshot)).read()) != snapshot["digest"]:
        _warn(job, "has a state_dict that does not bring the same samples back, so the epoch is read again up to here")
        snapshot = {"at": snapshot["at"], "digest": snapshot["digest"]}
    if "dataset" not in snapshot:
        reader = Reader(job, number)
        for _ in range(snapshot["at"]):
            reader.read()
        if digest_of(reader.read()) != snapshot["digest"]:
            _warn(job, "gives other samples than before it was saved, so this resume is not exact")
    for _ in range(snapshot["at"] + 1, taken):
        reader.read()
    return reader


def _warn(job: Job, what: str) -> None:
    warnings.warn(f"samebits.DataLoader: {type(job.dataset).__name__} {what}", ReproducibilityWarning, stacklevel=1)


def digest_of(value: Any) -> str:
    """An object that has no fingerprint counts by its array, as an image does, or else by its class."""
    try:
        return fingerprint(value)
    except (TypeError, ValueError):
        if isinstance(value, dict | list | tuple):
            return fingerprint([digest_of(each) for each in (value.values() if isinstance(value, dict) else value)])
        is_image = hasattr(value, "__array_interface__")
        return fingerprint(numpy.asarray(value).tobytes() if is_image else type(value).__name__)


def _copy_for(job: Job) -> Any:
    """A virtual worker may change its data set in any way, so only what is mapped or read-only is shared."""
    shared = {id(each): each for each in _parts(job.dataset) if _is_shared(each)}
    try:
        dataset = copy.deepcopy(job.dataset, shared)
    except TypeError as error:
        raise TypeError(
            f"samebits.DataLoader gives each virtual worker a copy of {type(job.dataset).__name__}, but {error}; "
            "open files and make iterators in __iter__"
        ) from error
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(job.epoch)
    if "datasets" in sys.modules:
        from samebits.training.iterable import hub

        hub.adapt(_parts(dataset), is_shared=job.is_shared)
    if "webdataset" in sys.modules:
        from samebits.training.iterable import shards

        shards.adapt(_parts(dataset), job.seed, job.epoch, is_shared=job.is_shared)
    return dataset


def _parts(dataset: Any) -> list[Any]:
    return [each for _, each in generators.reachable({"dataset": dataset}, depth=_DEPTH)]


def _is_shared(value: object) -> bool:
    is_read_only = isinstance(value, numpy.ndarray) and not value.flags.writeable
    return is_read_only or isinstance(value, numpy.memmap | mmap.mmap)
