"""Fused steps as a Python function without branches. On the CPU, loops get addresses and no tensor is made for them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits import devices
from samebits.kernels import backend
from samebits.kernels.broadcasting import POSITION, Bits
from samebits.kernels.compiling.fusion import Loop
from samebits.kernels.compiling.steps import Call, Key, Pointwise, Step, View, leaves, storages_in
from samebits.kernels.cpu.elementwise import filler
from samebits.torch_internals import empty_strided

#: It empties the list that it is given, and drops each storage after its last use.
Program = Callable[[list[Any]], list[Any]]


def _viewed(view: View, holder: Tensor) -> Tensor:
    start = (holder.storage_offset() * holder.itemsize + view.offset) // view.dtype.itemsize
    x = holder.new_empty(0, dtype=view.dtype).set_(holder.untyped_storage(), start, view.shape, view.strides)
    return x.conj() if view.is_conj else x


def _alone(step: Pointwise, target: Tensor, *operands: Any) -> None:
    if step.working is not None:
        backend.elementwise(step.formula, *operands, dtype=step.working, into=target)
    else:
        given = [x.expand_as(target).flatten() if isinstance(x, Tensor) else x for x in operands]
        backend.fill(step.formula, (flat := target.new_empty(target.numel()),), *given)
        target.copy_(flat.view(target.shape))


class _Writer:
    def __init__(self, holders: Mapping[int, View], given: Sequence[int]) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self._holders, self.held = holders, set(given)

    def constant(self, value: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def holder(self, number: int) -> str:
        if number not in self.held:
            own = self._holders[number]
            make = functools.partial(empty_strided, own.shape, own.strides, dtype=own.dtype, device=own.device)
            self.lines.append(f"s{number} = {self.constant(make)}()")
            self.held.add(number)
        return f"s{number}"

    def value(self, value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(self.value, value))}]"
        if isinstance(value, Key):
            return f"s{value.storage}"
        if not isinstance(value, View):
            return self.constant(value)
        name, own = self.holder(value.storage), self._holders[value.storage]
        if value == own:
            return name
        if value.dtype is not own.dtype or value.is_conj or own.is_conj:
            return f"{self.constant(functools.partial(_viewed, value))}({name})"
        start = f", {name}.storage_offset() + {value.offset // value.dtype.itemsize}" if value.offset else ""
        return f"{name}.as_strided({value.shape}, {value.strides}{start})"

    def operand(self, value: Any) -> str:
        return f"{self.constant(Bits)}({self.value(value)})" if isinstance(value, Key) else self.value(value)

    def _names(self, results: Any) -> str:
        if isinstance(results, list):
            return f"[{', '.join(map(self._names, results))}]"
        if results is None:
            return "_"
        self.held.add(results)
        return f"s{results}"

    def step(self, step: Step | Loop) -> None:
        if isinstance(step, Call):
            arguments = [
                *map(self.value, step.args),
                *(f"**{{{k!r}: {self.value(x)}}}" for k, x in step.kwargs.items()),
            ]
            line = f"{self._names(step.results)} = {self.constant(step.function)}({', '.join(arguments)})"
        elif isinstance(step, Pointwise):
            arguments = [self.constant(step), *map(self.operand, (step.target, *step.operands))]
            line = f"{self.constant(_alone)}({', '.join(arguments)})"
        elif devices.uses_triton(torch.empty(0, device=step.targets[0].device)):
            arguments = [f"tuple({self.value(step.targets)})", *map(self.operand, step.operands)]
            line = f"{self.constant(backend.fill)}({self.constant(step.formula)}, {', '.join(arguments)})"
        else:
            run = filler(step.formula, [_form(x) for x in step.targets], *map(_form, step.operands))
            passed = [each for each in (*step.operands, *step.targets) if each is not POSITION]
            line = f"{self.constant(run)}({', '.join(map(self._address, passed))})"
        self.lines.append(line)

    def _address(self, value: Any) -> str:
        if not isinstance(value, View):
            return self.value(value)
        return f"{self.holder(value.storage)}.data_ptr()" + (f" + {value.offset}" if value.offset else "")


def _form(value: Any) -> Any:
    if isinstance(value, View):
        return empty_strided(value.shape, value.strides, dtype=value.dtype, device="meta")
    return Bits(0) if isinstance(value, Key) else value


def _used_by(step: Step | Loop) -> set[int]:
    if isinstance(step, Call):
        return step.reads | {each for each in leaves(step.results) if each is not None}
    return storages_in([step.operands, step.targets if isinstance(step, Loop) else step.target])


def written(
    steps: Sequence[Step | Loop], holders: Mapping[int, View], given: Sequence[int], results: list[Any]
) -> Program:
    """It takes a tensor or a key for each of `given`. Results that are equal views come as one tensor."""
    writer, kept = _Writer(holders, given), storages_in(results)
    writer.lines += [f"[{', '.join(f's{each}' for each in given)}] = given", "given.clear()"]
    last = {number: at for at, step in enumerate(steps) for number in _used_by(step)}
    for at, step in enumerate(steps):
        writer.step(step)
        writer.lines += [f"del s{number}" for number in _used_by(step) - kept if last[number] == at]
    names = {each: f"r{at}" for at, each in enumerate(results) if isinstance(each, View)}
    for each, name in names.items():
        writer.lines.append(f"{name} = {writer.value(each)}")
    writer.lines.append(f"return [{', '.join(names[x] if isinstance(x, View) else writer.value(x) for x in results)}]")
    exec(compile("\n    ".join(["def program(given):", *writer.lines]), __file__, "exec"), writer.constants)
    return writer.constants["program"]  # type: ignore[no-any-return]
