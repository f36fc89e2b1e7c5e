"""Joins elementwise steps into loops. Each link of a loop rounds to its dtype, as if it had been stored and read back.

A loop waits until another step needs what it writes, or writes what it reads. A new elementwise step joins the waiting
loops that it touches, if it meets them element for element. What no later step reads is never stored.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from samebits.kernels.broadcasting import POSITION, Bits, Formula, broadcast_strides, merged
from samebits.kernels.compiling.steps import Call, Key, Pointwise, Step, View, storages_in
from samebits.kernels.cpu.elementwise import DIMENSIONS
from samebits.kernels.lang.memory import STORED_AS, canonical, rounded, working_dtype
from samebits.kernels.lang.values import Value

_MOST_LINKS = 32


class _Link(NamedTuple):
    formula: Formula
    #: Among the loop's operands and then the links before it.
    places: tuple[int, ...]
    working: torch.dtype | None
    dtype: torch.dtype


@dataclass(frozen=True)
class Chain:
    """The formula of a loop, as `backend.fill` takes it."""

    links: tuple[_Link, ...]
    #: The places of the operands that stay integers, and those of the results.
    integers: frozenset[int]
    results: tuple[int, ...]

    def __call__(self, *operands: Value) -> list[Value]:
        computed, stored = list(operands), list(operands)  # They differ in their NaNs, which our formulas ignore.
        for formula, places, working, dtype in self.links:
            if working is None:
                result = as_stored = rounded(dtype, formula(*(stored[at] for at in places)))
            else:
                element = STORED_AS[working_dtype(working)]
                given = (computed[at] if at in self.integers else computed[at].to(element) for at in places)
                result = rounded(dtype, formula(*given))
                as_stored = canonical(result)
            computed.append(result)
            stored.append(as_stored)
        return [stored[at] for at in self.results]


class Loop(NamedTuple):
    """All its views have one shape."""

    formula: Chain
    operands: list[Any]
    targets: list[View]


def _views(step: Pointwise) -> list[View]:
    return [each for each in (*step.operands, step.target) if isinstance(each, View)]


def _with_strides(step: Pointwise, shape: Sequence[int], strides: Iterable[Sequence[int]]) -> Pointwise:
    views = {
        old: replace(old, shape=tuple(shape), strides=tuple(new))
        for old, new in zip(_views(step), strides, strict=True)
    }
    operands = tuple(views[each] if isinstance(each, View) else each for each in step.operands)
    return replace(step, operands=operands, target=views[step.target])


def _in_memory_order(step: Pointwise) -> Pointwise | None:
    """With all its views in one shape, of as few dimensions as may be. None if it must run by itself."""
    shape = list(step.target.shape)
    sizes, strides = merged(shape, [broadcast_strides(view.shape, view.strides, len(shape)) for view in _views(step)])
    kept = [stride for size, stride in zip(shape, step.target.strides, strict=True) if size > 1]
    is_row_major = kept == sorted(kept, reverse=True)
    if len(sizes) > DIMENSIONS or not all(strides[-1]) or (POSITION in step.operands and not is_row_major):
        return None
    step = _with_strides(step, sizes, strides)
    return None if _clash([replace(step, target=replace(step.target, storage=-1))], [step], strictly=True) else step


def _refined(step: Pointwise, shape: Sequence[int]) -> Pointwise:
    """In a shape that splits its dimensions further."""
    old, inner = step.target.shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    blocks = [math.prod(old[axis + 1 :]) for axis in range(len(old))]
    axes = [next(axis for axis, block in enumerate(blocks) if block <= each) for each in inner]
    strides = (
        [view.strides[axis] * (each // blocks[axis]) for axis, each in zip(axes, inner, strict=True)]
        for view in _views(step)
    )
    return _with_strides(step, shape, strides)


def _common_shape(*shapes: Sequence[int]) -> list[int] | None:
    cuts = sorted({1, *(each for shape in shapes for each in itertools.accumulate(shape[::-1], operator.mul))})
    pairs = list(itertools.pairwise(cuts))
    if len(set(map(math.prod, shapes))) > 1 or len(pairs) > DIMENSIONS or any(high % low for low, high in pairs):
        return None
    return [high // low for low, high in reversed(pairs)]


def _clash(some: Sequence[Pointwise], others: Sequence[Pointwise], *, strictly: bool) -> bool:
    """Whether one side writes to a storage that the other uses; `strictly`, other than element for element."""
    for writers, users in ((some, others), (others, some)):
        used = {view for step in users for view in _views(step)}
        for target in {step.target for step in writers}:
            if any(view.storage == target.storage and not (strictly and view == target) for view in used):
                return True
    return False


def _joined(loops: Sequence[list[Pointwise]]) -> list[Pointwise] | None:
    shape = _common_shape(*(each[0].target.shape for each in loops))
    if shape is None or sum(map(len, loops)) > _MOST_LINKS or len({each[0].target.device for each in loops}) > 1:
        return None
    first, second = ([_refined(step, shape) for step in each] for each in loops)
    return None if _clash(first, second, strictly=True) else first + second


def _scheduled(steps: Iterable[Step], inputs: set[int]) -> Iterator[Step | list[Pointwise]]:
    """The inputs may share memory, so a step that writes to one waits for no loop."""
    waiting: list[list[Pointwise]] = []
    for step in steps:
        writes = step.writes if isinstance(step, Call) else {step.target.storage}
        if isinstance(step, Pointwise) and not math.prod(step.target.shape):
            continue
        if isinstance(step, Pointwise) and not writes & inputs and (own := _in_memory_order(step)):
            loop = [own]
            for other in [each for each in waiting if _clash(each, [own], strictly=False)]:
                waiting.remove(other)
                if joined := _joined([other, loop]):
                    loop = joined
                else:
                    yield other
            waiting.append(loop)
            continue
        reads = step.reads if isinstance(step, Call) else storages_in(_views(step))
        for other in list(waiting):
            written, used = {x.target.storage for x in other}, storages_in([_views(x) for x in other])
            if written & reads or used & writes or writes & inputs:
                waiting.remove(other)
                yield other
        yield step
    yield from waiting


def _as_loop(steps: Sequence[Pointwise], needed: set[int]) -> Loop | None:
    stored = {step.target for step in steps if step.target.storage in needed}
    wanted, kept = set(stored), list[Pointwise]()
    for step in reversed(steps):
        if step.target in wanted:
            wanted = wanted - {step.target} | {each for each in step.operands if isinstance(each, View)}
            kept.insert(0, step)
    operands: list[Any] = []
    known: dict[View, int] = {}  # A link's place is its complement, until the operands have been counted.
    found = []
    for number, step in enumerate(kept):
        places = []
        for each in step.operands:
            if isinstance(each, View) and each in known:
                places.append(known[each])
                continue
            places.append(len(operands))
            operands.append(each)
            if isinstance(each, View):
                known[each] = places[-1]
        known[step.target] = ~number
        found.append(places)

    def final(places: Iterable[int]) -> tuple[int, ...]:
        return tuple(at if at >= 0 else len(operands) + ~at for at in places)

    links = (_Link(x.formula, final(places), x.working, x.target.dtype) for x, places in zip(kept, found, strict=True))
    integers = frozenset(at for at, each in enumerate(operands) if each is POSITION or isinstance(each, Key | Bits))
    targets = [each for each in known if each in stored]
    return Loop(Chain(tuple(links), integers, final(known[x] for x in targets)), operands, targets) if kept else None


def fused(steps: Sequence[Step], inputs: set[int], results: set[int]) -> tuple[list[Step | Loop], set[int]]:
    """The steps that compute those results, and all the storages that they read."""
    found: list[Step | Loop] = []
    needed = set(results)
    for step in reversed(list(_scheduled(steps, inputs))):
        if not isinstance(step, list):
            found.append(step)
            needed |= step.reads if isinstance(step, Call) else storages_in(step.operands)
        elif loop := _as_loop(step, needed):
            found.append(loop)
            needed |= storages_in(loop.operands)
    return found[::-1], needed
