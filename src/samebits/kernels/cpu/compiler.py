"""From a graph to the address of machine code."""

from __future__ import annotations

import functools
import os
import threading
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import xxhash

from samebits.kernels.cpu import cache
from samebits.kernels.cpu.target import target
from samebits.kernels.lang import to_llvm
from samebits.kernels.lang.graph import Graph
from samebits.kernels.refusal import say_once

_ENTRY = "samebits_entry"
_loaded: dict[str, int] = {}
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def load(graph: Graph) -> int:
    """Equal graphs share their code, here and on disk."""
    source = to_llvm.rendered(graph, _ENTRY)
    name = cache.PREFIX + xxhash.xxh3_128_hexdigest(f"{llvmlite.__version__}{target()}{source}".encode())
    with _lock:
        if name not in _loaded:
            code = cache.read(name) or _compile(name, source.replace(_ENTRY, name))
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _loaded[name] = _engine().get_function_address(name)
    return _loaded[name]


def _compile(name: str, source: str) -> bytes:
    say_once(f"compiling kernels for this processor, to be kept in {cache.folder()}")
    code = machine_code(source, _machine())
    try:
        cache.write(name, code)
    except OSError as error:
        say_once(f"cannot keep kernels there ({error.strerror}); set {cache.VARIABLE} to a folder that is writable")
    return code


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
