"""Replacing attributes, undoably, in ways that the program and `torch.compile` don't notice."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import os
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

from samebits.runtime.faults import Part, current_part, describe, for_program, guarded

Function = TypeVar("Function", bound=Callable[..., Any])
Undo = Callable[[], None]

_MISSING = object()
_IMMUTABLE_TYPE = 1 << 8
_undo: dict[Undo, bool] = {}
#: By the `id` of the original.
_stand_ins: dict[int, StandIn] = {}

#: Code that calls back into the program, whose callees `torch.compile` must therefore still see.
transparent_code: set[CodeType] = set()


def traced() -> bool:
    """Whether `torch.compile` is tracing the caller. The probe puts torch's own function here once there is one."""
    return False


def transparent(function: Function) -> Function:
    """Mark a function of ours that calls back into the program."""
    transparent_code.add(function.__code__)
    return function


transparent(guarded(traced))  # All guarded hooks share their code.
transparent(for_program)


def replace(owner: Any, name: str, value: Any) -> Undo:
    """Set an attribute, even on a built-in type. Returns the function that restores it, unless it has changed since."""
    previous = vars(owner).get(name, _MISSING)
    _assign(owner, name, value)
    return on_undo(lambda: _assign(owner, name, previous) if vars(owner).get(name) is value else None)


def on_undo(action: Callable[[], object]) -> Undo:
    """Register how to take a change back. The function that is returned does so, once."""

    def undo() -> None:
        if _undo.pop(undo, False):
            action()

    _undo[undo] = True
    return undo


@contextlib.contextmanager
def undone_afterwards() -> Iterator[None]:
    """Take back every patch that is made inside."""
    earlier = set(_undo)
    try:
        yield
    finally:
        for undo in reversed(list(_undo)):
            if undo not in earlier:
                undo()


def at_fork(**handlers: Callable[[], object]) -> None:
    """As `os.register_at_fork`, which by itself cannot be undone."""
    part = current_part()

    def call(when: str) -> None:
        if when in handlers and not part.is_off:
            with part:
                handlers[when]()

    os.register_at_fork(**{when: functools.partial(call, when) for when in handlers})
    on_undo(handlers.clear)


def on_audit(events: Container[str], hook: Callable[[str, tuple[Any, ...]], None]) -> None:
    """As `sys.addaudithook`, for these events only. It cannot be undone."""
    guarded_hook = guarded(hook)
    sys.addaudithook(lambda event, arguments: guarded_hook(event, arguments) if event in events else None)


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> Undo:
    """Route calls of `owner.name` to `around(original, *args, **kwargs)`. For a method, `args` starts with self.

    If a part of the probe is being installed, `around` is `shielded` by it.
    """
    found, part = getattr(owner, name), current_part()
    original = _inherited_constructor(owner) if found is object.__init__ else found

    @functools.wraps(found)
    @transparent
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if part.is_off or traced():
            return original(*args, **kwargs)
        return shielded(part, around, original, args, kwargs)

    def undo() -> None:
        nonlocal around
        restore()
        _stand_ins.pop(id(original), None)
        around = stand_in.around = _pass_on  # The program may have kept ours, as `from time import time` does.

    stand_in = StandIn(original, around, part, owner, name)
    is_function = isinstance(owner, type) or type(original) is FunctionType
    restore = replace(owner, name, wrapper if is_function else stand_in)
    if not is_function:
        _stand_ins[id(original)] = stand_in
    return on_undo(undo)


def before(action: Callable[..., object]) -> Callable[..., Any]:
    """What to `wrap` around a function, for `action` to see the arguments of each call first."""

    @transparent
    def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        action(*args, **kwargs)
        return original(*args, **kwargs)

    return around


def _inherited_constructor(cls: Any) -> Callable[..., None]:
    """`object.__init__` refuses arguments once a class has a constructor, and ours would hide that of a later base."""

    @transparent
    def construct(instance: Any, /, *args: Any, **kwargs: Any) -> None:
        following = super(cls, instance).__init__
        if hasattr(following, "__func__"):
            following(*args, **kwargs)

    return construct


