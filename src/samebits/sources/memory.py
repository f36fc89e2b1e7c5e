"""Memory that is handed out unwritten: `torch.empty` and its kin, `torch.Tensor(n)` and `np.empty`.

Setting 0 fills it with zeros, and the others with two alternating finite values. A NaN would hide in a comparison.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from samebits.recording.events import Leak
from samebits.runtime import sites
from samebits.runtime.imports import when_imported
from samebits.runtime.patching import transparent, wrap
from samebits.runtime.session import Session

FRESH = Leak(
    "fresh-memory",
    "uninitialized-memory",
    meaning="memory allocated here is read before it is written",
    pin="what that memory holds",
    fix="allocate it with zeros(...), or write every element before the first read",
)

#: Filling commits memory that a program may have reserved and never touches, so it stops here.
_MOST_BYTES = 1 << 30
_TOO_LARGE = "reads of unwritten memory beyond the first GiB of one allocation"
_MARK = "_samebits_fresh"


def is_fresh(tensor: Any) -> bool:
    """Whether no op has written to the tensor since it was handed out."""
    from samebits import torch_internals

    return hasattr(tensor.untyped_storage(), _MARK) and torch_internals.never_written(tensor)


def install(session: Session) -> None:
    source = _Source(session)
    when_imported("torch", source.patch_torch)
    when_imported("numpy", source.patch_numpy)


def _fills(setting: int, is_float: bool) -> tuple[float, float]:
    if setting == 0:
        return 0, 0
    return (0.5 + setting / 4, -0.375 * setting) if is_float else (1, 0)  # Integers stay valid as indices.


def _only_sizes(args: tuple[Any, ...]) -> bool:
    return bool(args) and all(type(arg) is int or type(arg).__name__ in ("Size", "int64", "int32") for arg in args)


class _Source:
    def __init__(self, session: Session) -> None:
        self._session = session

    def _setting(self) -> int | None:
        site, route = sites.trace_back()
        if route == sites.THROUGH_IMPORT:
            return None
        odds = route if route == sites.DIRECT else 1
        knob = f"{FRESH.name}@{site}" + ("" if route == sites.DIRECT else " (library)")
        return self._session.turn(FRESH, site, odds, knob=knob)

    def patch_torch(self, torch: Any) -> None:
        from samebits import torch_internals
        from samebits.recording.digest import Quiet

        def fill(tensor: Any) -> None:
            if type(tensor) is not torch.Tensor or torch_internals.is_building_graph():
                return
            if torch_internals.is_transformed(tensor) or torch_internals.is_functionalized(tensor):
                return
            with Quiet():
                if tensor.is_meta or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
                    return
                if not tensor.numel() or (setting := self._setting()) is None:
                    return
                storage = tensor.untyped_storage()
                setattr(storage, _MARK, True)
                if storage.nbytes() > _MOST_BYTES:
                    self._session.cannot_observe(_TOO_LARGE)
                # Through an alias of its own, so that autograd and `is_fresh` see no write.
                flat = tensor.data.as_strided([min(storage.nbytes(), _MOST_BYTES) // tensor.element_size()], [1], 0)
                even, odd = _fills(setting, tensor.is_floating_point() or tensor.is_complex())
                try:
                    flat.fill_(even)
                    if odd != even:
                        flat[1::2].fill_(odd)
                except RuntimeError:  # A packed dtype without arithmetic.
                    flat.view(torch.uint8).fill_(bool(setting))

        @transparent
        def allocate(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            tensor = original(*args, **kwargs)
            if kwargs.get("out") is None:
                fill(tensor)
            return tensor

        @transparent
        def construct(original: Callable[..., Any], maker: Any, /, *args: Any, **kwargs: Any) -> Any:
            tensor = original(maker, *args, **kwargs)
            if _only_sizes(args):
                fill(tensor)
            return tensor

        def initialize(original: Callable[..., None], tensor: Any, /, *args: Any, **kwargs: Any) -> None:
            if _only_sizes(args):
                fill(tensor)

        for name in ("empty", "empty_like", "empty_strided", "empty_permuted"):
            wrap(torch, name, allocate)
        wrap(torch.Tensor, "new_empty", allocate)
        wrap(torch.Tensor, "new_empty_strided", allocate)
        wrap(torch.Tensor, "new", construct)
        wrap(type(torch.FloatTensor), "__call__", construct)
        wrap(torch.Tensor, "__init__", initialize)

    def patch_numpy(self, numpy: Any) -> None:
        def allocate(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            array = original(*args, **kwargs)
            frame = sites.caller()
            # NumPy and the libraries on top of it allocate all the time, and fill what they allocate.
            if frame is None or sites.owner(frame) != sites.USER or type(array) is not numpy.ndarray:
                return array
            if array.dtype.kind in "biufc" and (setting := self._setting()) is not None:
                if array.nbytes > _MOST_BYTES:
                    self._session.cannot_observe(_TOO_LARGE)
                flat = array.ravel("K")[: _MOST_BYTES // array.itemsize]
                flat[::2], flat[1::2] = _fills(setting, array.dtype.kind in "fc")
            return array

        wrap(numpy, "empty", allocate)
        wrap(numpy, "empty_like", allocate)
