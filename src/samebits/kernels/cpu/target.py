"""The processor to compile for. Nothing here can change a result."""

from __future__ import annotations

import functools
import os
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import torch

from samebits.errors import SamebitsError

VARIABLE = "SAMEBITS_VECTORS"


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int

    def machine(self) -> Any:
        """LLVM's description of it."""
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(cpu=self.cpu, features=self.features, opt=2, jit=True)


@functools.cache
def target() -> Target:
    """This processor, unless the variable names another."""
    triple = llvm.get_process_triple()
    if triple.startswith("x86_64"):
        has = llvm.get_host_cpu_features()
        size = 64 if has.get("avx512bw") else 32 if has.get("avx2") else 16
        features = ",".join(sorted(has.flatten().split(","))) + (",-prefer-256-bit" if size == 64 else "")
        host = Target(triple, llvm.get_host_cpu_name(), features, size, 32 if size == 64 else 16)
    else:
        host = Target(triple, "generic", "", 16, 32)
    # These exist to test, on one machine, the code that other machines get.
    choices = {
        "host": host,
        "baseline": Target(triple, "generic", "", 16, 16),
        "128": host._replace(vector_bytes=16, registers=32),
        "256": Target(triple, "haswell", "", 32, 16) if triple.startswith("x86_64") else host._replace(vector_bytes=32),
        "512": host._replace(vector_bytes=64, registers=32),
    }
    choice = os.environ.get(VARIABLE) or "host"
    if choice not in choices:
        raise SamebitsError(f"{VARIABLE} is {choice!r}, but must be one of: {', '.join(choices)}")
    return choices[choice]


def width_of(dtype: torch.dtype) -> int:
    """How many values of this dtype a kernel computes at once. Transposing works on groups of four."""
    return max(4, target().vector_bytes // (8 if dtype is torch.float64 else 4))
