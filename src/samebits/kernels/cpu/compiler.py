"""From LLVM IR to the address of machine code."""

from __future__ import annotations

import functools
import sys
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import xxhash

from samebits.kernels.cpu import cache
from samebits.kernels.cpu.target import target

ENTRY = "samebits_entry"
_loaded: dict[str, int] = {}


def load(source: str) -> int:
    """The address of the function `ENTRY` in `source`."""
    name = "k" + xxhash.xxh3_128_hexdigest(f"{llvmlite.__version__}{target()}{source}".encode())
    if name not in _loaded:
        code = cache.read(name)
        if code is None:
            _say(f"compiling kernels for this processor, to be kept in {cache.folder()}")
            code = machine_code(source.replace(ENTRY, name), _machine())
            try:
                cache.write(name, code)
            except OSError as error:
                _say(f"cannot keep kernels there ({error.strerror}); set {cache.VARIABLE} to a folder that is writable")
        _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
        _engine().finalize_object()
        _loaded[name] = _engine().get_function_address(name)
    return _loaded[name]


def machine_code(source: str, machine: Any) -> bytes:
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


@functools.cache
def _machine() -> Any:
    return target().machine()


@functools.cache
def _engine() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target().machine())


@functools.cache
def _say(message: str) -> None:
    """Once for each message."""
    if sys.stderr is not None:
        print(f"samebits: {message}", file=sys.stderr, flush=True)
