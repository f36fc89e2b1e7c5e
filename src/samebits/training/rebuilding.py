"""Lets Accelerate's `skip_first_batches`, with which the stock Trainer resumes, go on from a `samebits.DataLoader`.

That function has no hook. It reads a loader's attributes, and builds one of PyTorch's from them, which would load
without our seeds. So it is shown other attributes than any other caller: those that make PyTorch's loader run ours.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

_CALLER = "accelerate.data_loader"


class Attribute:
    """An ordinary attribute, but for that caller, which gets the one that the loader's `_parts` has."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, loader: Any, value: Any) -> None:
        vars(loader)[self._name] = value

    def __get__(self, loader: Any, owner: type | None = None) -> Any:
        if loader is None:
            return self
        if sys._getframe(1).f_globals.get("__name__") == _CALLER:
            return loader._parts()[self._name]
        return vars(loader).get(self._name)


class Batches:
    """A `batch_sampler` whose batches each have one index, which is a task."""

    def __init__(self, loader: Any, tasks: Callable[[], Any]) -> None:
        self._loader, self._tasks, self.set_epoch = loader, tasks, loader.set_epoch

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Any:
        epoch = self._loader.epoch
        yield from ([task] for task in self._tasks())
        self.set_epoch(epoch + 1)


def only_group(loaded: list[tuple[int, list[Any]]]) -> Any:
    """The `collate_fn` for those."""
    return loaded[0][1][0]
