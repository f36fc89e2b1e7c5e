"""What can be worked out once for each op: which arguments it reads and writes, and how it is to be recorded."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from samebits import torch_internals as internals
from samebits.recording.model import COMPILED_REGION, FRESH, IMPORTED, IN_PLACE, OPAQUE, VIEW

_FRESH = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_VIEWS = {"_unsafe_view", "set_", "resize_", "resize_as_", "detach_", "record_stream"}
#: Views that pick elements. Other indices give other values, so theirs are worth keeping.
_SELECTING = {"slice", "select"}
#: These never read what their first argument held, which is often garbage.
_OVERWRITING = {"copy_", "fill_", "zero_", "uniform_", "normal_", "bernoulli_", "random_", "exponential_", "cauchy_"}
#: A collective may still be writing when it returns, so its tensors are digested by the next op that reads them.
_COLLECTIVES = {"c10d", "_c10d_functional", "_c10d_functional_autograd"}
#: After so many outputs come those that only the backward op reads, and that a kernel fills in part or not at all.
_OUTPUTS_BEFORE_SCRATCH = {
    **dict.fromkeys(("cudnn_batch_norm", "_batch_norm_with_update", "_batch_norm_no_update"), 3),
    **dict.fromkeys(("_cudnn_rnn", "miopen_rnn", "mkldnn_rnn_layer"), 3),
    "_ctc_loss": 1,
}
#: Their names in the schemas. Without dropout, attention leaves its seed and offset as `empty` made them.
_SCRATCH = {"philox_seed", "philox_offset", "rng_state", "unused", "reserve", "reserveSpace", "workspace", "log_alpha"}


@dataclass(frozen=True, slots=True)
class OpKind:
    """How one operator is recorded."""

    name: str
    flags: int = 0
    #: The names of the arguments, in order, and those whose tensors are written, and not read.
    arguments: tuple[str, ...] = tuple(f"argument {number}" for number in range(256))
    written: frozenset[str] = frozenset()
    unread: frozenset[str] = frozenset()
    is_random: bool = False
    is_digested: bool = True
    is_kept: bool = True
    #: False for ops that can never be the first to differ.
    is_recorded: bool = True
    #: A copy from a device with `non_blocking` returns before the host's memory is filled.
    may_copy_later: bool = False
    outputs_before_scratch: int | None = None

    def without_scratch(self, result: Any) -> Any:
        """What the op has returned, less the tensors that may hold garbage."""
        if (count := self.outputs_before_scratch) is None:
            return result
        return [*result[:count], *(x for x in result[count:] if isinstance(x, torch.Tensor) and not x.numel())]


COMPILED = OpKind(COMPILED_REGION, arguments=("input",), is_random=True)


def kind_of(op: Any) -> OpKind:
    """Worked out from its schema and its tags."""
    schema = internals.schema_arguments(op)
    if not schema:  # A higher-order op.
        return OpKind(str(op), is_recorded=op.namespace != "profiler")
    base, names = op.__name__.partition(".")[0], tuple(name for name, _, _ in schema)
    written = frozenset(name for name, writes, _ in schema if writes)
    unread = {name for name, _, is_out in schema if is_out}
    unread |= _SCRATCH.intersection(names) if op.namespace == "aten" else set()
    if base in ("lift_fresh", "lift_fresh_copy"):
        flags = IMPORTED
    elif base in _FRESH:
        flags = FRESH
    elif base in _VIEWS or op.is_view or torch.Tag.inplace_view in op.tags:
        flags = VIEW
    elif op.namespace in _COLLECTIVES:
        flags, written = OPAQUE, frozenset(names)
    else:
        flags = IN_PLACE if written else 0
    is_digested = not flags & (VIEW | FRESH | OPAQUE)
    if flags & IMPORTED or not is_digested:
        unread.update(names)
    elif base in _OVERWRITING or base.endswith("_like") or base.startswith("new_"):
        unread.add("self")
    makes_no_choice = flags == VIEW and len(names) == 1
    return OpKind(
        name=str(op),
        flags=flags,
        arguments=names,
        written=written,
        unread=frozenset(unread),
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        is_digested=is_digested,
        is_kept=is_digested or base in _SELECTING,
        is_recorded=not (makes_no_choice or base == "_local_scalar_dense" or op.namespace in ("profiler", "prim")),
        may_copy_later=base in ("_to_copy", "copy_"),
        outputs_before_scratch=_outputs_before_scratch(op, base),
    )


def _outputs_before_scratch(op: Any, base: str) -> int | None:
    if op.namespace != "aten":
        return None
    is_fused_attention = _SCRATCH.intersection(internals.names_of_returns(op))
    return 2 if is_fused_attention else _OUTPUTS_BEFORE_SCRATCH.get(base)
