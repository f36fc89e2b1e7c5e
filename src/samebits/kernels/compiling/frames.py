"""Which Python frames `torch.compile` may hand to our back end."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from samebits import torch_internals, variables
from samebits.kernels.compiling.graphs import backend
from samebits.kernels.refusal import say_once
from samebits.runtime import patching
from samebits.runtime.faults import OUR_FOLDER
from samebits.torch_internals import dynamo

_OPTIMIZERS = os.path.dirname(torch.optim.__file__) + os.sep


def take_over(changes: contextlib.ExitStack) -> None:
    """Whatever back end a compiled function has asked for, it gets ours."""
    changes.enter_context(torch.compiler.set_stance("force_eager"))  # For when it gets none.
    changes.callback(patching.replace(patching, "traced", torch.compiler.is_dynamo_compiling))
    if not torch.xpu.is_available():  # Transformers asks, which would break the graph.
        changes.callback(patching.replace(torch.xpu, "is_current_stream_capturing", lambda: False))
    own, meshes = dynamo.stance(), list[bool]()
    is_observed = variables.TRIAL in os.environ or variables.RECORD in os.environ  # The probe needs to see each op.

    def choose(asked: Any) -> Any:
        if asked is None or asked is False or is_observed or torch_internals.has_modes():
            return None
        if torch.compiler.is_exporting() or (dynamo.stance() is not own and dynamo.stance().stance == "force_eager"):
            return None
        if not dynamo.CAN_KEEP_OPS:
            say_once("torch.compile runs eagerly in portable mode, as this PyTorch would change the program's ops")
            return None
        if not meshes:
            meshes.append(_has_older_mesh())
        if meshes[-1]:  # The exact ops on DTensors talk to other ranks, which they cannot while they are traced.
            say_once("torch.compile runs eagerly in portable mode, as the program has a device mesh")
            return None
        return _compiler()

    if torch.distributed.is_available():
        changes.callback(patching.wrap(DeviceMesh, "__init__", patching.before(lambda *_, **__: meshes.append(True))))
    changes.callback(patching.replace(*dynamo.CHOICE_OF_COMPILER, choose))


@functools.cache
def _compiler() -> Callable[..., Any]:
    return dynamo.compiler(backend, _skips)


def _skips(code: CodeType) -> tuple[bool, bool] | None:
    """Our kernels and hooks are never compiled. Nor are optimizers, which compute otherwise while they are traced."""
    if code.co_filename.startswith(OUR_FOLDER):
        return code not in patching.transparent_code, True
    return (True, False) if code.co_filename.startswith(_OPTIMIZERS) else None


def _has_older_mesh() -> bool:
    """Whether the program made a device mesh before the context was entered."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return is_distributed and DeviceMesh in set(map(type, gc.get_objects()))
