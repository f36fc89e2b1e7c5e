"""Writes a formula of `Value`s as Triton source, in place of LLVM IR. So both back ends share every formula.

Triton's own negation, float32 division and square root are not those of IEEE 754, and its literals pass through
float32. None of them is used.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from samebits.kernels.cuda import stand_ins
from samebits.kernels.lang.values import BOOL, F32, F64, Type, Value, bits_of


class Register(NamedTuple):
    type: Type
    name: str


def type_name(kind: Type) -> str:
    """Triton's name for it."""
    return f"tl.{'float' if kind in (F32, F64) else 'int'}{bits_of(kind)}"


def _literal(kind: Type, number: Any) -> str:
    width = bits_of(kind)
    if kind in (F32, F64):
        bits = int.from_bytes(struct.pack("<f" if kind == F32 else "<d", number), "little", signed=True)
        return f"tl.full((), {bits}, tl.int{width}).to({type_name(kind)}, bitcast=True)"
    half = 0 if kind == BOOL else 1 << width - 1
    return f"tl.full((), {(int(number) + half) % (1 << width) - half}, {type_name(kind)})"


def _infix(symbol: str) -> Callable[..., Register]:
    return lambda self, a, b: self.assign(a.type, f"{self.name(a)} {symbol} {self.name(b)}")


class Writer:
    """It has those methods of `lang.builder.Builder` that a formula of single elements needs.

    `shape` is that of a block, in source. Only branches and loops need it.
    """

    def __init__(self, shape: str | None = None) -> None:
        self.tables: dict[str, Sequence[float]] = {}
        self._shape, self._lines, self._depth = shape, list[str](), 1
        self._constants: dict[str, str] = {}

    def body(self) -> str:
        """All that has been written, after the constants that it uses."""
        return "\n".join([*(f"    {name} = {text}" for text, name in self._constants.items()), *self._lines])

    def line(self, text: str) -> None:
        """Add a statement."""
        self._lines.append("    " * self._depth + text)

    def assign(self, kind: Type, text: str) -> Register:
        """Give an expression a new name."""
        register = Register(kind, f"v{len(self._lines)}")
        self.line(f"{register.name} = {text}")
        return register

    def name(self, operand: Any) -> str:
        """That of a register or a constant in the source."""
        if isinstance(operand, Register):
            return operand.name
        return self._constants.setdefault(_literal(operand.type, operand.constant), f"c{len(self._constants)}")

    fadd = add = _infix("+")
    fsub = sub = _infix("-")
    fmul = mul = _infix("*")
    udiv, urem, shl, ashr = _infix("//"), _infix("%"), _infix("<<"), _infix(">>")
    and_, or_, xor = _infix("&"), _infix("|"), _infix("^")

    def fdiv(self, a: Any, b: Any) -> Register:
        form = "tl.div_rn({}, {})" if a.type == F32 else "{} / {}"
        return self.assign(a.type, form.format(self.name(a), self.name(b)))

    def frem(self, a: Any, b: Any) -> Any:
        return stand_ins.fmod(Value(a), Value(b)).ir

    def fneg(self, x: Any) -> Any:
        return stand_ins.negated(Value(x)).ir

    def not_(self, x: Any) -> Register:
        return self.xor(x, x.type(-1))

    def lshr(self, a: Any, b: Any) -> Register:
        return self.assign(a.type, f"({self._unsigned(a)} >> {self._unsigned(b)}).to({type_name(a.type)})")

    def _unsigned(self, x: Any) -> str:
        return self.name(x) if x.type == BOOL else f"{self.name(x)}.to(tl.uint{bits_of(x.type)}, bitcast=True)"

    def _compare(self, symbol: str, a: Any, b: Any) -> Register:
        return self.assign(BOOL, f"{self.name(a)} {symbol} {self.name(b)}")

    fcmp_ordered = fcmp_unordered = icmp_signed = _compare

    def _convert(self, x: Any, kind: Type) -> Register:
        return self.assign(kind, f"{self.name(x)}.to({type_name(kind)})")

    fpext = fptrunc = fptosi = uitofp = sitofp = sext = trunc = _convert

    def zext(self, x: Any, kind: Type) -> Register:
        return self.assign(kind, f"{self._unsigned(x)}.to({type_name(kind)})")

    def bitcast(self, x: Any, kind: Type) -> Register:
        return self.assign(kind, f"{self.name(x)}.to({type_name(kind)}, bitcast=True)")

    def select(self, condition: Any, a: Any, b: Any) -> Register:
        return self.assign(a.type, f"tl.where({self.name(condition)}, {self.name(a)}, {self.name(b)})")

    def intrinsic(self, name: str, *operands: Any) -> Any:
        if name in stand_ins.INTRINSICS:
            return stand_ins.INTRINSICS[name](*map(Value, operands)).ir
        function = {"fma": "fma", "floor": "floor", "sqrt": "sqrt_rn" if operands[0].type == F32 else "sqrt"}[name]
        return self.assign(operands[0].type, f"tl.{function}({', '.join(map(self.name, operands))})")

    def looked_up(self, name: str, numbers: Sequence[float], index: Any) -> Register:
        """The table becomes a further argument of the kernel."""
        self.tables[name] = numbers
        return self.assign(F64, f"tl.load({name} + {self.name(index)})")

    def _block(self, x: Any) -> str:
        assert self._shape, "this formula has branches or loops, and so can be used only in an elementwise kernel"
        return f"tl.broadcast_to({self.name(x)}, {self._shape})"

    def any_of(self, condition: Any) -> Register:
        return self.assign(BOOL, f"tl.max({self._block(condition)}.to(tl.int32), 0) != 0")

    def on_stack(self, kind: Type) -> Register:
        return Register(kind, f"variable{len(self._lines)}")

    def load(self, slot: Register, typ: Type) -> Register:
        return self.assign(typ, slot.name)

    def store(self, x: Any, slot: Register) -> None:
        self.line(f"{slot.name} = {self._block(x)}")

    @contextlib.contextmanager
    def _indented(self, head: str) -> Iterator[None]:
        self.line(head)
        self._depth += 1
        yield
        self._depth -= 1

    def if_then(self, condition: Register, likely: bool | None) -> contextlib.AbstractContextManager[None]:
        """The condition must come from `any_of`."""
        return self._indented(f"if {condition.name}:")

    @contextlib.contextmanager
    def as_long_as(self, condition: Callable[[], Any]) -> Iterator[None]:
        going = self.any_of(condition())
        with self._indented(f"while {going.name}:"):
            yield
            self.line(f"{going.name} = {self.any_of(condition()).name}")
