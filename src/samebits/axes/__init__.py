"""The conditions that `check --vary` changes, one to a package. Nothing outside a package knows more than its name.

`probe.py` is its half inside the target, and has an `install(session)`. It must not import torch before the program
does. `experiment.py` is its half in samebits, and has a `vary(check)`, which takes an `AxisCheck`, adds findings to the
outcome, and returns in words what it tried. That module may also have a `replaces_rerun`, for the verdict to ask.
"""

from typing import Any

AXES = ("threads", "isa", "workers", "listdir", "batch", "resume", "world-size")
#: The axis of --vary-env, which is tried once for each variable.
ENVIRONMENT = "env"


def half(axis: str, name: str) -> Any:
    """The module `probe` or `experiment` of an axis."""
    return __import__(f"{__name__}.{axis.replace('-', '_')}.{name}", fromlist=["*"])
