"""From LLVM IR to the address of machine code."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import xxhash

from samebits.kernels.cpu import cache
from samebits.kernels.cpu.target import target

ENTRY = "samebits_entry"
_loaded: dict[str, tuple[int, str]] = {}


def load(write: Callable[[], tuple[str, str]], recipe: tuple[Any, ...]) -> tuple[int, str]:
    """`write` gives IR with a function `ENTRY`, and a line to keep with it. Returns the address and the line.

    Writing IR takes time too, so a kernel is looked up by its recipe if that has the same text in every process.
    """
    described = repr([recipe[0].__module__, recipe[0].__qualname__, *recipe[1:]])
    written = write() if " at 0x" in described else None
    identity = f"{llvmlite.__version__}{target()}{written or (_SOURCES, described)}"
    name = "k" + xxhash.xxh3_128_hexdigest(identity.encode())
    if name not in _loaded:
        line, _, code = (cache.read(name) or _compile(name, written or write())).partition(b"\n")
        _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
        _engine().finalize_object()
        _loaded[name] = _engine().get_function_address(name), line.decode()
    return _loaded[name]


def _compile(name: str, written: tuple[str, str]) -> bytes:
    _say(f"compiling kernels for this processor, to be kept in {cache.folder()}")
    source, line = written
    data = line.encode() + b"\n" + machine_code(source.replace(ENTRY, name), _machine())
    try:
        cache.write(name, data)
    except OSError as error:
        _say(f"cannot keep kernels there ({error.strerror}); set {cache.VARIABLE} to a folder that is writable")
    return data


def _digest_of_sources() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join(file.read_bytes() for file in files) or os.urandom(16))


#: Taken at import, so that it describes the code that runs even if samebits is upgraded meanwhile.
_SOURCES = _digest_of_sources()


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
