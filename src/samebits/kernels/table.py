"""The table of ops that are ours. The modules in `ops/` fill it.

An entry is named after an op, without overload, and its function takes the arguments of all the op's overloads. The
in-place and `out=` forms are derived from it. The function returns `NotImplemented` for arguments on which the stock
kernel is exact (integers, say), and raises `Unsupported` for those that nothing here can serve.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from samebits import devices

Function = TypeVar("Function", bound=Callable[..., Any])


class Entry(NamedTuple):
    function: Callable[..., Any]
    #: Whether it is built from other ops, and reported as decomposed.
    decomposed: bool = False
    #: Whether it stands above autograd, which then differentiates the ops that it calls.
    composite: bool = False
    #: Whether it takes the tensor to write to, as the keyword `into`, so that the in-place form needs no copy.
    writes: bool = False
    #: Whether it must be told the dtype of `out`, because its arguments don't imply one.
    needs_dtype: bool = False


ENTRIES: dict[str, Entry] = {}
_ON_CUDA: dict[str, Entry] = {}

#: PyTorch wraps a number in a tensor of this dtype, but a kernel in Python gets the number.
WRAPPED = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

#: The kernels that ours replace, by the full name of the overload and the dispatch key.
replaced: dict[tuple[str, str], Callable[..., Any]] = {}


def stock(name: str, x: torch.Tensor) -> Callable[..., Any]:
    """PyTorch's kernel for the device of `x`."""
    return replaced[name, "CUDA" if x.is_cuda else "CPU"]


def entries(key: str) -> dict[str, Entry]:
    return _ON_CUDA if key.endswith("CUDA") or devices.IS_INTERPRETING else ENTRIES


def op(*names: str, **options: bool) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        ENTRIES.update(dict.fromkeys(names, Entry(function, **options)))
        for name in names:
            _ON_CUDA.setdefault(name, ENTRIES[name])
        return function

    return register


def on_cuda(*names: str, **options: bool) -> Callable[[Function], Function]:
    """For an op whose stock kernel is portable on the CPU, and gives other bits on a GPU."""

    def unless_on_the_cpu(function: Function, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if not devices.is_really_on_the_cpu():
            return function(*args, **kwargs)
        return ENTRIES[name].function(*args, **kwargs) if name in ENTRIES else NotImplemented

    def register(function: Function) -> Function:
        for name in names:
            _ON_CUDA[name] = Entry(functools.partial(unless_on_the_cpu, function, name), **options)
        return function

    return register


def decomposed(*names: str) -> Callable[[Function], Function]:
    return op(*names, decomposed=True)


def composite(*names: str) -> Callable[[Function], Function]:
    return op(*names, decomposed=True, composite=True)
