"""Triton functions made from formulas. A kernel takes them as constants."""

from __future__ import annotations

import functools
import hashlib
import linecache
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels.lang.memory import STORED_AS, canonical, narrowed, widened, working_dtype
from samebits.kernels.lang.to_triton import Source
from samebits.kernels.lang.values import Type, Value, graph_of

_AS_INTEGERS = {
    torch.bfloat16: torch.int16,
    torch.float16: torch.int16,
    torch.bool: torch.int8,
    torch.uint8: torch.int8,
}


def jitted(parameters: Sequence[str], body: str, **options: Any) -> Any:
    """Triton reads a function's source from its file, and tells functions in one kernel apart by name."""
    name = "formula_" + hashlib.sha256(f"{parameters}{body}".encode()).hexdigest()[:16]
    text, path = f"def {name}({', '.join(parameters)}):\n{body}\n", f"<samebits {name}>"
    linecache.cache[path] = (len(text), None, text.splitlines(True), path)
    namespace = {"tl": tl, "__name__": __name__}
    exec(compile(text, path, "exec"), namespace)
    return triton.jit(namespace[name], **options)


@functools.cache
def function_of(formula: Callable[..., Any], *types: Type) -> Any:
    """The formula takes values of these types, and returns one value or a tuple."""
    parameters, source = [f"x{number}" for number in range(len(types))], Source()
    source.line(f"return {', '.join(source.compute(graph_of(formula, *types), parameters))}")
    return jitted(parameters, source.text())


def element_of(dtype: torch.dtype) -> Type:
    """The type in which values of this dtype are computed."""
    return STORED_AS[working_dtype(dtype)]


def to_memory(dtype: torch.dtype, x: Value) -> Value:
    """The value as a tensor of this dtype stores it."""
    x = x.to(element_of(dtype))
    return canonical(x) if dtype.itemsize > 2 else narrowed(dtype, x)


@functools.cache
def reader(dtype: torch.dtype, element: Type) -> Any:
    """A Triton function from a stored value to one of that type."""
    return function_of(lambda x: widened(dtype, x).to(element), STORED_AS[dtype])


@functools.cache
def storer(dtype: torch.dtype, element: Type) -> Any:
    """The inverse of `reader`."""
    return function_of(functools.partial(to_memory, dtype), element)


def raw(x: Tensor) -> Tensor:
    """As `reader` and `storer` see it."""
    return x.view(_AS_INTEGERS[x.dtype]) if x.dtype in _AS_INTEGERS else x
