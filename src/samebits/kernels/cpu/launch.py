"""Kernels as Python callables that run their tasks on PyTorch's thread pool."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
from collections.abc import Callable, Iterator
from typing import Any

import torch

from samebits import torch_internals
from samebits.kernels import refusal
from samebits.kernels.cpu import compiler
from samebits.kernels.lang.control import branches, loop, when
from samebits.kernels.lang.graph import ADDRESS, F32, F64, I32, I64, Graph, Term, Type, compute, do, traced
from samebits.kernels.lang.memory import Pointer, stack_array
from samebits.kernels.lang.values import Operand, Value, integer

#: Waking the pool pays from about this many simple operations on elements.
PARALLEL_WORK = 32768

FLUSHED, NO_MEMORY, BAD_INDEX = 1, 2, 4
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)
_SIGNATURE_WITH_GIL = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)  # Quicker, for little work.
_ADDRESS = "Q"  # In the layout of the arguments, which is a format of `struct`.
_HEADER = "qq"  # The number of tasks, and the address of the pool's entry point or zero.

_pool = torch_internals.parallel_for_address()


def _after_fork() -> None:
    """OpenMP's threads don't survive a fork, and a child that waits for them hangs."""
    global _pool
    _pool = 0
    if refusal.strictness:  # Our ops also call PyTorch's, to copy and to fill.
        torch.set_num_threads(1)


os.register_at_fork(after_in_child=_after_fork)


def threads() -> int:
    return torch.get_num_threads() if _pool else 1


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Job:
    """What a kernel's code sees: its arguments, which it reads in the order they are passed, and its tasks."""

    def __init__(self, first: Value, last: Value, shared: Term) -> None:
        self._first, self._last = first, last
        self._status = Pointer(shared, torch.int64) + 1
        self._arguments = Pointer(compute("load", ADDRESS, shared), torch.int64)
        self._scratch: list[Term] = []
        self.layout = _HEADER

    def _next(self, code: str, kind: Type) -> Term:
        self.layout += code
        return compute("load", kind, (self._arguments + (len(self.layout) - 1)).term)

    def pointer(self, dtype: torch.dtype) -> Pointer:
        return Pointer(self._next(_ADDRESS, ADDRESS), dtype)

    def pointers(self, *dtypes: torch.dtype) -> list[Pointer]:
        return [self.pointer(dtype) for dtype in dtypes]

    def integers(self, count: int) -> list[Value]:
        return [Value(self._next("q", I64)) for _ in range(count)]

    def real(self) -> Value:
        return Value(self._next("d", F64))

    def tasks(self) -> Iterator[Value]:
        return loop(self._first, self._last)

    def scratch(self, dtype: torch.dtype, count: Operand) -> Pointer:
        """Memory for this thread's tasks. Ask for it outside any loop."""
        size = (integer(count) * dtype.itemsize + 127) & -64
        address = compute("call", ADDRESS, integer(64).term, size.term, detail="aligned_alloc")
        with when(Value(address).viewed_as(I64) == 0, likely=False):
            self.report(NO_MEMORY)
            self.leave()
        self._scratch.append(address)
        return Pointer(address, dtype)

    def report(self, problem: int) -> None:
        do("atomic store", integer(problem).term, self._status.term)

    def leave(self) -> None:
        for address in self._scratch:
            do("call", address, detail="free")
        do("return")


def graph(write: Callable[..., None], *constants: Any) -> tuple[Graph, str]:
    """That of a kernel, which takes the packed arguments and returns a status, and their layout."""
    jobs = []

    def run_tasks(first: Term, last: Term, shared: Term) -> None:
        jobs.append(job := Job(Value(first), Value(last), shared))
        smallest_normal = (Value(last) > 0).to(F32) * 2.0**-126  # Not a constant, or LLVM would fold the test.
        with when((smallest_normal * 0.5 + smallest_normal).bits() != 0xC00000, likely=False):
            job.report(FLUSHED)
        write(job, *constants)
        job.leave()

    def enter(arguments: Term) -> list[Term]:
        header, shared = Pointer(arguments, torch.int64), stack_array(torch.int64, 2)
        shared[0], shared[1] = Value(arguments).viewed_as(I64), 0
        bounds = integer(0).term, header[0].term
        for parallel in branches(header[1] != 0):
            if parallel:
                pool, callback = header[1].viewed_as(ADDRESS).term, compute("address of", ADDRESS, detail=tasks)
                compute("call", I32, pool, *bounds, integer(1).term, callback, shared.term)
            else:
                do("call", *bounds, shared.term, detail=tasks)
        return [shared[1].term]

    tasks = traced(run_tasks, (I64, I64, ADDRESS))
    return traced(enter, (ADDRESS,)), jobs[0].layout


class Kernel:
    def __init__(self, write: Callable[..., None], *constants: Any) -> None:
        code, self._layout = graph(write, *constants)
        address = compiler.load(code)
        self._code, self._pack = _SIGNATURE(address), struct.Struct(self._layout).pack
        self._code_with_gil = _SIGNATURE_WITH_GIL(address)
        self._tensors = [i for i, code in enumerate(self._layout[len(_HEADER) :]) if code == _ADDRESS]

    def __call__(self, tasks: int, work: int, *arguments: Any) -> None:
        """Run with tensors (or None) for the pointers. `work` is about the number of operations on elements."""
        raw = list(arguments)
        for index in self._tensors:
            raw[index] = 0 if raw[index] is None else raw[index].data_ptr()
        if tasks and (status := self._code(self._pack(tasks, _pool if work >= PARALLEL_WORK else 0, *raw))):
            _report(status)

    def bound(self, tasks: int, work: int, *last: int) -> Callable[..., None]:
        """The quickest way to call: the last arguments are packed once, and pointers are given as addresses."""
        parallel = work >= PARALLEL_WORK
        code = self._code if parallel else self._code_with_gil
        pack, tail = struct.Struct(self._layout[: -len(last)]).pack, struct.pack(self._layout[-len(last) :], *last)

        def run(*first: Any) -> None:
            if tasks and (status := code(pack(tasks, _pool if parallel else 0, *first) + tail)):
                _report(status)

        return run


def _report(status: int) -> None:
    if status == NO_MEMORY:
        raise MemoryError("samebits: no memory for a kernel's scratch space")
    if status == BAD_INDEX:
        raise IndexError("index out of range")
    refusal.flushed_denormals()


def kernel(write: Callable[..., None]) -> Callable[..., Kernel]:
    """`write(job, *constants)` becomes a function from the constants to a kernel, which is compiled on first use."""
    return functools.cache(functools.partial(Kernel, write))
