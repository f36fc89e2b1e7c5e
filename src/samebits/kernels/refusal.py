"""What happens to work that cannot be made portable: an error, or with `strict=False` one warning."""

from __future__ import annotations

import functools
import sys
import warnings

from samebits.errors import NotPortableError, NotPortableWarning
from samebits.runtime import portability, sites

#: The `strict` option of each open context. The innermost counts.
strictness: list[bool] = []
#: The ops that each open context allows, by names such as "aten.histogram". All count.
allowances: list[frozenset[str]] = []
_warned: set[str] = set()


class Unsupported(Exception):
    """Raised by one of our ops for arguments that it has no kernel for. The text continues "aten.op ..."."""


def refuse(problem: str, remedy: str) -> None:
    """Returns only if the caller may go on with PyTorch's own code."""
    site = sites.user_site(sys._getframe())
    if strictness and not strictness[-1]:
        warn_once(f"{problem}, so its results may differ between machines")
        return
    place = f"\n  at {site.file}:{site.line}" if site else ""
    raise NotPortableError(
        f"{problem}{place}\n  {remedy}, or use samebits.portable(strict=False), which warns once and goes on"
    )


def refuse_op(name: str, reason: str) -> None:
    """As `refuse`, unless the op is allowed."""
    plain = name if name.endswith("__") else name.removesuffix("_")
    if any(name in each or plain in each for each in allowances):
        say_once(f"{name} {portability.ALLOWED}")
        portability.list_in_reports(f"{name}, which {portability.ALLOWED}")
        return
    admit = f'admit it with allow=["{name}"] or --allow {name}'
    refuse(f"{name} {reason}", f"compute this outside samebits.portable(), {admit}")


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        site = sites.user_site(sys._getframe())
        warnings.warn_explicit(message, NotPortableWarning, *((site.file, site.line) if site else ("samebits", 0)))


@functools.cache
def say_once(message: str) -> None:
    """For what is no fault of the program, and so no warning."""
    if sys.stderr is not None:
        print(f"samebits: {message}", file=sys.stderr, flush=True)


def forget_warnings() -> None:
    _warned.clear()


def flushed_denormals() -> None:
    refuse(
        "the processor is set to flush denormal numbers to zero",
        "remove torch.set_flush_denormal(True), or the library built with -ffast-math that set this",
    )
