"""The order that a setting gives to things whose order is free."""

from __future__ import annotations

from typing import TypeVar

from samebits.recording.hashing import hash_text

T = TypeVar("T")


def arrange(items: list[T], setting: int) -> list[T]:
    """Setting 0 keeps the order, 1 moves every item and reverses nearly every pair, and the others shuffle."""
    if setting == 0:
        return items
    if setting > 1:
        return [items[at] for at in sorted(range(len(items)), key=lambda at: hash_text(f"{setting} {at}"))]
    reverse = items[::-1]
    if len(items) % 2:
        middle = len(items) // 2
        reverse[middle], reverse[-1] = reverse[-1], reverse[middle]
    return reverse
