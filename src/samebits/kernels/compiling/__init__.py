"""The back end that `torch.compile` gets inside the context, which gives the bits of eager portable mode.

PyTorch's front end cuts the program into graphs and guards them. We do not decompose or differentiate those anew, since
that rounds otherwise. Instead a graph is rehearsed on stand-ins for its inputs, forward and backward, while `recorder`
notes the ops that eager mode runs. `fusion` joins the elementwise ones, and `programs` writes the rest as direct calls.
So a graph may run eagerly at any time, for a shape that is new, and no result shows it.
"""

from __future__ import annotations

import contextlib
from typing import Any

from samebits import torch_internals
from samebits.runtime.imports import when_imported


def install(changes: contextlib.ExitStack) -> None:
    """Once the program imports the compiler, until `changes` is closed."""

    def take_over(_: Any) -> None:
        from samebits.kernels.compiling import frames

        frames.take_over(changes)

    changes.callback(when_imported(torch_internals.COMPILER_MODULE, take_over))
