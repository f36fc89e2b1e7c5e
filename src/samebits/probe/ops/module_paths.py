"""The path of a module within its model, such as `encoder.layers.0.attention`."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from samebits.runtime import patching
from samebits.runtime.faults import guarded


class ModulePaths:
    """Learns the parents of modules as they are registered."""

    def __init__(self) -> None:
        #: By `id`: the module itself, its parent and its name there.
        self._parents: dict[int, tuple[weakref.ref[Any], weakref.ref[Any], str]] = {}
        self._paths: dict[int, tuple[weakref.ref[Any], str]] = {}
        hook = torch.nn.modules.module.register_module_module_registration_hook(guarded(self._registered))
        patching.on_undo(hook.remove)

    def _registered(self, parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
        """This reaches the parents that are never called themselves: a ModuleList, a LightningModule."""
        if not patching.traced() and child is not None and self._parent(child) is None:
            self._parents[id(child)] = (weakref.ref(child), weakref.ref(parent), name)
            self._paths.clear()

    def _parent(self, module: torch.nn.Module) -> tuple[torch.nn.Module, str] | None:
        entry = self._parents.get(id(module))
        if entry is None or entry[0]() is not module:
            return None
        parent = entry[1]()
        return (parent, entry[2]) if parent is not None and getattr(parent, entry[2], None) is module else None

    def path(self, calls: list[torch.nn.Module]) -> str:
        """The path of the innermost of these nested calls, or its class if nothing contains it."""
        module = calls[-1]
        known = self._paths.get(id(module))
        if known is None or known[0]() is not module:
            known = self._paths[id(module)] = weakref.ref(module), self._work_out(calls)
        return known[1]

    def _work_out(self, calls: list[torch.nn.Module]) -> str:
        module = calls[-1]
        if len(calls) > 1 and self._parent(module) is None:  # Copied or unpickled, which registers nothing.
            for parent in calls[0].modules():
                for name, child in parent.named_children():
                    self._registered(parent, name, child)
        names: list[str] = []
        while len(names) < 100 and (found := self._parent(module)) is not None:
            module = found[0]
            names.append(found[1])
        return ".".join(name for name in reversed(names) if name != "_orig_mod") or type(calls[-1]).__name__
