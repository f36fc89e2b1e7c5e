"""Turns tensors into nodes, and sends those to the trial's recording."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Iterable
from typing import Any

import torch

from samebits.probe.shadow import sums
from samebits.probe.shadow.places import Where
from samebits.probe.shadow.sums import is_float
from samebits.probe.shadow.twins import Twins, geometry_of, overlap, whole
from samebits.recording.nodes import DRAWN, LOADED, MOVED, SOURCE, UNFOLLOWED, Node, Nodes, Sample
from samebits.runtime.session import Session, now

_BATCH, _MOST_WRITERS = 512, 64
#: The size of a sample: of a node in detail, and of one that is sampled wherever it is.
DETAILED, BRIEF = 4096, 128
#: Unless a plan names the ops to look at closely, it is the first ones, up to this many elements and ops.
_FIRST_ELEMENTS, _FIRST_OPS = 1 << 24, 5_000
#: Where it does, their samples have about this many values in all.
_VALUES_IN_WINDOW = 1 << 24


def roundoff(dtype: torch.dtype) -> float:
    """The greatest relative error of rounding to it."""
    return torch.finfo(dtype).eps / 2 if dtype.is_floating_point or dtype.is_complex else 0.0


class Graph:
    """The nodes of one process."""

    def __init__(self, session: Session) -> None:
        self.session, self._window = session, session.plan.observe.detail
        self._rounded = frozenset(session.plan.observe.rounded)
        self.restart()

    def restart(self) -> None:
        """This is another process now."""
        self.twins, self._lock, self._numbers = Twins(), threading.RLock(), itertools.count()
        self._rows: list[Any] = []
        self._samples: list[bytes] = []
        self._path: str | None = None
        self._offset = self._elements = 0
        #: How many ops have run, and how many of them made a choice by the value of a float.
        self.position = self.choices = 0
        #: The errors of the latest node, and of the latest tensor that went to NumPy.
        self._last_error = self.exported_error = 0.0

    @property
    def sample_size(self) -> int:
        """For the op at hand. 0 if it is not looked at closely."""
        if self._window is None:
            return DETAILED if self._elements < _FIRST_ELEMENTS and self.position < _FIRST_OPS else 0
        first, last = self._window
        return min(DETAILED, _VALUES_IN_WINDOW // (last - first + 1)) if first <= self.position <= last else 0

    @property
    def is_rounding(self) -> bool:
        """Whether the op at hand is a cast whose twin is to be rounded too."""
        return self.position in self._rounded

    def read(self, tensor: torch.Tensor, where: Where) -> tuple[torch.Tensor, list[Node]]:
        """The twin of a tensor, or an integer one itself, and the nodes that wrote it."""
        twins = self.twins
        copy = twins.copy_of(tensor)
        is_stale = twins.is_stale(tensor, copy)
        if is_stale and copy.is_fresh and not whole(tensor).any():  # A pinned run fills fresh memory with zeros.
            is_stale = False
        if (is_stale or not (copy.writers or copy.is_fresh)) and copy.size:
            earlier = twins.other_writers(tensor)
            is_computed = copy.is_fresh or any(not node.flags & LOADED for node in earlier)
            self._add_whole(tensor, where, earlier, is_computed=is_computed)
        elif len(copy.writers) > _MOST_WRITERS:
            real = whole(tensor)
            twin = twins.view(real, copy) if is_float(real) else real
            copy.writers = {None: self.add("aten.copy_.default", MOVED, copy.writers.values(), where, real, twin)}
        writers = list(copy.writers.values())
        if len(writers) > 1:
            geometry = geometry_of(tensor)
            writers = [node for written, node in copy.writers.items() if overlap(written, geometry)]
        return twins.view(tensor, copy) if is_float(tensor) else tensor, writers

    def _add_whole(self, tensor: torch.Tensor, where: Where, earlier: list[Node], *, is_computed: bool) -> None:
        """A storage whose values no op has made."""
        copy = self.twins.copy_of(tensor)
        real = whole(tensor) if geometry_of(tensor) else tensor
        twin = self.twins.view(real, copy) if is_float(real) else real
        if is_computed:
            name, flags, blur = "native code", UNFOLLOWED, max(self._last_error, self.exported_error)
        else:
            name, flags, blur = "input", LOADED, self.exported_error
        copy.writers, copy.is_fresh = {None: self.add(name, flags, earlier, where, real, twin, blur=blur)}, False

    def wrote(self, tensor: torch.Tensor, node: Node) -> None:
        """From now on, whatever reads this part of the storage depends on `node`."""
        copy, geometry = self.twins.copy_of(tensor), geometry_of(tensor)
        if geometry is None:
            copy.writers.clear()
        copy.writers.pop(geometry, None)
        copy.writers[geometry] = node
        self.twins.restamp(tensor, copy)

    def add(
        self,
        op: str,
        flags: int,
        inputs: Iterable[Node],
        where: Where,
        real: torch.Tensor | None,
        twin: torch.Tensor,
        *,
        size: int = 0,
        like: Node | None = None,
        **fields: Any,
    ) -> Node:
        """`size` asks for a sample. `like` is a node with the same elements. Inside an op there is no `real` tensor."""
        by_number, shown = {node.number: node for node in inputs}, twin if real is None else real
        numbers = sums.as_numbers(twin)
        values = sums.flat(numbers)
        is_source = flags & SOURCE
        size = max(size, self.sample_size, BRIEF if is_source else 0)
        if "error" not in fields and real is None:
            fields["error"] = max((node.error for node in by_number.values()), default=0.0)
        elif "error" not in fields and real is not None and is_float(real):
            fields["error"] = like.error if like else sums.error_of(real, twin)
        if is_source and is_float(shown):
            fields["blur"] = max(fields.get("blur", 0.0), roundoff(shown.dtype))
        if flags & DRAWN and (not is_float(shown) or "bernoulli" in op):
            fields["order"] = sums.order_of(numbers)
        sample = like.sample if like else None
        if size and len(values) and not sample:
            sample = self._keep(*sums.sample_of(values, size))
        node = Node(
            next(self._numbers),
            now(),
            self.position,
            self.session.lane.step,
            op,
            flags,
            list(by_number),
            *where,
            str(shown.dtype).removeprefix("torch."),
            list(shown.shape),
            like.sums if like else sums.sums_of(values),
            sample,
            grain=max(roundoff(shown.dtype), *(node.grain for node in by_number.values()), 0.0),
            **fields,
        )
        if real is not None and not node.kind:
            self._elements += len(values)
            self._last_error = node.error if 0 < node.error < 1 else self._last_error
        self._rows.append(node)
        if len(self._rows) >= _BATCH:
            self.flush()
        return node

    def _keep(self, values: Any, reach: int) -> Sample:
        with self._lock:
            self._samples.append(values.tobytes())
            self._offset += len(values)
            return Sample(self._offset - len(values), len(values), reach)

    def flush(self) -> None:
        """Send the nodes that are waiting."""
        with self._lock:
            rows, samples, self._rows, self._samples = self._rows, self._samples, [], []
            if rows and (folder := self.session.folder):
                self._path = self._path or os.path.join(folder, f"{os.getpid()}-{now()}.samples")
                file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
                with open(file, "ab") as stream:
                    stream.writelines(samples)
                self.session.report(Nodes(self._path, self.session.rank, rows))
