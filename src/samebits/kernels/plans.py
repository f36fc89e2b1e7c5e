"""What has been worked out for a list of tensors, such as a model's weights, for as long as they keep their forms."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor

from samebits import torch_internals

Plan = TypeVar("Plan")
_MOST = 1024


class Plans(Generic[Plan]):
    def __init__(self, make: Callable[..., Plan | None]) -> None:
        """`make` takes the tensors and the settings, and may look at everything but values and addresses."""
        self._make = make
        self._known: dict[Hashable, tuple[Callable[..., bool], Plan | None]] = {}

    def get(self, tensors: Sequence[Tensor], *settings: Any) -> Plan | None:
        """None unless there are some, and they are ordinary and distinct."""
        if not (tensors and torch_internals.is_ordinary(tensors[0])):
            return None
        key = len(tensors), tensors[0].shape, tensors[0].dtype, settings
        if (known := self._known.get(key)) and known[0](*tensors):
            return known[1]
        if not (
            all(map(torch_internals.is_ordinary, tensors)) and (check := torch_internals.form_check(tensors))(*tensors)
        ):
            return None
        if len(self._known) > _MOST:
            self._known.clear()
        self._known[key] = check, (plan := self._make(tensors, *settings))
        return plan
