"""Notice the ops that a library brings when it is loaded inside the context."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from typing import Any

from samebits import torch_internals
from samebits.runtime import patching


def watch(changes: contextlib.ExitStack, on_new_ops: Callable[[], object]) -> None:
    """Until `changes` is closed. `torch.ops.load_library` goes through `ctypes`."""
    known = len(torch_internals.all_op_names())

    @patching.transparent
    def load(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        nonlocal known
        original(*args, **kwargs)
        if known != (known := len(torch_internals.all_op_names())):
            on_new_ops()

    changes.callback(patching.wrap(ExtensionFileLoader, "exec_module", load))
    changes.callback(patching.wrap(ctypes.CDLL, "__init__", load))
