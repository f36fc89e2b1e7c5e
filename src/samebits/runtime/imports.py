"""Run a function as soon as the program has imported a module, without importing it ourselves."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from samebits.errors import SamebitsError
from samebits.runtime.faults import current_part
from samebits.runtime.patching import on_undo, wrap

_waiting: dict[str, list[Callable[[Any], object]]] = {}
_searching: set[str] = set()


def when_imported(name: str, action: Callable[[Any], object]) -> Callable[[], None]:
    """The action belongs to the current part of the probe. Returns the function that cancels it, unless it has run."""
    part = current_part()

    def act(module: Any) -> None:
        if not part.is_off:
            with part:
                action(module)

    if name in sys.modules:
        act(sys.modules[name])
    else:
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)
        _waiting.setdefault(name, []).append(act)

    def cancel() -> None:
        if act in _waiting.get(name, []):
            _waiting[name].remove(act)

    return on_undo(cancel)


def wrap_on_import(module: str, path: str, around: Callable[..., Any]) -> None:
    """As `wrap`, for a dotted name within a module, once the program has imported that."""
    *owners, name = path.split(".")
    when_imported(module, lambda found: wrap(functools.reduce(getattr, owners, found), name, around))


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        if not _waiting.get(name) or name in _searching:
            return None
        _searching.add(name)
        try:
            for finder in sys.meta_path:
                spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    if spec.loader is not None:
                        spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            _searching.discard(name)


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for action in _waiting.pop(name, []):
            try:
                action(module)
            except SamebitsError:
                raise
            except Exception as error:  # No part of the probe, but something that the program cannot do without.
                raise RuntimeError(f"samebits cannot work with this version of {name}: {error!r}") from error
