"""Any formula of `Value`s over broadcast tensors and numbers, in one pass.

Operands are converted to float32, or to float64 if that is the result's dtype, and the result is rounded once more if
it is narrower. The tail of a row runs the same formula as its body.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.kernels.broadcasting import POSITION, Bits, Formula, Walk, walk_of, watcher
from samebits.kernels.cpu.launch import Job, ceil_div, kernel
from samebits.kernels.cpu.target import width_of
from samebits.kernels.lang.control import Span, loop, spans
from samebits.kernels.lang.memory import STORED_AS, canonical, working_dtype
from samebits.kernels.lang.values import Type, Value, at_most, integer, vector_positions
from samebits.torch_internals import empty_like, empty_strided

DIMENSIONS = 5  # What remains after merging those that can be merged. More take a copy.
_TASK = 4096
_WORK_PER_ELEMENT = 2
_MOST_PLANS = 8192
_CPU = torch.device("cpu")


class _Operand:
    """In a kernel: a number, the position, or a tensor. `step` is the stride along a row: 0, 1, or 2 for any other."""

    def __init__(self, job: Job, dtype: Any, step: int | None, element: Type | None) -> None:
        self.step, self._element = step, element
        self.data = job.pointer(dtype) if isinstance(dtype, torch.dtype) else None
        self._constant = self._taken(job.real()) if dtype is float else job.integers(1)[0] if dtype is Bits else None
        self.strides: list[Value] = []

    def _taken(self, x: Value) -> Value:
        return x.to(self._element or x.element)

    def go_to(self, place: list[Value]) -> None:
        self._start = sum((index * stride for index, stride in zip(place, self.strides, strict=False)), integer(0))
        if self.data is not None and self.step == 0:
            self._constant = self._taken(self.data[self._start])

    def read(self, span: Span) -> Value:
        if self._constant is not None:
            return self._constant.spread(span.width)
        if self.data is None:
            return (vector_positions(span.width) + span.start) * self.strides[-1] + self._start
        row = self.data + self._start
        return self._taken(row[span] if self.step == 1 else row.strided(span, self.strides[-1]))

    def write(self, span: Span, value: Value) -> None:
        assert self.data is not None
        row = self.data + self._start
        value = canonical(value.to(row.element)) if row.dtype.itemsize > 2 and self._element else value
        if self.step == 1:
            row[span] = value
        else:
            row.scatter(span, self.strides[-1], value)


@kernel
def _kernel(job: Job, formula: Formula, working: torch.dtype | None, forms: tuple[Any, ...], outputs: int) -> None:
    """A form is the dtype and the step of an operand. Outputs come last. Without a working dtype none is converted."""
    operands = [_Operand(job, dtype, step, STORED_AS[working] if working else None) for dtype, step in forms]
    *outer, rows, length, task_rows, task_length, row_tasks, length_tasks = job.integers(DIMENSIONS + 4)
    for each in operands:
        each.strides = [] if each.step is None else job.integers(DIMENSIONS)
    for task in job.tasks():
        column, rest = task % length_tasks * task_length, task // length_tasks
        first_row, rest = rest % row_tasks * task_rows, rest // row_tasks
        place: list[Value] = []
        for size in reversed(outer):
            place, rest = [rest % size, *place], rest // size
        for row in loop(first_row, at_most(first_row + task_rows, rows)):
            for each in operands:
                each.go_to([*place, row, column])
            for span in spans(at_most(length - column, task_length), width_of(working or torch.float32)):
                results = formula(*(each.read(span) for each in operands[:-outputs]))
                results = [results] if isinstance(results, Value) else results
                for target, result in zip(operands[-outputs:], results, strict=True):
                    target.write(span, result)


#: The function is None if there is nothing to do, or if the operands must be copied first.
_Plan = tuple[Callable[..., None] | None, Walk]

_plans: dict[tuple[Any, ...], _Plan] = {}
_NUMBERS = (float, int, bool, Bits)


def elementwise(
    formula: Formula, *operands: Any, dtype: torch.dtype | None = None, into: Tensor | None = None
) -> Tensor:
    """`dtype` defaults to PyTorch's promotion of the operands, and to the default dtype if that is no float."""
    in_place = into is operands[0]
    key: tuple[Any, ...] = (formula, dtype, torch.get_default_dtype(), in_place)
    arguments = []
    for each in operands:
        if type(each) in _NUMBERS:
            key += (type(each),)
            arguments.append(each)
        elif isinstance(each, Tensor):
            key += (each.dtype, each.shape, each.stride())
            arguments.append(each.data_ptr())
        else:
            key += (type(each),)
    if into is not None and not in_place:
        key += (None, into.dtype, into.shape, into.stride())
    plan = _plans.get(key)
    if plan is None:
        plan = _kept(key, _plan(formula, operands, dtype, () if into is None else (into,)))
    run, walk = plan
    shape, strides, dtype, model, extents, extent, _, _ = walk
    if into is not None:
        out, address = into, arguments[0] if in_place else into.data_ptr()
        for place, size in extents:
            if address - size < arguments[place] < address + extent:  # It reads what it writes, maybe elsewhere.
                run = None
    else:
        out = empty_like(operands[model]) if model >= 0 else empty_strided(shape, strides, dtype=dtype, device=_CPU)
        address = out.data_ptr()
    if run is None:
        return out.copy_(_on_copies(formula, operands, walk)) if out.numel() else out
    run(*arguments, address)
    if tell := watcher.get():
        tell(formula, operands, dtype, out)
    return out


