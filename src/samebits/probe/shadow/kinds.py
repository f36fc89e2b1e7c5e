"""What can be worked out once for each op, about running it on twins."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from samebits import torch_internals as internals
from samebits.probe.ops import kinds
from samebits.recording.model import FRESH, IMPORTED, OPAQUE, VIEW
from samebits.recording.nodes import COLLECTIVE, DRAWN, MOVED

_MOVING = {
    *("clone", "copy", "_to_copy", "cat", "stack", "repeat", "roll", "flip", "constant_pad_nd", "im2col"),
    *("index", "index_select", "gather", "embedding", "masked_select", "take", "_unsafe_index", "index_copy"),
    *("slice_backward", "select_backward", "slice_scatter", "select_scatter", "broadcast", "allgather"),
    *("masked_fill", "where", "scatter", "tril", "triu"),
}
#: Their schemas do not say that they update their statistics.
_NORMS = {"native_batch_norm", "cudnn_batch_norm", "batch_norm_update_stats"}
_STATISTICS = ("running_mean", "running_var")
#: They would wait for ever if each were waited for at once, so what they receive counts as unfollowed.
_POINT_TO_POINT = {"send", "recv", "recv_any_source", "barrier", "monitored_barrier"}
_MOST_SCALARS = 4
_SWITCHES = ("align_corners", "count_include_pad", "ceil_mode", "approximate", "rounding_mode", "eps", "negative_slope")


@dataclass(frozen=True, slots=True)
class Kind:
    """How one operator is shadowed."""

    name: str
    #: Without namespace, overload, or a trailing underscore.
    base: str
    #: Those of its nodes.
    flags: int
    positional: tuple[str, ...]
    keywords: tuple[str, ...]
    defaults: dict[str, Any]
    switch_names: tuple[str, ...]
    #: The arguments that it writes; those among them that are `out=`; those whose values it does not read.
    written: frozenset[str]
    outs: frozenset[str]
    unread: frozenset[str]
    side_effects: tuple[str, ...]
    #: It computes nothing; it allocates; it hands a tensor in from Python.
    is_view: bool
    is_fresh: bool
    is_import: bool
    #: Whether it is defined by other ops. Autograd takes those apart, unless it is off.
    is_composite: bool
    #: Whether it is a library's or the user's.
    is_custom: bool

    def scalars(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """The arguments of a call that are plain numbers or words, and the shifts of a roll."""
        named = [*zip(self.positional, args, strict=False), *kwargs.items()]
        shown = [(name, value) for name, value in named if type(value) in (int, float, str, bool) or name == "shifts"]
        return ", ".join(f"{name}={value!r}" for name, value in shown[:_MOST_SCALARS])

    def switches(self, named: dict[str, Any]) -> str:
        """Those of a call with these arguments."""
        return " ".join(str(named.get(name, self.defaults.get(name))) for name in self.switch_names)


@functools.cache
def kind_of(op: Any) -> Kind:
    """Worked out from its schema and its tags."""
    recorded, schema = kinds.kind_of(op), internals.schema_arguments(op)
    base = op.__name__.partition(".")[0].removesuffix("_")
    is_collective, keywords = recorded.flags == OPAQUE, internals.keyword_arguments(op)
    flags = MOVED if base.removeprefix("_foreach_") in _MOVING else 0
    if is_collective:
        flags |= COLLECTIVE
    elif recorded.is_random and "attention" not in base:
        flags |= DRAWN
    written = recorded.written
    if is_collective and op.namespace != "c10d":  # The functional ones have true schemas.
        written = frozenset(name for name, writes, _ in schema if writes)
    is_idle = op.namespace in ("profiler", "prim") or (is_collective and base in {"wait_tensor", *_POINT_TO_POINT})
    is_ours = op.namespace in ("aten", "prims", "higher_order") or is_collective or is_idle
    return Kind(
        name=str(op) if schema or is_ours else f"{op.namespace}.{base}",
        base=base,
        flags=flags,
        positional=tuple(name for name in recorded.arguments if name not in keywords),
        keywords=tuple(keywords),
        defaults=internals.default_arguments(op),
        switch_names=tuple(name for name in _SWITCHES if name in recorded.arguments),
        written=written if schema else frozenset(),
        outs=frozenset(name for name, _, is_out in schema if is_out),
        unread=frozenset() if is_collective else recorded.unread,
        side_effects=_STATISTICS if base in _NORMS else (),
        is_view=recorded.flags == VIEW or is_idle,
        is_fresh=recorded.flags == FRESH,
        is_import=recorded.flags == IMPORTED,
        is_composite=internals.is_composite(op),
        is_custom=not is_ours,
    )


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Those of an argument or a result."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for member in value if not isinstance(member, int) for tensor in tensors_in(member)]
    return []


def mapped(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """An argument or a result, with each tensor changed."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int):
        members = [mapped(change, member) for member in value]
        return tuple(members) if isinstance(value, tuple) else members
    return value
