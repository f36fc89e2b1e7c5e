"""Compiles every kernel that `calls.py` reaches for one architecture, without a GPU, and prints their PTX as JSON.

Usage: compile_all.py ARCHITECTURE DTYPE [CALL ...]. Nothing is launched: the results come from the CPU's kernels.
"""

# ruff: noqa: E402
import contextlib
import json
import os
import sys
import types

os.environ.pop("TRITON_INTERPRET", None)  # So Triton compiles.
sys.path.insert(0, os.path.join(os.path.dirname(__file__), "startup"))
from simulation import install, on_the_cpu

install()

import calls
import torch
import triton
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget

import samebits
from samebits import devices
from samebits.kernels.cuda import selfcheck
from samebits.recording.device import streams

architecture, dtype, names = int(sys.argv[1]), getattr(torch, sys.argv[2]), sys.argv[3:]
kernels, reached = {}, set()


def compile_only(kernel, device, programs, *arguments, **constants):
    compiled = kernel.warmup(*arguments, **constants, **devices._OPTIONS, grid=(programs,))
    assert compiled.asm["cubin"]
    name = f"{kernel.fn.__module__}.{kernel.fn.__name__}"
    kernels[compiled.hash] = {"name": name, "shared": compiled.metadata.shared, "ptx": compiled.asm["ptx"]}


def run_both(on_cpu, device, args, kwargs):
    name, kernel = selfcheck.triton_version(on_cpu)
    reached.add(name)
    own_args, own_kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    with contextlib.suppress(IndexError):  # The host may check what a kernel has not written.
        kernel(*own_args, **own_kwargs)
    with on_the_cpu():
        return on_cpu(*args, **kwargs)


target = GPUTarget("cuda", architecture, 32)
driver = {"get_current_target": lambda: target, "get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
triton.runtime.driver.set_active(types.SimpleNamespace(**driver))
devices.launch, devices.capability, selfcheck.run_checked = compile_only, lambda _: divmod(architecture, 10), run_both
streams.fault_on(torch.device("cpu"))
with samebits.portable():
    for name, (function, *shapes) in calls.CALLS.items():
        if name in names or not names:
            result = function(*(x.requires_grad_(name not in calls.FORWARD) for x in calls.inputs_of(shapes, dtype)))
            if result.requires_grad:
                result.backward(torch.ones_like(result))
    for name in [] if names else calls.UNARY + calls.BINARY:
        getattr(torch, name)(*calls.inputs_of([(33,)] * (1 + (name in calls.BINARY)), dtype))
json.dump({"kernels": list(kernels.values()), "reached": sorted(reached)}, sys.stdout)
