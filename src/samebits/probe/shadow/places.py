"""Where an op stands, with the lines inside a custom backward, a library and a compiled graph."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

from samebits import torch_internals as internals
from samebits.probe.ops.places import Places
from samebits.recording.model import Site, label_of
from samebits.runtime import sites
from samebits.runtime.session import Lane


class Where(NamedTuple):
    """As the fields of `Node`."""

    file: str | None
    line: int | None
    module: str | None
    phase: str
    library: str | None
    caller: Sequence[Any] = ()


class GraphLine(NamedTuple):
    """What the compiler has noted of the op of its graph that is being run."""

    site: Site | None
    module: str | None
    library: str | None


class Locator:
    """Finds the `Where` of the op that is about to run."""

    def __init__(self) -> None:
        self._places = Places()
        self.in_graph: GraphLine | None = None

    def find(self, lane: Lane) -> Where:
        """Call this for views too, since their backward ops get the line of the forward one."""
        number = internals.next_node_number() - 1
        is_new = number not in lane.nodes
        (file, line, _, module), phase = self._places.find(lane, sys._getframe(1))
        user, library = _callers(sys._getframe(1))
        if phase == "backward" and user is not None:
            file, line = sites.site_of(user)
        if self.in_graph:
            site = self.in_graph.site
            file, line = site or (file, line)
            module, library = self.in_graph.module or module, self.in_graph.library
            if is_new and site:
                lane.nodes[number] = file, line, label_of(site), module
        caller = None if user is None or self.in_graph else _callers(user.f_back)[0]
        return Where(file, line, module, phase, library, sites.site_of(caller) if caller else ())


def _callers(frame: FrameType | None) -> tuple[FrameType | None, str | None]:
    """The user's innermost frame and a library's innermost line within it, as far out as autograd's engine."""
    library = None
    while frame is not None and frame.f_code.co_name != internals.BACKWARD_ENTRY[1]:
        whose = sites.owner(frame)
        if whose == sites.USER:
            return frame, library
        if whose == sites.LIBRARY and library is None:
            library = library_line(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None, library


def library_line(file: str, line: int) -> str:
    """With the path from the package on."""
    return f"{file.rpartition('-packages/')[2]}:{line}"
