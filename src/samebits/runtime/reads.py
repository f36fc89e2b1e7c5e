"""Notices the files that a program opens to read."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from samebits.runtime.imports import wrap_on_import
from samebits.runtime.patching import before, on_audit


def on_read(action: Callable[[Any], object]) -> Callable[..., Any]:
    """Call `action` with whatever names the file. Returns what to wrap around any other function that opens one."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or (arguments[2] & os.O_ACCMODE != os.O_WRONLY and not arguments[2] & os.O_TRUNC):
            action(arguments[0])

    open_natively = before(lambda filename=None, *_, **__: action(filename))
    on_audit({"open", "sqlite3.connect"}, audit)
    for module in ("safetensors.torch", "safetensors.numpy"):
        wrap_on_import(module, "load_file", open_natively)
    return open_natively
