"""`samebits.portable`. It imports PyTorch only when it is entered."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from samebits.errors import SamebitsError
from samebits.kernels import refusal
from samebits.kernels.numerics import VERSION

Function = TypeVar("Function", bound=Callable[..., Any])

_lock = threading.RLock()
_changes = contextlib.ExitStack()


def require_llvmlite() -> None:
    """Raises SamebitsError, which names the extra to install, if it is missing."""
    if importlib.util.find_spec("llvmlite") is None:
        raise SamebitsError("the portable kernels need llvmlite: install samebits with its 'portable' extra")


class portable(contextlib.ContextDecorator):
    """Inside, PyTorch's ops give the same bits on any processor, thread count and batch size.

    Use it as `with samebits.portable():` or as the decorator `@samebits.portable()`. It holds for the whole process,
    and nests. An op without a portable kernel raises `NotPortableError`; with `strict=False` it warns once and runs
    PyTorch's kernel. `numerics` names the order of operations, whose results never change between releases.
    """

    def __init__(self, *unexpected: object, numerics: int = VERSION, strict: bool = True) -> None:
        if unexpected:
            raise TypeError("samebits.portable takes only keywords; as a decorator, write @samebits.portable()")
        if numerics != VERSION or isinstance(numerics, bool):
            raise ValueError(f"numerics={numerics!r} is unknown: this release of samebits has only numerics={VERSION}")
        self._strict = bool(strict)

    def __enter__(self) -> None:
        with _lock:
            refusal.strictness.append(self._strict)
            try:
                if len(refusal.strictness) == 1:
                    _open()
                if sys.float_info.min / 2 == 0:
                    refusal.flushed_denormals()
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *exception: object) -> None:
        with _lock:
            open_ones = refusal.strictness
            del open_ones[len(open_ones) - 1 - open_ones[::-1].index(self._strict)]
            if not open_ones:
                _changes.close()

    def __call__(self, function: Function) -> Function:
        deferred = (
            inspect.isgeneratorfunction,
            inspect.iscoroutinefunction,
            inspect.isasyncgenfunction,
            inspect.isclass,
        )
        if any(test(function) for test in deferred):
            raise TypeError(
                f"@samebits.portable() cannot decorate {function.__name__}, whose work is done after the call returns; "
                "put `with samebits.portable():` around its use"
            )
        return super().__call__(function)


def add_deterministic_ops(torch: Any) -> None:
    """Supply deterministic versions of the CUDA ops that have none, for the rest of the program."""
    if torch.version.cuda is not None:
        from samebits.kernels import deterministic

        deterministic.acquire_for_good()


def enter_for_good(*, strict: bool) -> None:
    """For a whole program, from the moment when it has imported PyTorch."""
    import atexit

    import torch

    from samebits.kernels import dispatch
    from samebits.runtime.patching import wrap

    def load_library(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        _changes.enter_context(dispatch.overridden())

    context = portable(strict=strict)
    context.__enter__()
    atexit.register(context.__exit__)
    wrap(type(torch.ops), "load_library", load_library)


def _open() -> None:
    require_llvmlite()
    from samebits.kernels import deterministic, dispatch, language_models, late_backward, sharded, switches

    refusal.forget_warnings()
    deterministic.acquire()  # So that they lie beneath ours, even if a seed is set inside the context.
    _changes.callback(deterministic.release)
    switches.close(_changes)
    _changes.enter_context(dispatch.overridden())
    _changes.enter_context(late_backward.noticed())
    sharded.install(_changes)
    language_models.warn_in_generate(_changes)
