"""The number of a loader's workers. Setting 1 gives it one more, and 2 none, or two if it had none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from samebits import causes
from samebits.recording.facts import Source
from samebits.recording.model import Site
from samebits.runtime import sites
from samebits.runtime.imports import when_imported
from samebits.runtime.patching import wrap
from samebits.runtime.session import Session

COUNT = Source(
    "worker-count",
    causes.Cause("worker-count", causes.ARGUMENTS),
    meaning="what this loader yields depends on its number of workers",
    pin="that number",
    fix="draw each sample's random numbers from a generator seeded by the epoch and the index, as samebits.DataLoader "
    "does, and let an iterable data set yield the same order for any number of workers",
    axis="workers",
)

_MADE_AT = "_samebits_made_at"


class WorkerCounts(NamedTuple):
    """Those of one loader, by setting."""

    usual: int
    more: int
    other: int


def install(session: Session) -> None:
    """Make each loader a knob."""

    def patch(torch: Any) -> None:
        from samebits.axes.workers import batches

        _patch(session, torch.utils.data.DataLoader)
        batches.follow(session)

    when_imported("torch", patch)


def _counts(loader: Any) -> WorkerCounts:
    count: int = loader.num_workers
    if count and (loader.persistent_workers or loader.timeout):  # These need a worker.
        return WorkerCounts(count, count + 1, 1 if count > 1 else 3)
    return WorkerCounts(count, count + 1, 0 if count else 2)


def _patch(session: Session, cls: Any) -> None:
    from samebits.torch_internals import LOADER_MAKE_ITERATOR

    def construct(original: Callable[..., None], loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        setattr(loader, _MADE_AT, tuple(sites.trace_back()[0] or ()))
        if getattr(type(loader), LOADER_MAKE_ITERATOR) is not getattr(cls, LOADER_MAKE_ITERATOR):
            session.cannot_observe(f"other numbers of workers for {type(loader).__name__}, which starts its own")

    def make_iterator(original: Callable[[Any], Any], loader: Any) -> Any:
        """The loader keeps its own count, since libraries rebuild loaders from their attributes."""
        site = Site(*made_at) if (made_at := getattr(loader, _MADE_AT, None)) else sites.trace_back()[0]
        counts, prefetch = _counts(loader), loader.prefetch_factor
        session.report_once(counts)
        loader.num_workers, loader.prefetch_factor = counts[session.turn(COUNT, site, sites.DIRECT)], prefetch or 2
        try:
            return original(loader)
        finally:
            loader.num_workers, loader.prefetch_factor = counts[0], prefetch

    wrap(cls, "__init__", construct)
    wrap(cls, LOADER_MAKE_ITERATOR, make_iterator)
