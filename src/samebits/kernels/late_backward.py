"""Warn when a graph that was built inside `portable()` is differentiated after the context has closed.

Autograd numbers the nodes that each thread creates, so a context leaves a range of numbers behind.
"""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from samebits import torch_internals
from samebits.kernels import refusal
from samebits.runtime import patching

_closed: collections.deque[tuple[int, range]] = collections.deque(maxlen=16)
_stop_watching: list[patching.Undo] = []


@contextlib.contextmanager
def noticed() -> Iterator[None]:
    """Remember the nodes that are made inside, and watch for their backward pass afterwards."""
    stop_watching()
    thread, first = threading.get_ident(), torch_internals.next_node_number()
    try:
        yield
    finally:
        if thread == threading.get_ident() and (numbers := range(first, torch_internals.next_node_number())):
            _closed.append((thread, numbers))
        if _closed:
            _stop_watching.append(patching.wrap(*torch_internals.BACKWARD_ENTRY, _backward))


def stop_watching() -> None:
    """Take the patch off autograd's entry."""
    while _stop_watching:
        _stop_watching.pop()()


@patching.transparent
def _backward(original: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
    ranges = [numbers for thread, numbers in _closed if thread == threading.get_ident()]
    reached = map(torch_internals.node_number, torch_internals.graph_nodes(outputs))
    if ranges and any(number in numbers for number in reached for numbers in ranges):
        refusal.warn_once(
            "this backward pass runs after samebits.portable() has closed, so it uses PyTorch's own kernels and its "
            "gradients are not portable; call backward() inside the context"
        )
    return original(outputs, *args, **kwargs)
