"""Results from the values that a program takes out of tensors: `item`, `tolist`, `numpy`, printing and the like."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from samebits import torch_internals as internals
from samebits.probe.lines.statements import only_waits
from samebits.probe.results.collector import Results
from samebits.probe.results.contents import tensor_part
from samebits.probe.results.stamped import note_stamps
from samebits.recording.model import READOUT
from samebits.runtime import sites
from samebits.runtime.faults import current_part
from samebits.runtime.patching import transparent, wrap
from samebits.runtime.session import Session
from samebits.sources.memory import is_fresh

#: Libraries read single numbers for their own logs and timers, so only their bulk reads count (decoding, plotting).
_BULK = ("tolist", "numpy", "__array__")
_SINGLE = ("item", "__float__", "__int__", "__bool__", "__index__", "__format__", "__repr__")
#: An optimizer reads each parameter's step count, and an experiment must not see its own reads as a difference.
_NOT_THE_PROGRAM = ("torch.optim", "samebits.sources", "samebits.probe.lines")


def observe(session: Session, results: Results) -> None:
    """Wrap those methods of tensors."""
    part = current_part()

    def record(name: str, tensor: torch.Tensor, value: Any) -> None:
        whose = sites.calling_owner()
        if whose == sites.USER or (name == "__repr__" and whose == sites.STDLIB):
            site, route = sites.trace_back()
            counts = route == sites.DIRECT and not (site and only_waits(site))
        elif whose == sites.LIBRARY and name in _BULK and not session.lane.modules:
            site, route = sites.trace_back()
            counts = route != sites.THROUGH_IMPORT
        else:
            return
        if not counts or not results.wanted(READOUT) or internals.is_building_graph():
            return
        if name == "numpy" and is_fresh(tensor):
            if whose == sites.LIBRARY or tensor.numel() < 2:  # As when it is only asked for NumPy's name of a dtype.
                return
            # The array is probably there to be filled. What it holds when the program lets go of it is the result.
            write = results.reserve(READOUT, site)
            weakref.finalize(value, part.guard(lambda: write(tensor_part("", tensor))))
        else:
            results.shown(READOUT, tensor, "")
            parts = tensor_part("", tensor)
            for each in parts:  # First, since a check compares each result as soon as it arrives.
                note_stamps(session, each.digest, tensor if isinstance(value, str | list) else value)
            results.add(READOUT, parts, site)

    def reader(name: str) -> Callable[..., Any]:
        @transparent
        def read(original: Callable[..., Any], tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
            value = original(tensor, *args, **kwargs)
            # The frames between are those of the wrapper.
            if sys._getframe(3).f_globals.get("__package__") not in _NOT_THE_PROGRAM:
                record(name, tensor, value)
            return value

        return read

    for name in _BULK + _SINGLE:
        wrap(torch.Tensor, name, reader(name))
