"""Put our ops in the place of PyTorch's kernels, with their in-place and `out=` forms, and take them away again."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from samebits import torch_internals
from samebits.kernels import refusal, table
from samebits.kernels.backend import converted
from samebits.kernels.operands import FLOATS, promoted
from samebits.kernels.routes import AS_ON_THE_CPU, Route, base_name, routes

Kernel = Callable[..., Any]

_in_force: dict[tuple[str, str], Route] = {}


@contextlib.contextmanager
def overridden() -> Iterator[None]:
    """Inside another, it takes the ops that have been registered since."""
    chosen, overrides = [route for route in routes() if route[:2] not in _in_force], torch_internals.Overrides()
    for route in chosen:
        key = route.key.replace("CUDA", "CPU") if route.entry == AS_ON_THE_CPU else route.key
        table.replaced[route.name, route.key] = torch_internals.current_kernel(route.name, key)
    try:
        overrides.add((route.name, route.key, _kernel(route)) for route in chosen)
        _in_force.update((route[:2], route) for route in chosen)
        yield
    finally:
        for route in chosen:
            _in_force.pop(route[:2], None)
        overrides.reset()


def kernel_for(name: str, key: str) -> Kernel | None:
    """Ours for that overload, to be called without the dispatcher."""
    route = _in_force.get((name, key))
    return route and _kernel(route)


def function_for(name: str, key: str) -> Kernel | None:
    """The same, but it returns `NotImplemented` or raises `Unsupported` where that would turn elsewhere."""
    route = _in_force.get((name, key))
    if route is None or route.entry is None or route.entry == AS_ON_THE_CPU:
        return None
    function, writes = _form(name, route.entry, table.entries(key)[route.entry])
    return (lambda *args, **kwargs: function(*args, into=args[0], **kwargs)) if writes else function


def decompose(original: Kernel, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A mode that asks for the ops beneath an op gets those that would run without it, and so the same bits."""
    tensors = [each for each in args if isinstance(each, Tensor)]
    if torch_internals.is_building_graph() or not tensors or not all(map(torch_internals.is_ordinary, tensors)):
        return original(op, *args, **kwargs)
    if composite := kernel_for(op.name(), "AutogradCUDA" if tensors[0].is_cuda else "AutogradCPU"):
        return composite(*args, **kwargs)
    return torch_internals.run_composite(op, *args, **kwargs) if torch_internals.is_composite(op) else NotImplemented


@functools.cache  # It must also outlive the context, as another thread may still be in it.
def _kernel(route: Route) -> Kernel:
    if route.entry is None:
        where = "" if route.key == "CPU" else f" for {route.key} tensors"
        return lambda *args, **kwargs: _refused(route, f"has no portable kernel{where}", args, kwargs)
    if route.entry == AS_ON_THE_CPU:
        return lambda *args, **kwargs: _stock(route, args, kwargs)
    function, writes = _form(route.name, route.entry, table.entries(route.key)[route.entry])

    def kernel(*args: Any, **kwargs: Any) -> Any:
        try:
            result = function(*args, into=args[0], **kwargs) if writes else function(*args, **kwargs)
        except refusal.Unsupported as problem:
            reason = str(problem)
        else:
            return _stock(route, args, kwargs) if result is NotImplemented else result
        if route.entry in table.ON_COMPLEX and any(map(_is_complex, (*args, *kwargs.values()))):
            result = _form(route.name, route.entry, table.ON_COMPLEX[route.entry])[0](*args, **kwargs)
            return _stock(route, args, kwargs) if result is NotImplemented else result
        return _refused(route, reason, args, kwargs)

    return kernel


def _is_complex(argument: Any) -> bool:
    dtype = getattr(argument, "dtype", argument)
    return dtype.is_complex if isinstance(dtype, torch.dtype) else isinstance(argument, complex)


def _refused(route: Route, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    refusal.refuse_op(f"{route.name.partition('::')[0]}.{base_name(route.name)}", reason)
    return _stock(route, args, kwargs)


def _stock(route: Route, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The stock kernel needs wrapped numbers as tensors again."""
    positions = _tensor_positions(route.name)
    if numbers := [i for i in positions if type(args[i]) in table.WRAPPED]:
        operands, given = [args[i] for i in positions], list(args)
        dtype = torch.result_type(*operands) if len(operands) == 2 else promoted(*operands)
        for i in numbers:
            given[i] = torch.scalar_tensor(args[i], dtype=table.WRAPPED[type(args[i])], device="cpu").to(dtype)
        args = tuple(given)
    return table.replaced[route.name, route.key](*args, **kwargs)


@functools.cache
def _tensor_positions(name: str) -> list[int]:
    return torch_internals.tensor_positions(torch_internals.op_named(name))


@functools.cache
def _form(name: str, entry_name: str, entry: table.Entry) -> tuple[Kernel, bool]:
    """The function for this overload, and whether it is to be told to write into its first argument."""
    function = _without_autocast(entry.function) if entry.decomposed else entry.function
    arguments = torch_internals.schema_arguments(torch_internals.op_named(name))
    outs = [argument for argument, _, is_out in arguments if is_out]
    takes_dtype = any(argument == "dtype" for argument, _, _ in arguments)

    def in_place(target: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = function(target, *args, **kwargs)
        if result is not NotImplemented and result.shape != target.shape:
            raise RuntimeError(f"output with shape {list(target.shape)} doesn't match the shape {list(result.shape)}")
        return result if result is NotImplemented else _write(target, result)

    def with_out(*args: Any, **kwargs: Any) -> Any:
        targets = [kwargs.pop(each) for each in outs]
        if (takes_dtype and kwargs.get("dtype") is None) or entry.needs_dtype:
            kwargs["dtype"] = targets[0].dtype
        result = function(*args, **kwargs)
        if result is NotImplemented:
            return result
        if len(targets) == 1:
            return _write(targets[0], result)
        return tuple(_write(target, each) for target, each in zip(targets, result, strict=True))

    if outs or entry_name in (name, base_name(name)):
        return with_out if outs else function, False
    return function if entry.writes else in_place, entry.writes


def _without_autocast(function: Kernel) -> Kernel:
    """Autocast has had its say about the op, and must not reach the ops that stand in for it."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")):
            return function(*args, **kwargs)
        with torch_internals.no_autocast():
            return function(*args, **kwargs)

    return wrapper


def _write(target: Tensor, result: Tensor | None) -> Tensor:
    if result is None:
        return target
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {target.dtype}")
    if target.shape != result.shape:
        if target.numel():
            warnings.warn(f"An output of shape {list(target.shape)} was resized to {list(result.shape)}", stacklevel=1)
        target.resize_(result.shape)
    return target.copy_(
        converted(result, target.dtype) if result.dtype in FLOATS and target.dtype in FLOATS else result
    )
