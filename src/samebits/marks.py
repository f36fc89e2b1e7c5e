"""The calls with which a program declares results and steps that samebits cannot see by itself."""

from collections.abc import Callable

# The probe sets these in an observed process.
on_watch: Callable[[str, object], None] | None = None
on_step: Callable[[], None] | None = None


def watch(name: str, value: object) -> None:
    """Declare `value` a result, to be compared between runs. Does nothing unless samebits is observing.

    `value` is a tensor, an array, a module, an optimizer, a number, a string, or a container of these.
    """
    if not isinstance(name, str):
        raise TypeError(f"samebits.watch takes a name and then a value, but the name is a {type(name).__name__}")
    if on_watch is not None:
        on_watch(name, value)


def step() -> None:
    """End a step, in a program that has no torch optimizer. Does nothing unless samebits is observing."""
    if on_step is not None:
        on_step()
