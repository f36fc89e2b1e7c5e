"""Random ops on DTensors. Every rank takes the key that one process would, and draws by position in the whole.

DTensor's own way is never entered. On CUDA it restores the CPU's generator after each op, so all would get one key.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import torch

from samebits.kernels import parts
from samebits.runtime import patching
from samebits.torch_internals.distributed import DTENSOR_FACTORY, Handler, is_sharded, local, placed

_NAMES = """
_standard_gamma bernoulli bernoulli_ binomial cauchy_ exponential_ geometric_ log_normal_ native_dropout normal_ poisson
rand_like randint_like randn_like random_ uniform_
"""
_PACKETS = [getattr(torch.ops.aten, name) for name in _NAMES.split()]
#: Each draws one number for each element of its first argument.
BY_ELEMENT = frozenset(getattr(each, name) for each in _PACKETS for name in each.overloads() if "out" not in name)


def _draw(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x, *rest = args
    mesh, placements = x.device_mesh, x.placements
    with torch.no_grad():
        rest = [local(each.redistribute(placements=placements)) if is_sharded(each) else each for each in rest]
    with parts.setting(parts.drawn, parts.part_of(x)):
        results = op(local(x), *rest, **kwargs)
    if isinstance(results, tuple):
        return tuple(placed(each, mesh, placements, x.shape) for each in results)
    return x if op.overloadpacket.__name__.endswith("_") else placed(results, mesh, placements, x.shape)


def take_over_factories(changes: contextlib.ExitStack) -> None:
    """`torch.distributed.tensor.rand` and `randn`, which go past the handlers."""
    fills = {torch.rand: "uniform_", torch.randn: "normal_"}

    def make(original: Callable[..., Any], factory: Any, *args: Any, **kwargs: Any) -> Any:
        if factory not in fills:
            return original(factory, *args, **kwargs)
        made = original(torch.empty, *args, **kwargs)
        getattr(made.detach(), fills[factory])()
        return made

    changes.callback(patching.wrap(importlib.import_module(DTENSOR_FACTORY[0]), DTENSOR_FACTORY[1], make))


HANDLERS: dict[Any, Handler] = dict.fromkeys(BY_ELEMENT, _draw)
