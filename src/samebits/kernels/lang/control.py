"""Variables, branches, loops and subroutines. The body of a Python `for` or `with` becomes a block of the graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from samebits.kernels.lang.graph import ADDRESS, Graph, Term, block, compute, do, traced
from samebits.kernels.lang.values import Operand, Value, at_most, integer, matched


class Variable:
    """A value that a loop or a branch changes."""

    def __init__(self, initial: Operand) -> None:
        self._initial = integer(initial)
        self._slot = compute("variable", ADDRESS, detail=(self._initial.term.type, 1))
        self.set(initial)

    def get(self) -> Value:
        return Value(compute("get", self._initial.term.type, self._slot))

    def set(self, value: Operand) -> None:
        do("set", matched(value, self._initial)[0].term, self._slot)

    def add(self, value: Operand) -> None:
        self.set(self.get() + value)


@contextlib.contextmanager
def when(condition: Value, likely: bool | None = None) -> Iterator[None]:
    with block() as then:
        yield
    do("if", condition.term, detail=likely, blocks=(then, []))


def branches(condition: Value) -> Iterator[bool]:
    """Yields True to write the code for a condition that holds, then False for the other case."""
    with block() as then:
        yield True
    with block() as otherwise:
        yield False
    do("if", condition.term, blocks=(then, otherwise))


def cases(value: Value, first: int, last: int) -> Iterator[int]:
    """Write the body once for each number that `value` may be."""
    for number in range(first, last + 1):
        with when(value == number):
            yield number


@contextlib.contextmanager
def as_long_as(condition: Callable[[], Value]) -> Iterator[None]:
    with block() as test:
        holds = condition()
    with block() as body:
        yield
    do("while", holds.term, blocks=(test, body))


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


def subroutine(body: Callable[..., None]) -> Callable[..., None]:
    """Write `body` once, however often it is called. Keyword arguments are constants, and choose a version.

    That also gives an inner loop all the registers.
    """

    graphs: dict[tuple[Any, ...], Graph] = {}

    @functools.wraps(body)
    def caller(*arguments: Any, **constants: Any) -> None:
        given = [integer(each) if isinstance(each, int) else each for each in arguments]

        def on_terms(*terms: Term) -> None:
            pairs = zip(given, terms, strict=True)
            body(*(Value(new) if isinstance(old, Value) else old.at(new) for old, new in pairs), **constants)

        version = *(getattr(each, "dtype", each.term.type) for each in given), *constants.items()
        if version not in graphs:
            graphs[version] = traced(on_terms, [each.term.type for each in given])
        do("call", *(each.term for each in given), detail=graphs[version])

    return caller
