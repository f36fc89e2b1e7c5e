"""Which way each overload of each op goes inside `portable()`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from samebits import torch_internals
from samebits.kernels import exact_ops, ops, table

EXACT, OURS, DECOMPOSED, REFUSED = "exact", "ours", "decomposed", "refused"

_DEVICES = ("CUDA", "HIP", "MPS", "XPU", "HPU", "MTIA", "XLA", "PrivateUse1")
_LAYOUTS = ("Sparse", "SparseCsr", "Quantized", "NestedTensor")
_OTHER_KEYS = (*_DEVICES, "MkldnnCPU", *(layout + device for layout in _LAYOUTS for device in ("CPU", "CUDA")))


class Route(NamedTuple):
    name: str  # Such as "aten::add_.Tensor".
    key: str
    entry: str | None  # Its name in the table, or None if it is refused.


def base_name(name: str) -> str:
    return name.partition("::")[2].partition(".")[0]


def _functional(base: str) -> str:
    return base if base.endswith("__") else base.removesuffix("_")


def treatment(base: str) -> str:
    """For an aten op with a kernel of its own, on the CPU."""
    ops.load()
    plain = _functional(base)
    if plain in exact_ops.EXACT or (plain.removesuffix("_copy") in exact_ops.EXACT and plain not in table.ENTRIES):
        return EXACT
    if entry := table.ENTRIES.get(base) or table.ENTRIES.get(plain) or table.ENTRIES.get(base + "_"):
        return DECOMPOSED if entry.decomposed else OURS
    return DECOMPOSED if plain in exact_ops.CALLING_OTHERS or base.startswith("_foreach_") else REFUSED


def ops_with_cpu_code() -> tuple[set[str], set[str]]:
    """The overloads that have a kernel for the CPU, and those of aten that have only one for all devices."""
    native = set(torch_internals.ops_with_kernel("CPU"))
    keys = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    shared = {name for key in keys for name in torch_internals.ops_with_kernel(key) if name.startswith("aten::")}
    return native, shared - native


def routes() -> list[Route]:
    """The kernels to replace."""
    return _routes(len(torch_internals.all_op_names()))


@functools.lru_cache(maxsize=1)
def _routes(op_count: int) -> list[Route]:
    return [*_on_the_cpu(), *_elsewhere()]


def _on_the_cpu() -> Iterator[Route]:
    ops.load()
    native, shared = ops_with_cpu_code()
    with_native = {_functional(base_name(name)) for name in native if name.startswith("aten::")}
    composites = {base for base, entry in table.ENTRIES.items() if entry.composite}
    for name in sorted(native | shared | {f"aten::{base}" for base in composites} | _composite_outs(composites)):
        base = base_name(name)
        entry = next((each for each in (base, _functional(base)) if each in table.ENTRIES), None)
        if not name.startswith("aten::"):
            if _is_foreign(name, "CPU"):
                yield Route(name, "CPU", None)
        elif entry is None:
            if treatment(base) == REFUSED or (name in native and treatment(base) != EXACT):
                yield Route(name, "CPU", None)
        elif name in native or _functional(base) not in with_native or entry in composites:
            yield Route(name, "CPU", entry)
            if entry in composites and (name == f"aten::{entry}" or name not in native | shared):
                yield Route(name, "AutogradCPU", entry)


def _composite_outs(composites: set[str]) -> set[str]:
    return {f"aten::{base}.out" for base in composites}.intersection(torch_internals.all_op_names())


def _elsewhere() -> Iterator[Route]:
    for key in _OTHER_KEYS:
        for name in torch_internals.ops_with_kernel(key):
            if treatment(base_name(name)) != EXACT if name.startswith("aten::") else _is_foreign(name, key):
                yield Route(name, key, None)


def _is_foreign(name: str, key: str) -> bool:
    """A kernel in Python does its work through other ops."""
    return name.partition("::")[0] not in exact_ops.NAMESPACES and not torch_internals.has_python_kernel(name, key)
