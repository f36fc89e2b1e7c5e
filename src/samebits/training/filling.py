"""Puts saved values into the program's own objects, so that its other names for them see them too."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from samebits import torch_internals as internals
from samebits.recording import generators
from samebits.training.values import Stateful, has_state


class Filling:
    """Entries may be one thing now, and two in the checkpoint, as after `best = model.state_dict()`. So each thing is
    filled once, a model's tensors by the model, and any further entry for it gets the saved value instead."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        #: Each keeps its thing alive, so that no other gets the address.
        self._taken = {_address(tensor): tensor for tensor in _tensors_of_models(state)}

    def restore(self, live: Any, saved: Any, path: str) -> Any:
        """Returns the value that the entry is to have."""
        if isinstance(saved, Stateful):
            if not has_state(live):
                raise ValueError(f"{path} was saved from an object, and now is a {type(live).__name__}")
            live.load_state_dict(saved.state)
            return live
        if has_state(live):
            raise ValueError(f"{path} was saved as a plain {type(saved).__name__}, and now is a {type(live).__name__}")
        if generators.is_generator(live) and generators.is_generator(saved) and self._take(live):
            generators.set_state(live, generators.state_of(saved))
            return live
        if isinstance(live, dict) and isinstance(saved, dict):
            members = {key: self.restore(live.get(key), each, f"{path}.{key}") for key, each in saved.items()}
            target = live if self._take(live) else saved
            target.clear()
            for key, each in members.items():
                target[key] = each
            return target
        if isinstance(live, list | tuple | deque) and type(live) is type(saved):
            items = [
                self.restore(live[at] if at < len(live) else None, x, f"{path}.{at}") for at, x in enumerate(saved)
            ]
            if isinstance(live, tuple):
                return type(live)(items)
            sequence: Any = live if self._take(live) else saved
            sequence.clear()
            sequence.extend(items)
            return sequence
        if any(isinstance(live, kind) and isinstance(saved, kind) for kind in (torch.Tensor, np.ndarray)):
            if (live.shape, live.dtype) == (saved.shape, saved.dtype) and self._take(live):
                with torch.no_grad():
                    live[...] = saved
                return live
            return saved.to(live.device) if isinstance(saved, torch.Tensor) else saved
        return saved

    def _take(self, live: Any) -> bool:
        is_free = _address(live) not in self._taken
        self._taken.setdefault(_address(live), live)
        return is_free


def _address(value: Any) -> int:
    if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
        return (internals.inner_tensors(value) or [value])[0].data_ptr() or id(value)
    return id(value)


def _tensors_of_models(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.nn.Module):
        yield from internals.saved_state(value).values()
    elif isinstance(value, Mapping | list | tuple):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_of_models(member)