def update(formula: Formula, targets: Sequence[Tensor], *others: Any) -> None:
    """`targets = formula(*targets, *others)`, in place. No two of the tensors may share memory."""
    if run := updater(formula, targets, *others):
        arguments = [each.data_ptr() if isinstance(each, Tensor) else each for each in (*targets, *others)]
        run(*arguments, *arguments[: len(targets)])
    elif targets[0].numel():
        copies = [each.contiguous() for each in targets]
        update(formula, copies, *(each.contiguous() if isinstance(each, Tensor) else each for each in others))
        for target, copy in zip(targets, copies, strict=True):
            target.copy_(copy)


def updater(formula: Formula, targets: Sequence[Tensor], *others: Any) -> Callable[..., None] | None:
    """`update` for tensors of these forms, unless it needs copies or has nothing to do.

    It takes the addresses and numbers of the targets and the others, and then the targets' again.
    """
    operands = (*targets, *others)
    forms = ((x.dtype, x.shape, x.stride()) if isinstance(x, Tensor) else type(x) for x in operands)
    key = formula, len(targets), *forms
    return (_plans.get(key) or _kept(key, _plan(formula, operands, targets[0].dtype, targets)))[0]


def fill(formula: Formula, targets: Sequence[Tensor], *operands: Any) -> None:
    """`targets = formula(*operands)`, where the formula does all converting and makes its NaNs canonical itself.

    It gets each tensor in its own working precision, and numbers as float64. The dimensions must merge to `DIMENSIONS`.
    """
    passed = (each for each in (*operands, *targets) if each is not POSITION)
    filler(formula, targets, *operands)(*(each.data_ptr() if isinstance(each, Tensor) else each for each in passed))


def filler(formula: Formula, targets: Sequence[Tensor], *operands: Any) -> Callable[..., None]:
    """`fill` for tensors of these forms, as a function of the operands' addresses and numbers, and the targets'."""
    run = _plan(formula, operands, targets[0].dtype, targets, converts=False)[0]
    assert run is not None
    return run


def _kept(key: tuple[Any, ...], plan: _Plan) -> _Plan:
    if len(_plans) > _MOST_PLANS:
        _plans.clear()
    _plans[key] = plan
    return plan


def _on_copies(formula: Formula, operands: Sequence[Any], walk: Walk) -> Tensor:
    copies = [each.expand(walk.shape).contiguous() if isinstance(each, Tensor) else each for each in operands]
    out = torch.empty(walk.shape, dtype=walk.dtype, device=_CPU)
    return elementwise(formula, *copies, dtype=walk.dtype, into=out)


def _plan(
    formula: Formula, operands: Sequence[Any], dtype: torch.dtype | None, targets: Sequence[Tensor], *,
    converts: bool = True,
) -> _Plan:  # fmt: skip
    walk = walk_of(operands, dtype, targets)
    sizes, count = walk.sizes, math.prod(walk.shape)
    if count == 0 or len(sizes) > DIMENSIONS:
        return None, walk
    padding = DIMENSIONS - len(sizes)
    *outer, rows, length = [1] * padding + sizes
    task_rows, task_length = max(1, _TASK // length), min(length, _TASK)
    counts = [ceil_div(rows, task_rows), ceil_div(length, task_length)]
    geometry = [*outer, rows, length, task_rows, task_length, *counts]
    forms: list[tuple[Any, int | None]] = []
    for kind, own in walk.forms:
        geometry += [] if own is None else [0] * padding + own
        forms.append((kind, None if own is None else 1 if length == 1 else min(own[-1], 2)))
    code = _kernel(formula, working_dtype(walk.dtype) if converts else None, tuple(forms), len(targets) or 1)
    return code.bound(math.prod([*outer, *counts]), count * _WORK_PER_ELEMENT, *geometry), walk
