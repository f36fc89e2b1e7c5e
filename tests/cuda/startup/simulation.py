"""Makes samebits take CPU tensors for CUDA tensors, and so hand them to Triton."""

import contextlib
import sys
import threading

from samebits.runtime.imports import when_imported


class _Thread(threading.local):
    is_on_the_cpu = False
    #: The ops of `table.ON_CUDA` that are running.
    ops = ()


_thread = _Thread()


@contextlib.contextmanager
def _with(name, value):
    before = getattr(_thread, name)
    setattr(_thread, name, value)
    try:
        yield
    finally:
        setattr(_thread, name, before)


def on_the_cpu():
    """Inside, CPU tensors get the CPU's kernels, as they do beside a real GPU."""
    return _with("is_on_the_cpu", True)


def install():
    """It imports nothing of PyTorch's, so a program's own imports keep their order."""
    assert "samebits.kernels.backend" not in sys.modules, "run tests/cuda by itself"
    when_imported("samebits.devices", _patch_devices)
    when_imported("samebits.kernels.table", _patch_table)
    when_imported("samebits.kernels.cuda.selfcheck", _patch_self_check)


def _patch_devices(devices):
    import numpy as np
    import torch

    class Device(np.errstate):
        """The interpreter computes with NumPy, which would warn of overflows."""

        def __init__(self, device):
            super().__init__(all="ignore")

    torch.cuda.device = Device
    torch.cuda.current_stream = lambda device: None
    torch.cuda.get_device_capability = lambda device: (8, 0)
    devices.MAY_USE_TRITON = True
    devices.uses_triton = lambda tensor: tensor.is_cpu and not _thread.is_on_the_cpu


def _patch_table(table):
    def for_either_device(name, entry):
        def function(*args, **kwargs):
            # An op that calls itself has moved its tensors to the CPU, or leaves these arguments to PyTorch anyway.
            if _thread.is_on_the_cpu or name in _thread.ops:
                with on_the_cpu():
                    return table.ENTRIES[name].function(*args, **kwargs) if name in table.ENTRIES else NotImplemented
            with _with("ops", (*_thread.ops, name)):
                return entry.function(*args, **kwargs)

        return entry._replace(function=function)

    entries = table.entries
    table.entries = lambda key: {
        name: for_either_device(name, entry) if name in table.ON_CUDA else entry
        for name, entry in entries("CUDA").items()
    }


def _patch_self_check(selfcheck):
    fault_of = selfcheck._fault_of
    selfcheck._fault_of = lambda reference, *rest: fault_of(on_the_cpu()(reference), *rest)
