"""Ops on DTensors, to the bits that one process gets on the whole tensors.

Wherever DTensor would leave each rank a term of a sum, a handler here computes the sum in the order of numerics 1.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from samebits.runtime import patching
from samebits.runtime.imports import when_imported
from samebits.torch_internals import BACKWARD_ENTRY, distributed


def install(changes: contextlib.ExitStack) -> None:
    """Once the program imports DTensor, until `changes` is closed."""

    def take_over(_: Any) -> None:
        from samebits.kernels.sharded import boundaries, draws, following, products, sums, vocabulary

        @patching.transparent
        def backward(original: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
            if not torch.distributed.is_initialized():  # The compiler's front end imports DTensor too.
                return original(roots, *args, **kwargs)
            with following.paused(), boundaries.order_kept(roots):
                return original(roots, *args, **kwargs)

        changes.callback(patching.wrap(*BACKWARD_ENTRY, backward))
        handlers = draws.HANDLERS | products.HANDLERS | sums.HANDLERS | vocabulary.HANDLERS
        changes.enter_context(distributed.handled(handlers))
        draws.take_over_factories(changes)
        following.install(changes)

    def keep_our_losses(module: Any) -> None:
        for name in distributed.LOSS_PARALLEL[1]:
            changes.callback(patching.wrap(module, name, lambda _: None))

    changes.callback(when_imported("torch.distributed.tensor", take_over))
    changes.callback(when_imported(distributed.LOSS_PARALLEL[0], keep_our_losses))
