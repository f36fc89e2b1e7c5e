"""Gives each batch of a loader a lane of its own, whichever worker makes it, so that worker counts can be compared."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from samebits import torch_internals as internals
from samebits.recording.hashing import hash_text
from samebits.recording.model import WORKER
from samebits.runtime.patching import transparent, wrap
from samebits.runtime.session import Session


def follow(session: Session) -> None:
    """Switch lanes around each fetch of a batch."""
    #: By the `id` of a data set, the seed of the pass over it that began last, which stands for the epoch.
    passes: dict[int, int] = {}

    def begin(original: Callable[..., None], iterator: Any, loader: Any) -> None:
        original(iterator, loader)
        passes[id(loader.dataset)] = getattr(iterator, internals.LOADER_SEED)

    @transparent
    def fetch(original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        outer, worker = session.lane, torch.utils.data.get_worker_info()
        epoch = worker.seed - worker.id if worker else passes.get(id(fetcher.dataset))
        name = f"batch-{hash_text(f'{session.last_rank} {epoch} {indices}')}"
        number = outer.count(name)
        if worker and isinstance(fetcher.dataset, torch.utils.data.IterableDataset):  # Its workers take turns.
            number = number * worker.num_workers + worker.id
        # It shares the counts and the stream of the outer lane, so pinned generators get what they would in a run.
        session.lane = dataclasses.replace(outer, name=f"{name}-{number}", role=WORKER, step=0, _step_counts={})
        try:
            return original(fetcher, indices)
        finally:
            session.lane = outer

    wrap(internals.loader_iterator_base(), "__init__", begin)
    for fetcher in internals.loader_fetchers():
        wrap(fetcher, "fetch", fetch)
