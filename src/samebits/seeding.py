"""`samebits.seed`"""

from __future__ import annotations

import contextlib
import operator
import os
import random
import sys
import warnings

import numpy.random
import torch

from samebits.errors import ReproducibilityWarning
from samebits.kernels.context import add_deterministic_ops
from samebits.plan import GREATEST_SEED
from samebits.sources import environment, reductions, vector_maths

_told: set[str] = set()


def seed(seed: int, *, warn_only: bool = False) -> None:
    """Seed the global generators of `random`, NumPy and PyTorch (on all devices), and set the deterministic switches.

    Whatever it is too late to set gives one `ReproducibilityWarning`. An op without a deterministic version raises from
    now on, or with `warn_only` warns. Private generators are out of its reach; `samebits run` seeds those too.
    """
    if isinstance(seed, bool) or not hasattr(seed, "__index__"):
        raise TypeError(f"the seed must be an integer, but is {seed!r}")
    if not 0 <= (seed := operator.index(seed)) <= GREATEST_SEED:
        raise ValueError(f"the seed must be from 0 to {GREATEST_SEED}, but is {seed}")
    problems = _too_late(environment.fill_in(os.environ)) + environment.conflicts(os.environ)
    if torch.backends.cudnn.benchmark:
        problems.append("cudnn.benchmark was on, and is now switched off")
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)
    reductions.set_switches(torch, warn_only=warn_only)
    vector_maths.make_first_calls(torch)
    add_deterministic_ops(torch)
    for problem in problems:
        if problem not in _told:
            _told.add(problem)
            warnings.warn(f"samebits.seed: {problem}", ReproducibilityWarning, stacklevel=2)


def _too_late(newly_set: list[str]) -> list[str]:
    found = []
    if not _has_fixed_hash_seed():
        found.append(
            "the hash seed is chosen when Python starts, so sets of strings still change their order between runs; "
            "export PYTHONHASHSEED=0, or use samebits run"
        )
    if "CUBLAS_WORKSPACE_CONFIG" in newly_set and torch.cuda.is_initialized():
        found.append("CUDA is in use already, so CUBLAS_WORKSPACE_CONFIG may have no effect; seed first")
    distributed = torch.distributed
    has_group = distributed.is_available() and distributed.is_initialized()
    if "NCCL_ALGO" in newly_set and has_group and "nccl" in distributed.get_backend_config():
        found.append("the process group exists already, so NCCL_ALGO may have no effect; seed first")
    return found


def _has_fixed_hash_seed() -> bool:
    """By the environment that the process started with, since assigning to `os.environ` does nothing."""
    if not sys.flags.hash_randomization:
        return True
    value = os.environ.get("PYTHONHASHSEED", "").encode()
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        value = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0")).get(b"PYTHONHASHSEED", b"")
    return value.isdigit() and not sys.flags.ignore_environment
