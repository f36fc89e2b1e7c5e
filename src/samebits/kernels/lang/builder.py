"""What the language needs beyond single instructions, in LLVM IR."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from samebits.kernels.lang.values import F64, I8, Type, Value, call, joined, suffix

ADDRESS = ir.PointerType()


class Builder(ir.IRBuilder):  # type: ignore[misc]
    def intrinsic(self, name: str, *values: Any) -> Any:
        return call(f"llvm.{name}.{suffix(values[0].type)}", values[0].type, *values)

    def any_of(self, condition: Any) -> Any:
        return (Value(self.bitcast(condition, ir.IntType(Value(condition).width))) != 0).ir

    def on_stack(self, kind: Type, count: int = 1) -> Any:
        block = self.block
        self.position_at_start(self.function.entry_basic_block)
        slot = self.alloca(kind, count)
        slot.type, slot.align = ADDRESS, 64 if count > 1 else None
        self.position_at_end(block)
        return slot

    @contextlib.contextmanager
    def as_long_as(self, condition: Callable[[], Any]) -> Iterator[None]:
        test, body, end = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        self.cbranch(condition(), body, end)
        self.position_at_end(body)
        yield
        self.branch(test)
        self.position_at_end(end)

    def looked_up(self, name: str, numbers: Sequence[float], index: Any) -> Any:
        if name not in self.module.globals:
            data = bytearray(struct.pack(f"{len(numbers)}d", *numbers))
            array = ir.GlobalVariable(self.module, ir.ArrayType(I8, len(data)), name)
            array.initializer, array.global_constant, array.linkage = array.value_type(data), True, "internal"
            array.type, array.align = ADDRESS, 8
        indices = (Value(index).at(position).ir for position in range(Value(index).width))
        addresses = (self.gep(self.module.globals[name], [each], source_etype=F64) for each in indices)
        return joined([Value(self.load(each, typ=F64, align=8)) for each in addresses]).ir
