"""Variables, branches, loops and subroutines. The body of a Python `for` or `with` becomes the body in the IR."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir

from samebits.kernels.lang.builder import Builder
from samebits.kernels.lang.values import Operand, Type, Value, at_most, builders, emit, integer, matched


class Variable:
    """A value that a loop or a branch changes."""

    def __init__(self, initial: Operand) -> None:
        self._initial = integer(initial)
        self._slot = emit().on_stack(self._initial.ir.type)
        self.set(initial)

    def get(self) -> Value:
        return Value(emit().load(self._slot, typ=self._initial.ir.type))

    def set(self, value: Operand) -> None:
        emit().store(matched(value, self._initial)[0].ir, self._slot)

    def add(self, value: Operand) -> None:
        self.set(self.get() + value)


@contextlib.contextmanager
def when(condition: Value, likely: bool | None = None) -> Iterator[None]:
    with emit().if_then(condition.ir, likely):
        yield


def branches(condition: Value) -> Iterator[bool]:
    """Yields True to write the code for a condition that holds, then False for the other case."""
    with emit().if_else(condition.ir) as cases:
        for holds, case in zip((True, False), cases, strict=True):
            with case:
                yield holds


def cases(value: Value, first: int, last: int) -> Iterator[int]:
    """Write the body once for each number that `value` may be."""
    for number in range(first, last + 1):
        with when(value == number):
            yield number


@contextlib.contextmanager
def as_long_as(condition: Callable[[], Value]) -> Iterator[None]:
    with emit().as_long_as(lambda: condition().ir):
        yield


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    counter = Variable(start)
    with as_long_as(lambda: counter.get() < stop):
        yield counter.get()
        counter.add(step)


def blocks(start: Operand, stop: Operand, size: Operand) -> Iterator[tuple[Value, Value]]:
    """The start and length of each block. The last may be short."""
    for first in loop(start, stop, size):
        yield first, at_most(integer(stop) - first, size)


class Span:
    """`width` neighbouring positions from `start`. At the end of a row only the first `count` exist."""

    def __init__(self, start: Operand, width: int, count: Value | None = None) -> None:
        self.start, self.width, self.count = integer(start), width, count


def spans(length: Operand, width: int) -> Iterator[Span]:
    """Write the body twice: for the whole vectors of a row, and for the part that remains."""
    rest = integer(length) % width
    whole = integer(length) - rest
    for start in loop(0, whole, width):
        yield Span(start, width)
    if width > 1:
        with when(rest != 0):
            yield Span(whole, width, rest)


@contextlib.contextmanager
def function(module: Any, name: str, result: Type, parameters: list[Type]) -> Iterator[Any]:
    written = ir.Function(module, ir.FunctionType(result, parameters), name)
    written.attributes.add("nounwind")
    builders.append(Builder(written.append_basic_block()))
    try:
        body = written.append_basic_block()
        emit().branch(body)
        emit().position_at_end(body)
        yield written
        if not emit().block.is_terminated:
            emit().ret_void()
    finally:
        builders.pop()


def subroutine(body: Callable[..., None]) -> Callable[..., None]:
    """Write `body` once, however often it is called. Keyword arguments are constants, and choose a version.

    That also gives an inner loop all the registers.
    """

    @functools.wraps(body)
    def caller(*arguments: Any, **constants: Any) -> None:
        given = [integer(each) if isinstance(each, int) else each for each in arguments]
        name = f"{body.__name__}{[getattr(each, 'dtype', '') for each in given]}{constants}"
        module = emit().module
        if name not in module.globals:
            with function(module, name, ir.VoidType(), [each.ir.type for each in given]) as written:
                written.linkage = "internal"
                written.attributes.add("noinline")
                pairs = zip(given, written.args, strict=True)
                body(*(Value(new) if isinstance(old, Value) else old.at(new) for old, new in pairs), **constants)
        emit().call(module.globals[name], [each.ir for each in given])

    return caller
