"""Runs one op many times on the inputs that the program gave it: as it is, and then on each core alone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from samebits.probe.ops.kinds import OpKind
from samebits.probe.results.contents import parts_of
from samebits.recording import generators
from samebits.recording.facts import Replays, signature
from samebits.runtime import processors
from samebits.runtime.session import now

_LEAST, _MOST = 8, 100
#: What the replays beyond the least may take in all.
_NANOSECONDS = 10**10


def replay(kind: OpKind, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Replays:
    """Its arguments and the generators are left as they were."""
    arguments = (*args, *kwargs.values())
    own = [(each, each.get_state()) for each in arguments if isinstance(each, torch.Generator)]
    is_on_cpu = all(each.is_cpu for each in arguments if isinstance(each, torch.Tensor))
    cores = processors.cores() if is_on_cpu else []

    def once() -> str:
        named = dict(zip(kind.arguments, args, strict=False)) | kwargs
        copies = {name: _copied(named[name]) for name in kind.written if name in named}
        values = list((named | copies).items())
        with generators.restored() if kind.is_random else contextlib.nullcontext():
            result = op(*(value for _, value in values[: len(args)]), **dict(values[len(args) :]))
        for generator, state in own:
            generator.set_state(state)
        return signature(part.digest for each in (result, *copies.values()) for part in parts_of(each, later=False))

    def many() -> list[str]:
        found: list[str] = []
        deadline = now() + _NANOSECONDS // (1 + len(cores))
        while len(found) < _LEAST or (len(found) < _MOST and now() < deadline):
            found.append(once())
        return found

    together, by_core = many(), {}
    for core in cores:
        with contextlib.suppress(OSError), processors.alone_on(core):
            by_core[str(core)] = many()
    return Replays(torch.get_num_threads() if is_on_cpu else 0, together, by_core)


def _copied(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_copied(each) for each in value]
    return value.detach().clone() if isinstance(value, torch.Tensor) else value
