"""Autocast's state, and the casts of weights that it keeps."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits import devices
from samebits.kernels import parts
from samebits.kernels.ops.matmul import only_casting
from samebits.torch_internals import autograd

_DEVICES = ("cpu", "cuda") if devices.HAS_CUDA_BUILD else ("cpu",)
#: Each kind of device for which it is on, with the dtype and whether casts are kept.
State = tuple[tuple[str, torch.dtype, bool], ...]


def state() -> State:
    return tuple(
        (each, torch.get_autocast_dtype(each), torch.is_autocast_cache_enabled())
        for each in _DEVICES
        if torch.is_autocast_enabled(each)
    )


def restore(earlier: State) -> None:
    """After a graph that has failed within a region of its own."""
    dtypes = {device: dtype for device, dtype, _ in earlier}
    for device in _DEVICES:
        torch.set_autocast_enabled(device, device in dtypes)
        torch.set_autocast_dtype(device, dtypes.get(device) or torch.get_autocast_dtype(device))


@contextlib.contextmanager
def restored(earlier: State) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device in {each[0] for each in state()}:
            stack.enter_context(torch.autocast(device, enabled=False))
        for device, dtype, keeps in earlier:
            stack.enter_context(torch.autocast(device, dtype, cache_enabled=keeps))
        yield


def places_of_weights(inputs: Sequence[Any]) -> list[int]:
    """Those of the inputs whose casts autocast would keep now."""
    keeping = {device for device, _, keeps in state() if keeps}
    weights = ((at, x) for at, x in enumerate(inputs) if isinstance(x, Tensor) and x.dtype is torch.float32)
    return [at for at, x in weights if x.device.type in keeping and autograd.is_cast_once(x)]


def kept(inputs: Sequence[Any], places: Sequence[int]) -> list[Tensor]:
    """The casts of those. Gradients from all calls in one region meet there, in 16 bits, so they are inputs too."""
    with parts.setting(only_casting, True):
        return [torch.matmul(inputs[at], inputs[at]) for at in places]
