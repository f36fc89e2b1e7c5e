"""`samebits.portable`. It imports PyTorch only when it is entered."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from samebits.errors import SamebitsError
from samebits.kernels import refusal
from samebits.kernels.numerics import VERSION
from samebits.plan import op_name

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
    PyTorch's kernel. `allow` admits single such ops, by the names that the error gives, and reports list those that
    ran. `numerics` names the order of operations, whose results never change between releases.
    """

    def __init__(
        self, *unexpected: object, numerics: int = VERSION, strict: bool = True, allow: Iterable[object] = ()
    ) -> None:
        if unexpected:
            raise TypeError("samebits.portable takes only keywords; as a decorator, write @samebits.portable()")
        if numerics != VERSION or isinstance(numerics, bool):
            raise ValueError(f"numerics={numerics!r} is unknown: this release of samebits has only numerics={VERSION}")
        if isinstance(allow, str) or not isinstance(allow, Iterable):
            raise TypeError(f'allow takes a list of ops, such as allow=["aten.histogram"], and not {allow!r}')
        self._strict, self._allowed = bool(strict), frozenset(map(op_name, allow))

    def __enter__(self) -> None:
        with _lock:
            refusal.strictness.append(self._strict)
            refusal.allowances.append(self._allowed)
            try:
                if len(refusal.strictness) == 1:
                    _open()
                require_known(self._allowed)
                if sys.float_info.min / 2 == 0:
                    refusal.flushed_denormals()
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *exception: object) -> None:
        with _lock:
            open_ones = refusal.strictness
            del open_ones[len(open_ones) - 1 - open_ones[::-1].index(self._strict)]
            refusal.allowances.remove(self._allowed)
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


def enter_for_good(*, strict: bool, allow: Iterable[str]) -> None:
    """For a whole program, from the moment when it has imported PyTorch."""
    import atexit

    context = portable(strict=strict, allow=allow)
    context.__enter__()
    atexit.register(context.__exit__)


def require_known(names: Iterable[str]) -> None:
    """Raises SamebitsError for a name that is none of aten's. The ops of an extension may be loaded later."""
    import difflib

    from samebits import torch_internals

    if own := sorted(name for name in names if name.startswith("aten.")):
        known = {op_name(name) for name in torch_internals.all_op_names() if name.startswith("aten::")}
        for name in own:
            if name not in known:
                near = "".join(f"; did you mean {each}?" for each in difflib.get_close_matches(name, known, n=1))
                raise SamebitsError(f"cannot allow {name}, since PyTorch has no such op{near}")


def _open() -> None:
    require_llvmlite()
    from samebits import torch_internals
    from samebits.kernels import (
        adam,
        clipping,
        compiling,
        deterministic,
        dispatch,
        extensions,
        language_models,
        late_backward,
        sharded,
        shortcut,
        switches,
    )
    from samebits.runtime.patching import wrap

    def take_over_ops() -> None:
        with _lock:
            if refusal.strictness:
                _changes.enter_context(dispatch.overridden())

    refusal.forget_warnings()
    deterministic.acquire()  # So that they lie beneath ours, even if a seed is set inside the context.
    _changes.callback(deterministic.release)
    switches.close(_changes)
    take_over_ops()
    extensions.watch(_changes, take_over_ops)
    _changes.callback(wrap(*torch_internals.DECOMPOSE, dispatch.decompose))
    _changes.enter_context(late_backward.noticed())
    for part in (adam, clipping, compiling, shortcut, sharded):
        part.install(_changes)
    language_models.warn_in_generate(_changes)
