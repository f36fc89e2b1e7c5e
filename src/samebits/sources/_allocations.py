"""The calls that hand out unwritten memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from samebits.runtime import sites
from samebits.runtime.faults import for_program
from samebits.runtime.patching import on_undo, transparent, wrap


def _only_sizes(args: tuple[Any, ...]) -> bool:
    return bool(args) and all(type(arg) is int or type(arg).__name__ in ("Size", "int64", "int32") for arg in args)


def on_fresh_tensor(torch: Any, fill: Callable[[Any], None]) -> None:
    """`fill` gets the unwritten part of the storage as a vector, through which autograd sees no write."""
    from samebits import torch_internals
    from samebits.recording.digest import Quiet

    def is_real(tensor: Any) -> bool:
        if type(tensor) is not torch.Tensor or torch_internals.is_building_graph():
            return False
        if torch_internals.is_transformed(tensor) or torch_internals.is_functionalized(tensor):
            return False
        with torch_internals.no_function_modes():
            return not (tensor.is_meta or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested)

    def hand_over(tensor: Any, written_bytes: int = 0) -> None:
        if is_real(tensor):
            with Quiet():
                start, end = (n // tensor.element_size() for n in (written_bytes, tensor.untyped_storage().nbytes()))
                if end > start:
                    fill(tensor.data.as_strided([end - start], [1], start))

    @transparent
    def allocate(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tensor = original(*args, **kwargs)
        if kwargs.get("out") is None:
            hand_over(tensor)
        return tensor

    @transparent
    def construct(original: Callable[..., Any], maker: Any, /, *args: Any, **kwargs: Any) -> Any:
        tensor = original(maker, *args, **kwargs)
        if _only_sizes(args):
            hand_over(tensor)
        return tensor

    @transparent
    def resize(original: Callable[..., Any], tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        written_bytes = tensor.untyped_storage().nbytes() if is_real(tensor) else 0
        result = original(tensor, *args, **kwargs)
        hand_over(tensor, written_bytes)
        return result

    @transparent
    def initialize(original: Callable[..., None], tensor: Any, /, *args: Any, **kwargs: Any) -> None:
        original(tensor, *args, **kwargs)
        if _only_sizes(args):
            hand_over(tensor)

    def patch_factory(name: str) -> None:
        @transparent
        def factory(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            # An override that asks `func is torch.empty` has to be handed what that name now stands for.
            given = tuple(arg for arg in (*args[:1], kwargs.get("input")) if isinstance(arg, torch.Tensor))
            if torch_internals.has_function_mode() or torch.overrides.has_torch_function(given):
                return for_program(torch.overrides.handle_torch_function, getattr(torch, name), given, *args, **kwargs)
            return allocate(original, *args, **kwargs)

        wrap(torch, name, factory)
        on_undo(torch_internals.tell_torchscript(getattr(torch, name), f"aten::{name}"))

    for name in ("empty", "empty_like", "empty_strided", "empty_permuted"):
        patch_factory(name)
    wrap(torch.Tensor, "new_empty", allocate)
    wrap(torch.Tensor, "new_empty_strided", allocate)
    wrap(torch.Tensor, "resize_", resize)
    wrap(torch.Tensor, "resize_as_", resize)
    wrap(torch.Tensor, "new", construct)
    wrap(type(torch.FloatTensor), "__call__", construct)
    wrap(torch.Tensor, "__init__", initialize)


def on_fresh_array(numpy: Any, fill: Callable[[Any], None]) -> None:
    """`fill` gets each array that the user's code allocates, as a vector."""

    def allocate(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        array = original(*args, **kwargs)
        # NumPy and the libraries on top of it allocate all the time, and fill what they allocate.
        if sites.users_call() and type(array) is numpy.ndarray and array.dtype.kind in "biufc":
            fill(array.ravel("K"))
        return array

    wrap(numpy, "empty", allocate)
    wrap(numpy, "empty_like", allocate)
