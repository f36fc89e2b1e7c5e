"""A text for each hashable value that is the same in every run, and what the value's real hash depends on."""

from __future__ import annotations

import builtins
import itertools
import sys
from types import FunctionType, ModuleType
from typing import Any

from samebits.runtime.imports import when_imported, wrap_on_import
from samebits.runtime.patching import before, wrap

FIXED, SEED, ADDRESS = range(3)

_NUMBERS = (int, float, complex)
_id, _hash = id, hash
_serial = itertools.count()
#: By address, when each parameter, module and future was made. A weak reference would break `swap_tensors`. No entry
#: goes stale, because a new object at the same address replaces it.
_births: dict[int, int] = {}


def record_births() -> None:
    """Number parameters, modules and futures as they are made."""

    @before
    def born(value: object, /, *_: object, **__: object) -> None:
        _births[_id(value)] = next(_serial)

    def in_torch(torch: Any) -> None:
        wrap(torch.nn.Parameter, "__init__", born)
        wrap(torch.nn.Module, "__init__", born)
        wrap(torch.nn.Module, "__setstate__", born)

    when_imported("torch", in_torch)
    wrap_on_import("concurrent.futures._base", "Future.__init__", born)


def birth(value: object) -> int:
    """That number, or -1."""
    return _births.get(_id(value), -1)


def stable_key(value: Any, depth: int = 0) -> tuple[str, int]:
    """Its text, and whether its hash is FIXED or follows the SEED or an ADDRESS."""
    if isinstance(value, str | bytes):
        return (str.__repr__(value) if isinstance(value, str) else repr(value)), SEED if value else FIXED
    if value is None:
        return "None", ADDRESS if sys.version_info < (3, 12) else FIXED
    method: object = type(value).__hash__
    if method in (tuple.__hash__, frozenset.__hash__):
        keys = [stable_key(member, depth) for member in value]
        texts = [text for text, _ in keys]
        return repr(texts if isinstance(value, tuple) else sorted(texts)), max((f for _, f in keys), default=FIXED)
    if any(method is kind.__hash__ for kind in _NUMBERS):
        return repr(value), FIXED
    if _hashes_by_address(value):
        return f"{type(value).__name__} {_describe(value, depth)}", ADDRESS
    if hasattr(value, "__fspath__") or type(value).__module__ == "datetime":
        return repr(value), FIXED if type(value).__name__ == "timedelta" else SEED
    if depth < 3 and (hashed := _what_it_hashes(value)):
        return stable_key(tuple(hashed), depth + 1)
    return str(_hash(value)), FIXED


def _hashes_by_address(value: object) -> bool:
    torch = sys.modules.get("torch")
    return type(value).__hash__ is object.__hash__ or isinstance(value, getattr(torch, "Tensor", ()))


def _what_it_hashes(value: object) -> list[object]:
    """The values that a `__hash__` written in Python (an enum's, a dataclass's) passes to `hash`."""
    hashed: list[object] = []
    if isinstance(type(value).__hash__, FunctionType):
        method = type(value).__hash__
        spying = method.__globals__ | {"hash": lambda member: hashed.append(member) or _hash(member)}  # type: ignore[func-returns-value]
        spying.setdefault("__builtins__", builtins)
        FunctionType(method.__code__, spying, None, method.__defaults__, method.__closure__)(value)
    return hashed


def _describe(value: Any, depth: int) -> str:
    torch = sys.modules.get("torch")
    numbered: tuple[type, ...] = (torch.nn.Parameter, torch.nn.Module) if torch and hasattr(torch, "nn") else ()
    if isinstance(value, numbered) or type(value).__name__ == "Future":
        return f"{birth(value):012d}"
    if torch and isinstance(value, torch.Tensor):
        from samebits.recording.digest import digest_tensor

        return (digest_tensor(value) or (0, ""))[1]
    if isinstance(value, type | FunctionType | ModuleType):
        return f"{getattr(value, '__module__', '')} {getattr(value, '__qualname__', value.__name__)}"
    if depth >= 2:
        return ""
    slots = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()) if name[:2] != "__"]
    fields = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    return repr([(name, _describe_field(fields[name], depth + 1)) for name in sorted(fields)])


def _describe_field(value: Any, depth: int) -> str:
    if isinstance(value, (str, bytes, *_NUMBERS)) or value is None:
        return repr(value)
    if isinstance(value, list | tuple):
        return repr([_describe_field(member, depth + 1) for member in value[:8]] if depth < 3 else len(value))
    if type(value).__name__ == "ndarray" and not value.dtype.hasobject:
        return str(value.ravel()[:8].tobytes())
    return _describe(value, depth)
