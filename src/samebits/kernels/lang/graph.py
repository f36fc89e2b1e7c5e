"""The graph of a kernel: nodes in the order in which they run, of which branches and loops hold further ones.

Results are numbered within a graph and constants are held as bits, so graphs are equal if they compute alike.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, TypeAlias


class Type(NamedTuple):
    """That of a number, or of a vector of `width` numbers."""

    kind: Literal["int", "float", "address"]
    bits: int
    width: int = 1

    def shaped(self, width: int) -> Type:
        return Type(self.kind, self.bits, width)


BOOL, I8, I16, I32, I64, I128 = (Type("int", bits) for bits in (1, 8, 16, 32, 64, 128))
F32, F64, ADDRESS = Type("float", 32), Type("float", 64), Type("address", 64)


class Constant(NamedTuple):
    type: Type
    #: The bits of each element, as a signed integer.
    elements: tuple[int, ...]


class Result(NamedTuple):
    """That of a node, or a parameter of the graph."""

    type: Type
    number: int


Term: TypeAlias = Constant | Result

#: Both renderers know these. A node's `detail` is given in brackets.
ElementOp = Literal[
    "add", "sub", "mul", "div", "rem", "and", "or", "xor", "shl", "ashr", "lshr", "neg", "select", "any",
    "compare",  # [the symbol]
    "convert", "extend", "view",  # To the result's type: with the sign, without it, and bit for bit.
    "intrinsic",  # [LLVM's name]
    "look up",  # [a name, and float64 data]
    "variable", "get", "set",  # [the type and the count], and its use.
    "if",  # [whether it is likely] Its blocks are the two cases.
    "while",  # Its blocks are the one that computes the condition, and the body.
]  # fmt: skip
#: Vectors, memory and calls, which only the CPU's kernels use.
MachineOp = Literal[
    "insert", "extract", "shuffle",
    "offset",  # [the type of an element]
    "load", "store",  # The last operand may be a mask.
    "prefetch", "atomic add", "atomic store", "return",
    "call",  # [a graph, or the name of a function of the C library, or None if the first operand is its address]
    "address of",  # [a graph]
]  # fmt: skip


class Node(NamedTuple):
    op: ElementOp | MachineOp
    result: Result | None
    operands: tuple[Term, ...]
    detail: Any = None
    blocks: tuple[tuple[Node, ...], ...] = ()


class Graph(NamedTuple):
    parameters: tuple[Result, ...]
    body: tuple[Node, ...]
    results: tuple[Term, ...]


class _Trace:
    def __init__(self, count: int) -> None:
        self.count, self.nodes = count, list[Node]()


_trace: ContextVar[_Trace] = ContextVar("trace")


def traced(function: Callable[..., Sequence[Term] | None], types: Sequence[Type]) -> Graph:
    """The nodes that `function` adds, when it is given a parameter of each type."""
    parameters, trace = tuple(Result(each, number) for number, each in enumerate(types)), _Trace(len(types))
    token = _trace.set(trace)
    try:
        results = function(*parameters)
    finally:
        _trace.reset(token)
    return Graph(parameters, tuple(trace.nodes), tuple(results or ()))


def compute(op: ElementOp | MachineOp, kind: Type, *operands: Term, detail: Any = None) -> Result:
    """Add a node that has a result."""
    trace = _trace.get()
    result = Result(kind, trace.count)
    trace.count += 1
    trace.nodes.append(Node(op, result, operands, detail))
    return result


def do(op: ElementOp | MachineOp, *operands: Term, detail: Any = None, blocks: Sequence[list[Node]] = ()) -> None:
    """Add a node that has none."""
    _trace.get().nodes.append(Node(op, None, operands, detail, tuple(map(tuple, blocks))))


@contextlib.contextmanager
def block() -> Iterator[list[Node]]:
    """Inside, nodes go to this list."""
    trace = _trace.get()
    outer, trace.nodes = trace.nodes, []
    try:
        yield trace.nodes
    finally:
        trace.nodes = outer
