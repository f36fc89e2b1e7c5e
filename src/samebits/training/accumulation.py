"""Exact gradient accumulation inside a framework's own loop, and what a resume of that needs."""

from __future__ import annotations

import io
import json
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch

from samebits.errors import CheckpointError, ReproducibilityWarning
from samebits.runtime.portability import is_portable
from samebits.training import streams, values
from samebits.training.feed import Feed, Turn
from samebits.training.parallel import DataParallel
from samebits.training.ranks import copy_from_first, world

_STATE_VERSION = 1
#: Digesting the model costs a pass over it.
_CHECK_EVERY = 100


def warn(message: str) -> None:
    """On one rank."""
    if world()[0] == 0:
        warnings.warn(f"samebits: {message}", ReproducibilityWarning, stacklevel=2)


def warn_of_plateau(name: str) -> None:
    """For a part of the program that goes by a validation metric."""
    warn(f"{name} follows a metric that may depend on the number of ranks, and then so do the weights")


def pin_threads() -> None:
    """For training on the CPU. Launchers share the cores out among the ranks, and rounding depends on the count."""
    if not is_portable():
        count = int(os.environ.setdefault("OMP_NUM_THREADS", "1").partition(",")[0] or 1)
        if count != torch.get_num_threads():
            warn(f"training on {count} CPU thread(s), as on any number of ranks; set OMP_NUM_THREADS for another count")
        torch.set_num_threads(count)


class Accumulation:
    """The framework weights each loss as one process would, and calls `begin` and `run` for each turn of a `Feed`.

    Each turn has its own stream of the global generators, and so has all that comes between two batches.
    """

    def __init__(self, model: torch.nn.Module, seed: int) -> None:
        if world()[1] > 1:  # As DistributedDataParallel does.
            for tensor in (*model.parameters(), *model.buffers()):
                copy_from_first(tensor)
        self._parallel, self.seed = DataParallel(model, check_every=_CHECK_EVERY), seed
        #: The one that has begun, until it has been run.
        self.turn: Turn | None = None

    def begin(self, feed: Feed) -> Turn:
        """Before anything draws for the next micro-batch."""
        self._feed, self.turn = feed, (turn := feed.turns.popleft())
        if turn.is_first:
            self._step = self._parallel._begin(turn.batch)
        streams.enter("turn", self.seed, *turn.batch._name, turn.place, devices=True)
        return turn

    def run(self, backward: Callable[[], torch.Tensor | None]) -> torch.Tensor | None:
        """`backward` returns its weighted loss. The last turn sets the gradients, and returns the losses' sum."""
        turn, step, total, self.turn = self.turn, self._step, None, None
        assert turn is not None
        with step:
            loss = backward()
            step.take(turn.place, torch.zeros(()) if loss is None else loss)
            if turn.is_last:
                with torch.no_grad():
                    total = step.finish()
        if turn.is_last:
            self._feed.trained_on(turn)
            streams.enter("between", self.seed, *turn.batch._name, devices=True)
        return total


def state_text(seed: int, feeds: dict[int, Feed], **more: Any) -> str:
    """As JSON, for a framework's checkpoint. It is the same on all ranks, but for the generators."""

    def keep(path: str, tensor: torch.Tensor) -> Any:
        torch.save(tensor.detach().cpu().clone(), file := io.BytesIO())
        return {"is": "tensor", "of": values.encode(file.getvalue(), path, keep)}

    state = {
        "seed": seed,
        "threads": None if is_portable() else torch.get_num_threads(),
        "generators": streams.states(),
        "loaders": {number: (feed.layout(), feed.position) for number, feed in feeds.items()},
    }
    return json.dumps({"version": _STATE_VERSION, "state": values.encode(state | more, "state", keep)})


def read_state(text: str, device: torch.device) -> dict[str, Any]:
    """Undoes `state_text`."""

    def tensor_of(node: dict[str, Any]) -> Any:
        return torch.load(io.BytesIO(decoder.decode(node["of"])), weights_only=True)

    decoder = values.Decoder(tensor_of)
    try:
        whole = values.parsed(text.encode())
        if whole["version"] != _STATE_VERSION:
            raise CheckpointError(f"the checkpoint has version {whole['version']}; upgrade samebits to read it")
        state: dict[str, Any] = decoder.decode(whole["state"])
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"what samebits has added to the checkpoint is damaged: {error}") from error
    if device.type == "cpu" and not is_portable() and state["threads"] not in (None, torch.get_num_threads()):
        warn(f"the thread count was {state['threads']} and is {torch.get_num_threads()}, so this resume is not exact")
    return state
