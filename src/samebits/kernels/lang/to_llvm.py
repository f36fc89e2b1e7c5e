"""A graph as LLVM IR. No instruction carries a fast-math flag."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from samebits.kernels.lang.graph import BOOL, F32, I32, Constant, Graph, Node, Term, Type

_FOR_INTEGERS = {"div": "udiv", "rem": "urem"}
_COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}


def rendered(graph: Graph, name: str) -> str:
    """A module in which the graph is the function of that name."""
    module = _Module()
    module.define(graph, name, "")
    return "\n".join([*module.declarations, *module.definitions])


def _type(kind: Type) -> str:
    if kind.width > 1:
        return f"<{kind.width} x {_type(kind.shaped(1))}>"
    return {"int": f"i{kind.bits}", "float": "float" if kind.bits == 32 else "double", "address": "ptr"}[kind.kind]


def _suffix(kind: Type) -> str:
    return f"{f'v{kind.width}' if kind.width > 1 else ''}{kind.kind[0]}{kind.bits}"


def _number(kind: Type, bits: int) -> str:
    """LLVM writes a float32 as the float64 of the same value."""
    if kind == F32:
        [bits] = struct.unpack("q", struct.pack("d", *struct.unpack("f", struct.pack("i", bits))))
    return f"0x{bits % 2**64:016X}" if kind.kind == "float" else str(bits)


def _name(term: Term) -> str:
    if not isinstance(term, Constant):
        return f"%v{term.number}"
    element = term.type.shaped(1)
    if term.type.width == 1:
        return _number(element, term.elements[0])
    texts = {each: f"{_type(element)} {_number(element, each)}" for each in set(term.elements)}
    return f"<{', '.join(map(texts.__getitem__, term.elements))}>"


def _typed(*terms: Term) -> str:
    return ", ".join(f"{_type(each.type)} {_name(each)}" for each in terms)


def _conversion(op: str, old: Type, new: Type) -> str:
    if op == "view":
        return "inttoptr" if new.kind == "address" else "ptrtoint" if old.kind == "address" else "bitcast"
    is_wider, is_unsigned = new.bits > old.bits, op == "extend" or old.bits == 1
    if old.kind == "float":
        return "fptosi" if new.kind == "int" else "fpext" if is_wider else "fptrunc"
    if new.kind == "float":
        return "uitofp" if is_unsigned else "sitofp"
    return "zext" if is_unsigned else "sext" if is_wider else "trunc"


class _Module:
    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self.definitions: list[str] = []
        self._names: dict[Graph, str] = {}

    def define(self, graph: Graph, name: str, linkage: str) -> None:
        function = _Function(self)
        function.write(graph.body)
        result = _type(graph.results[0].type) if graph.results else "void"
        head = f"define {linkage} {result} @{name}({_typed(*graph.parameters)}) nounwind noinline {{"
        self.definitions += [head, *function.variables, *function.lines, f"ret {_typed(*graph.results) or 'void'}", "}"]

    def name_of(self, graph: Graph) -> str:
        if graph not in self._names:
            self._names[graph] = f"part{len(self._names)}"
            self.define(graph, self._names[graph], "internal")
        return f"@{self._names[graph]}"


class _Function:
    def __init__(self, module: _Module) -> None:
        self._module, self._labels = module, 0
        self.variables: list[str] = []
        self.lines: list[str] = []

    def _label(self) -> str:
        self._labels += 1
        return f"b{self._labels}"

    def write(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.result is None:
                self._statement(node)
            elif node.op == "variable":
                kind, count = node.detail
                aligned = ", align 64" if count > 1 else ""
                self.variables.append(f"{_name(node.result)} = alloca {_type(kind)}, i64 {count}{aligned}")
            else:
                self.lines.append(f"{_name(node.result)} = {self._expression(node, node.result.type)}")

    def _block(self, label: str, nodes: Sequence[Node], ending: str) -> None:
        self.lines.append(f"{label}:")
        self.write(nodes)
        self.lines.append(ending)

    def _call(self, name: str, result: Type | None, *arguments: Term) -> str:
        returned = "void" if result is None else _type(result)
        self._module.declarations[f"declare {returned} @{name}({', '.join(_type(x.type) for x in arguments)})"] = None
        return f"call {returned} @{name}({_typed(*arguments)})"

    def _any_call(self, node: Node, result: Type | None) -> str:
        if isinstance(node.detail, str):
            return self._call(node.detail, result, *node.operands)
        callee = self._module.name_of(node.detail) if node.detail else _name(node.operands[0])
        arguments = node.operands if node.detail else node.operands[1:]
        return f"call {'void' if result is None else _type(result)} {callee}({_typed(*arguments)})"

    def _statement(self, node: Node) -> None:
        operands, add = node.operands, self.lines.append
        match node.op:
            case "if":
                then, otherwise, end = self._label(), self._label(), self._label()
                weights = {None: "", True: "99, i32 1", False: "1, i32 99"}[node.detail]
                hint = weights and f', !prof !{{!"branch_weights", i32 {weights}}}'
                add(f"br {_typed(*operands)}, label %{then}, label %{otherwise}{hint}")
                self._block(then, node.blocks[0], f"br label %{end}")
                self._block(otherwise, node.blocks[1], f"br label %{end}\n{end}:")
            case "while":
                test, body, end = self._label(), self._label(), self._label()
                add(f"br label %{test}")
                self._block(test, node.blocks[0], f"br {_typed(*operands)}, label %{body}, label %{end}")
                self._block(body, node.blocks[1], f"br label %{test}\n{end}:")
            case "return":
                add(f"ret void\n{self._label()}:")
            case "set":
                add(f"store {_typed(*operands)}")
            case "store" if len(operands) == 2:
                add(f"store {_typed(*operands)}, align {operands[0].type.bits // 8}")
            case "store":
                value, address, mask = operands
                alignment = Constant(I32, (value.type.bits // 8,))
                add(self._call(f"llvm.masked.store.{_suffix(value.type)}.p0", None, value, address, alignment, mask))
            case "atomic store":
                add(f"store atomic {_typed(*operands)} monotonic, align {operands[0].type.bits // 8}")
            case "prefetch":
                add(self._call("llvm.prefetch.p0", None, *operands, *(Constant(I32, (x,)) for x in (0, 3, 1))))
            case _:
                add(self._any_call(node, None))

    def _expression(self, node: Node, kind: Type) -> str:
        operands = node.operands
        is_float = bool(operands) and operands[0].type.kind == "float"
        match node.op:
            case "add" | "sub" | "mul" | "div" | "rem" | "and" | "or" | "xor" | "shl" | "ashr" | "lshr":
                name = f"f{node.op}" if is_float else _FOR_INTEGERS.get(node.op, node.op)
                return f"{name} {_typed(operands[0])}, {_name(operands[1])}"
            case "compare":
                test = _COMPARISONS[node.detail]
                order = ("u" if test == "ne" else "o") if is_float else "" if test in ("eq", "ne") else "s"
                return f"{'fcmp' if is_float else 'icmp'} {order}{test} {_typed(operands[0])}, {_name(operands[1])}"
            case "convert" | "extend" | "view":
                return f"{_conversion(node.op, operands[0].type, kind)} {_typed(*operands)} to {_type(kind)}"
            case "intrinsic":
                return self._call(f"llvm.{node.detail}.{_suffix(kind)}", kind, *operands)
            case "any" if operands[0].type == BOOL:
                return f"or {_typed(*operands)}, 0"
            case "any":
                return self._call(f"llvm.vector.reduce.or.{_suffix(operands[0].type)}", BOOL, *operands)
            case "look up":
                return self._looked_up(node, kind)
            case "get":
                return f"load {_type(kind)}, {_typed(*operands)}"
            case "load" if len(operands) == 1:
                return f"load {_type(kind)}, {_typed(*operands)}, align {kind.bits // 8}"
            case "load":
                alignment, zeros = Constant(I32, (kind.bits // 8,)), Constant(kind, (0,) * kind.width)
                name = f"llvm.masked.load.{_suffix(kind)}.p0"
                return self._call(name, kind, operands[0], alignment, operands[1], zeros)
            case "offset":
                return f"getelementptr {_type(node.detail)}, {_typed(*operands)}"
            case "atomic add":
                return f"atomicrmw {'fadd' if kind.kind == 'float' else 'add'} {_typed(*operands)} {node.detail}"
            case "address of":
                return f"getelementptr i8, ptr {self._module.name_of(node.detail)}, i64 0"
            case "call":
                return self._any_call(node, kind)
        names = {"neg": "fneg", "insert": "insertelement", "extract": "extractelement", "shuffle": "shufflevector"}
        return f"{names.get(node.op, node.op)} {_typed(*operands)}"

    def _looked_up(self, node: Node, kind: Type) -> str:
        (name, numbers), [index], place = node.detail, node.operands, self._label()
        data = ", ".join(f"double 0x{struct.pack('>d', each).hex()}" for each in numbers)
        self._module.declarations[f"@{name} = internal constant [{len(numbers)} x double] [{data}]"] = None
        self.lines.append(f"%{place} = getelementptr double, ptr @{name}, {_typed(index)}")
        if kind.width == 1:
            return f"load double, ptr %{place}"
        gather, addresses = f"@llvm.masked.gather.{_suffix(kind)}.v{kind.width}p0", f"<{kind.width} x ptr>"
        mask = Constant(BOOL.shaped(kind.width), (1,) * kind.width)
        parameters = f"{addresses}, i32, {_type(mask.type)}, {_type(kind)}"
        self._module.declarations[f"declare {_type(kind)} {gather}({parameters})"] = None
        return f"call {_type(kind)} {gather}({addresses} %{place}, i32 8, {_typed(mask)}, {_type(kind)} poison)"
