"""The table of ops that are ours. The modules in `ops/` fill it.

An entry is named after an op, without overload and, if it is aten's, without namespace. Its function takes the
arguments of all the op's overloads. The in-place and `out=` forms are derived from it. The function returns
`NotImplemented` for arguments on which the stock kernel is exact (integers, say), and raises `Unsupported` for those
that nothing here can serve.
"""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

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
#: For the ops whose stock kernel is portable on the CPU, and gives other bits on a GPU.
ON_CUDA: dict[str, Entry] = {}

#: For arguments that are complex, where the op's own entry has raised `Unsupported`.
ON_COMPLEX: dict[str, Entry] = {}

#: PyTorch wraps a number in a tensor of this dtype, but a kernel in Python gets the number.
WRAPPED = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

#: The kernels that ours replace, by the full name of the overload and the dispatch key.
replaced: dict[tuple[str, str], Callable[..., Any]] = {}


def stock(name: str, x: torch.Tensor) -> Callable[..., Any]:
    """PyTorch's kernel for the device of `x`."""
    return replaced[name, "CUDA" if x.is_cuda else "CPU"]


def entries(key: str) -> Mapping[str, Entry]:
    """Those for a dispatch key."""
    return ChainMap(ON_CUDA, ENTRIES) if key.endswith("CUDA") else ENTRIES


def _registering(table: dict[str, Entry], *names: str, **options: bool) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        table.update(dict.fromkeys(names, Entry(function, **options)))
        return function

    return register


#: Decorators, which take the names of ops and the fields of `Entry`.
op, on_cuda = functools.partial(_registering, ENTRIES), functools.partial(_registering, ON_CUDA)
on_complex = functools.partial(_registering, ON_COMPLEX, decomposed=True)
decomposed = functools.partial(op, decomposed=True)
composite = functools.partial(decomposed, composite=True)
