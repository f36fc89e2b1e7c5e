"""A formula of single elements as Triton source. So both back ends share every formula.

Triton's own negation, float32 division and square root are not those of IEEE 754, and its literals pass through
float32. None of them is used.
"""

from __future__ import annotations

from collections.abc import Sequence

from samebits.kernels.lang import stand_ins
from samebits.kernels.lang.graph import BOOL, F32, Constant, Graph, Node, Result, Term, Type
from samebits.kernels.lang.values import graph_of

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "//", "rem": "%", "shl": "<<", "ashr": ">>"}
_INFIX |= {"and": "&", "or": "|", "xor": "^"}


def _type(kind: Type) -> str:
    return f"tl.{kind.kind}{kind.bits}"


def _unsigned(name: str, kind: Type) -> str:
    return name if kind == BOOL else f"{name}.to(tl.uint{kind.bits}, bitcast=True)"


class Source:
    """The body of a Triton function. `shape` is that of a block, in source. Only branches and loops need it."""

    def __init__(self, shape: str | None = None) -> None:
        #: Each becomes a further argument of the kernel.
        self.tables: dict[str, Sequence[float]] = {}
        self._shape, self._lines, self._depth = shape, list[str](), 1
        self._constants: dict[Constant, str] = {}

    def text(self) -> str:
        """All that has been written, after the constants that it uses."""
        constants = []
        for (kind, [bits]), name in self._constants.items():
            viewed = f".to({_type(kind)}, bitcast=True)" if kind.kind == "float" else ""
            constants.append(f"    {name} = tl.full((), {bits}, tl.int{kind.bits}){viewed}")
        return "\n".join([*constants, *self._lines])

    def line(self, text: str) -> None:
        """Add a statement."""
        self._lines.append("    " * self._depth + text)

    def assign(self, text: str) -> str:
        """Give an expression a new name."""
        name = f"v{len(self._lines)}"
        self.line(f"{name} = {text}")
        return name

    def compute(self, graph: Graph, arguments: Sequence[str]) -> list[str]:
        """Add a graph, for arguments of these names. Returns the names of its results."""
        names = dict(zip(graph.parameters, arguments, strict=True))
        self._write(graph.body, names)
        return [self._name(each, names) for each in graph.results]

    def _name(self, term: Term, names: dict[Result, str]) -> str:
        return (
            self._constants.setdefault(term, f"c{len(self._constants)}") if isinstance(term, Constant) else names[term]
        )

    def _block(self, name: str) -> str:
        assert self._shape, "this formula has branches or loops, and so can be used only in an elementwise kernel"
        return f"tl.broadcast_to({name}, {self._shape})"

    def _any(self, name: str) -> str:
        return f"tl.max({self._block(name)}.to(tl.int32), 0) != 0"

    def _write(self, nodes: Sequence[Node], names: dict[Result, str]) -> None:
        for node in nodes:
            if node.op == "while":
                self._loop(node, names)
                continue
            operands = [self._name(each, names) for each in node.operands]
            if node.op == "if":  # Its condition must come from `any_of`.
                assert not node.blocks[1]
                self.line(f"if {operands[0]}:")
                self._depth += 1
                self._write(node.blocks[0], names)
                self._depth -= 1
            elif node.result is None:
                assert node.op == "set", f"Triton has no {node.op}"
                self.line(f"{operands[1]} = {self._block(operands[0])}")
            elif node.op == "variable":
                names[node.result] = f"variable{len(self._lines)}"
            elif stand_in := stand_ins.for_node(node):
                [names[node.result]] = self.compute(graph_of(stand_in, *(x.type for x in node.operands)), operands)
            else:
                names[node.result] = self.assign(self._expression(node, node.result.type, *operands))

    def _loop(self, node: Node, names: dict[Result, str]) -> None:
        def condition() -> str:
            self._write(node.blocks[0], names)
            return self._any(self._name(node.operands[0], names))

        going = self.assign(condition())
        self.line(f"while {going}:")
        self._depth += 1
        self._write(node.blocks[1], names)
        self.line(f"{going} = {condition()}")
        self._depth -= 1

    def _expression(self, node: Node, kind: Type, first: str, *rest: str) -> str:
        match node.op:
            case "div" if kind.kind == "float":
                return f"tl.div_rn({first}, {rest[0]})" if kind == F32 else f"{first} / {rest[0]}"
            case "lshr":
                return f"({_unsigned(first, kind)} >> {_unsigned(rest[0], kind)}).to({_type(kind)})"
            case "compare":
                return f"{first} {node.detail} {rest[0]}"
            case "convert":
                return f"{first}.to({_type(kind)})"
            case "extend":
                return f"{_unsigned(first, node.operands[0].type)}.to({_type(kind)})"
            case "view":
                return f"{first}.to({_type(kind)}, bitcast=True)"
            case "select":
                return f"tl.where({first}, {', '.join(rest)})"
            case "intrinsic":
                function = {"fma": "fma", "floor": "floor", "sqrt": "sqrt_rn" if kind == F32 else "sqrt"}[node.detail]
                return f"tl.{function}({', '.join((first, *rest))})"
            case "look up":
                self.tables[node.detail[0]] = node.detail[1]
                return f"tl.load({node.detail[0]} + {first})"
            case "any":
                return self._any(first)
            case "get":
                return first
        return f"{first} {_INFIX[node.op]} {rest[0]}"