class _Call:
    """Stands for the original during one call, and keeps what came of it."""

    __slots__ = ("error", "original", "result")
    error: BaseException | None
    original: Callable[..., Any]
    result: Any

    @transparent
    def make(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            self.result, self.error = self.original(*args, **kwargs), None
        except BaseException as error:
            self.error = error
            raise
        return self.result


@transparent
def shielded(
    part: Part, around: Callable[..., Any], original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call `around(original, *args, **kwargs)`. If it fails, `part` steps aside and the caller gets the plain outcome.

    That is what the original returned or raised, or, if `around` had not got that far, what it does now.
    """
    call = _Call()
    call.original, call.error = original, None
    try:
        try:
            return around(call.make, *args, **kwargs)
        except Exception as error:
            if error is call.error or not part.is_to_blame(error):
                raise
            fault, may_be_misuse = describe(error), isinstance(error, TypeError)
        is_made = call.error is not None or hasattr(call, "result")
        if may_be_misuse and not is_made:  # Arguments that the original refuses too are no fault of ours.
            with contextlib.suppress(BaseException):
                call.make(*args, **kwargs)
            if isinstance(call.error, TypeError):
                raise call.error
            is_made = True
        part.fail(fault)
        if call.error is not None:
            raise call.error
        return call.result if is_made else original(*args, **kwargs)
    finally:
        call.error = None  # Its traceback leads back here, and that cycle would keep the program's tensors alive.


def around_run(part: Part, thread: Any, around: Callable[[Callable[[], None]], None]) -> None:
    """Have the unstarted `thread` call `around(its run method)`, `shielded` by `part`. The latest call is outermost."""
    run = thread.run

    def run_once() -> None:
        vars(thread).pop("run", None)  # It would keep the thread alive in a cycle.
        shielded(part, around, run, (), {})

    thread.run = run_once


def rebind(modules: Iterable[ModuleType]) -> None:
    """Reach the names that these modules bound before a function was wrapped, as `from time import time` does."""
    for module in modules:
        for name, value in list(vars(module).items()):
            original = value.__wrapped__ if type(value) is StandIn and value.around is _pass_on else value
            if (stand_in := _stand_ins.get(id(original))) is not None:
                replace(module, name, stand_in)


@transparent
def _pass_on(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


class StandIn:
    """Takes the place of a built-in function or a bound method.

    A Python function would not do: it binds when a class stores it, and it misses the tables that libraries key on the
    original, such as the factories that `with torch.device(...)` redirects.
    """

    def __init__(
        self, original: Callable[..., Any], around: Callable[..., Any], part: Part, owner: Any, name: str
    ) -> None:
        self.__wrapped__ = original
        self.__doc__ = original.__doc__
        self.__module__ = getattr(original, "__module__", None)  # type: ignore[assignment]
        self.around, self._part = around, part
        self._home = (getattr(owner, "__name__", ""), name)

    @transparent
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._part.is_off or traced():
            return self.__wrapped__(*args, **kwargs)
        return shielded(self._part, self.around, self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or self.__wrapped__ == other

    def __hash__(self) -> int:
        return self.__wrapped__.__hash__()

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> Any:
        import pkgutil

        return pkgutil.resolve_name, (":".join(self._home),)


def _assign(owner: Any, name: str, value: Any) -> None:
    if not (isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE):
        if value is not _MISSING:
            setattr(owner, name, value)
        elif name in vars(owner):
            delattr(owner, name)
        return
    # From Python 3.12 a built-in type's real dict is out of `setattr`'s reach, but only `setattr` updates the C slots.
    [namespace] = gc.get_referents(vars(owner))
    flags = _type_flags(owner)
    flags.value &= ~_IMMUTABLE_TYPE
    try:
        namespace[name] = None if value is _MISSING else value
        setattr(owner, name, namespace[name])
        if value is _MISSING:
            delattr(owner, name)
            namespace.pop(name, None)
    finally:
        flags.value |= _IMMUTABLE_TYPE


def without_fast_call(cls: type) -> None:
    """Make calls of a built-in type go through its `__init__`, by clearing its `tp_vectorcall`."""
    _type_flags(cls)
    fields_before = 48
    field = ctypes.c_void_p.from_address(
        id(cls) + object.__basicsize__ + fields_before * ctypes.sizeof(ctypes.c_void_p)
    )
    on_undo(functools.partial(setattr, field, "value", field.value))
    field.value = None


def _type_flags(cls: type) -> ctypes.c_ulong:
    """The `tp_flags` field of a type."""
    fields_before = 19
    address = id(cls) + object.__basicsize__ + fields_before * ctypes.sizeof(ctypes.c_void_p)
    flags = ctypes.c_ulong.from_address(address)
    if sys.implementation.name != "cpython" or flags.value != cls.__flags__:
        raise RuntimeError(f"cannot patch {cls.__name__}: this interpreter lays its types out in an unknown way")
    return flags
