"""Ops that add in whatever order their threads arrive. They can be pinned, line by line, but not varied."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from samebits.plan import EVERYWHERE, Plan
from samebits.runtime.imports import when_imported
from samebits.runtime.session import Session


def install(session: Session) -> None:
    def switch_on(_: object) -> None:
        from samebits import torch_internals

        torch_internals.switch_deterministic_algorithms_on()

    if EVERYWHERE in session.plan.deterministic:
        when_imported("torch", switch_on)


def lines(plan: Plan) -> set[str]:
    """The lines whose ops the probe's dispatch mode must pass through `deterministic`."""
    return set(plan.deterministic) - {EVERYWHERE}


def deterministic(op: Callable[..., Any]) -> Callable[..., Any]:
    from samebits import torch_internals

    def run(*args: Any, **kwargs: Any) -> Any:
        with torch_internals.deterministic_algorithms():
            return op(*args, **kwargs)

    return run
