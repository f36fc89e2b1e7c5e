"""The environment variables through which libraries are pinned."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

from samebits.runtime import sites
from samebits.runtime.conflicts import tell
from samebits.runtime.patching import wrap

if TYPE_CHECKING:
    from samebits.sources._pinning import Pinning

WHAT = "environment variables"

#: The values that keep a run repeatable. The first is set where there is none, unless it is empty.
_SAFE = {
    "CUBLAS_WORKSPACE_CONFIG": (":4096:8", ":16:8"),
    "NCCL_ALGO": ("Ring", "CollnetDirect", "CollnetChain", "^NVLS"),
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": ("0",),
    "FLASH_ATTENTION_DETERMINISTIC": ("1",),
    "TORCHINDUCTOR_DETERMINISTIC": ("1",),
    "MAMBA_DETERMINISTIC": ("", "1"),
    "CAUSAL_CONV1D_DETERMINISTIC": ("", "1"),
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": ("", "0"),
    "OMP_DYNAMIC": ("", "false", "0"),
}
THREAD_COUNT = "OMP_NUM_THREADS"
#: Each overrides THREAD_COUNT for its library.
OTHER_THREAD_COUNTS = ("MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def pin(pinning: Pinning) -> None:
    """Set those that are missing, and tell of those that have another value."""

    def putenv(original: Callable[..., None], name: Any, value: Any) -> None:
        original(name, value)
        for conflict in conflicts({os.fsdecode(name): os.fsdecode(value)}):
            tell(pinning.session, conflict, sites.trace_back()[0])

    fill_in(os.environ)  # Its parent may have given it an environment of its own.
    for conflict in conflicts(os.environ):
        tell(pinning.session, conflict)
    wrap(os, "putenv", putenv)


def fill_in(environment: MutableMapping[str, str]) -> list[str]:
    """Returns the names that were missing."""
    missing = {name: values[0] for name, values in _SAFE.items() if values[0] and not environment.get(name)}
    environment.update(missing)
    return list(missing)


def conflicts(environment: Mapping[str, str]) -> list[str]:
    """A sentence for each variable whose value is at odds with repeatable runs."""
    wanted = {
        name: values[0] or values[1]
        for name, values in _SAFE.items()
        if not set(environment.get(name, "").lower().split(",")) <= {"", *map(str.lower, values)}
    }
    if environment.get("PYTHONHASHSEED") == "random":
        wanted["PYTHONHASHSEED"] = "0"
    return [f"{name}={environment[name]} stands, though repeatable runs call for {to}" for name, to in wanted.items()]


def thread_variables(count: int, environment: Mapping[str, str]) -> dict[str, str]:
    """Those to set for this thread count."""
    return dict.fromkeys([THREAD_COUNT, *(name for name in OTHER_THREAD_COUNTS if name in environment)], str(count))


def thread_conflicts(count: int | None, environment: Mapping[str, str]) -> list[str]:
    """A sentence for each variable that `--threads` replaces."""
    changed = thread_variables(count, environment) if count else {}
    return [
        f"--threads {count} replaces {name}={environment[name]}"
        for name, value in changed.items()
        if environment.get(name, value) != value
    ]
