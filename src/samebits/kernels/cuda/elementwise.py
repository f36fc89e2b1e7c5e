"""Any formula over broadcast tensors and numbers. The whole kernel is written for the formula."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from samebits import devices, torch_internals
from samebits.kernels.broadcasting import POSITION, Bits, Formula, Position, Walk, as_bits, walk_of, watcher
from samebits.kernels.cuda.source import element_of, jitted, raw, to_memory
from samebits.kernels.lang.memory import STORED_AS, narrowed, widened
from samebits.kernels.lang.to_triton import Source
from samebits.kernels.lang.values import F64, I64, Value, graph_of
from samebits.kernels.offsets import Table

_BLOCK = 1024
_MOST_WALKS = 8192
_walks: dict[tuple[Any, ...], Walk] = {}


@functools.cache
def _kernel(
    formula: Formula, dtype: torch.dtype | None, forms: tuple[Any, ...], outputs: int, dims: int
) -> tuple[Any, list[Table]]:
    """Its arguments are the count, the sizes, each operand and its strides, and the tables. Outputs come last."""
    parameters, numbers, places = ["count", *(f"size{axis}" for axis in range(dims))], [], []
    source = Source(f"({_BLOCK},)")
    source.line(f"at0 = tl.program_id(0).to(tl.int64) * {_BLOCK} + tl.arange(0, {_BLOCK})")
    source.line("inside = at0 < count")
    for axis in reversed(range(1, dims)):
        source.line(f"at{axis}, at0 = at0 % size{axis}, at0 // size{axis}")
    for number, form in enumerate(forms):
        name, strides = f"x{number}", [f"x{number}_step{axis}" for axis in range(dims)]
        if form in (float, Bits):
            parameters.append(f"{name}: tl.int64")
            numbers.append(name)
            places.append(name)
        else:
            offset = " + ".join(f"at{axis} * {stride}" for axis, stride in enumerate(strides))
            parameters += strides if form is Position else [name, *strides]
            places.append(offset if form is Position else f"{name} + ({offset})")
    inputs, as_integers = forms[:-outputs], f"tl.broadcast_to(tl.cast({{}}, tl.int64), ({_BLOCK},))"
    loads = ["tl.load({}, inside, 0)" if isinstance(form, torch.dtype) else as_integers for form in inputs]
    loaded = [source.assign(load.format(place)) for load, place in zip(loads, places, strict=False)]
    graph = graph_of(_on_stored(formula, dtype, forms, outputs), *(STORED_AS.get(form, I64) for form in inputs))
    for place, result in zip(places[-outputs:], source.compute(graph, loaded), strict=True):
        source.line(f"tl.store({place}, {result}, inside)")
    kernel = jitted([*parameters, *source.tables], source.text(), do_not_specialize=numbers)
    return kernel, [Table(np.array(each)) for each in source.tables.values()]


def _on_stored(formula: Formula, dtype: torch.dtype | None, forms: tuple[Any, ...], outputs: int) -> Formula:
    def read(form: Any, x: Value) -> Value:
        if form in (Bits, Position):
            return x
        x = x.viewed_as(F64) if form is float else widened(form, x)
        return x if dtype is None else x.to(element_of(dtype))

    def on_stored(*values: Value) -> list[Value]:
        results, store = formula(*map(read, forms, values)), narrowed if dtype is None else to_memory
        return list(map(store, forms[-outputs:], [results] if isinstance(results, Value) else results))

    return on_stored


def _walk(operands: Sequence[Any], dtype: torch.dtype | None, targets: Sequence[Tensor]) -> Walk:
    forms = ((x.dtype, x.shape, x.stride()) if isinstance(x, Tensor) else type(x) for x in (*operands, *targets))
    key = (dtype, torch.get_default_dtype(), len(targets), bool(targets) and targets[0] is operands[0], *forms)
    walk = _walks.get(key)
    if walk is None:
        if len(_walks) > _MOST_WALKS:
            _walks.clear()
        walk = _walks[key] = walk_of(operands, dtype, targets)
    return walk


def _run(
    formula: Formula, walk: Walk, operands: Sequence[Any], targets: Sequence[Tensor], *, converts: bool = True
) -> None:
    count, device, sizes = math.prod(walk.shape), targets[0].device, walk.sizes or [1]
    if not count:
        return
    arguments: list[Any] = [count, *sizes]
    for each, (form, strides) in zip((*operands, *targets), walk.forms, strict=True):
        if strides is None:
            arguments.append(as_bits(float(each)) if form is float else int(each))
        else:
            arguments += [*([] if each is POSITION else [raw(each)]), *(strides or [0])]
    forms = tuple(form for form, _ in walk.forms)
    kernel, tables = _kernel(formula, walk.dtype if converts else None, forms, len(targets), len(sizes))
    with torch_internals.no_dispatch_modes():  # What a launch does with its arguments is no part of the program.
        devices.launch(kernel, device, triton.cdiv(count, _BLOCK), *arguments, *(each.on(device) for each in tables))


def _overlaps(walk: Walk, operands: Sequence[Any], target: Tensor) -> bool:
    passed, address = [each for each in operands if each is not POSITION], target.data_ptr()
    return any(address - size < passed[place].data_ptr() < address + walk.extent for place, size in walk.extents)


def elementwise(
    formula: Formula, *operands: Any, dtype: torch.dtype | None = None, into: Tensor | None = None
) -> Tensor:
    """As `cpu.elementwise.elementwise`."""
    walk = _walk(operands, dtype, () if into is None else (into,))
    if into is None:
        model = next(each for each in operands if isinstance(each, Tensor))
        into = torch.empty_strided(walk.shape, walk.strides, dtype=walk.dtype, device=model.device)
    elif _overlaps(walk, operands, into):
        return into.copy_(
            elementwise(formula, *operands, dtype=walk.dtype, into=into.new_empty(into.shape, dtype=walk.dtype))
        )
    _run(formula, walk, operands, (into,))
    if tell := watcher.get():
        tell(formula, operands, walk.dtype, into)
    return into


def update(formula: Formula, targets: Sequence[Tensor], *others: Any) -> None:
    """As `cpu.elementwise.update`."""
    operands = (*targets, *others)
    _run(formula, _walk(operands, targets[0].dtype, targets), operands, targets)


def fill(formula: Formula, targets: Sequence[Tensor], *operands: Any) -> None:
    """As `cpu.elementwise.fill`."""
    _run(formula, _walk(operands, targets[0].dtype, targets), operands, targets, converts=False)
