"""Which way each overload of each op goes inside `portable()`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from samebits import devices, torch_internals
from samebits.kernels import exact_ops, ops, table

EXACT, OURS, DECOMPOSED, REFUSED = "exact", "ours", "decomposed", "refused"
#: In place of an entry: the op has a kernel for CUDA, but on the CPU it only calls other ops, and that code is to run.
AS_ON_THE_CPU = "(as on the CPU)"

_DEVICES = ("HIP", "MPS", "XPU", "HPU", "MTIA", "XLA", "PrivateUse1")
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


def ops_with_code(key: str) -> tuple[set[str], set[str]]:
    """The overloads of aten that have a kernel for this device, and those that have only one for all devices."""
    native = {name for name in torch_internals.ops_with_kernel(key) if name.startswith("aten::")}
    keys = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    shared = {name for key in keys for name in torch_internals.ops_with_kernel(key) if name.startswith("aten::")}
    return native, shared - native


def routes() -> list[Route]:
    """The kernels to replace."""
    served = ("CPU", "CUDA") if devices.HAS_CUDA_BUILD else ("CPU",)
    found = [*_of_aten(), *(route for key in served for route in _of_extensions(key))]
    for key in {"CUDA", *_OTHER_KEYS}.difference(served):
        names = (name for name in torch_internals.ops_with_kernel(key) if not name.startswith("aten::"))
        found += [Route(name, key, None) for name in names if _is_foreign(name, key)]
    return found


@functools.cache
def _of_aten() -> list[Route]:
    ops.load()
    if devices.HAS_CUDA_BUILD:
        return [*_on("CPU"), *_on_cuda(), *_refused_on(_OTHER_KEYS)]
    return [*_on("CPU"), *_refused_on(("CUDA", *_OTHER_KEYS))]


def _on(key: str) -> Iterator[Route]:
    (native, shared), entries = ops_with_code(key), table.entries(key)
    with_native = {_functional(base_name(name)) for name in native}
    composites = {base for base, entry in entries.items() if entry.composite and "::" not in base}
    overloads = {f"aten::{base}{overload}" for base in composites for overload in ("", ".out", ".input")}
    for name in sorted(native | shared | overloads.intersection(torch_internals.all_op_names())):
        base = base_name(name)
        entry = next((each for each in (base, _functional(base)) if each in entries), None)
        if entry is None:
            if treatment(base) == REFUSED or (name in native and treatment(base) != EXACT):
                yield Route(name, key, None)
        elif name in native or _functional(base) not in with_native or entry in composites:
            yield Route(name, key, entry)
            if entry in composites and (name == f"aten::{entry}" or name not in native | shared):
                yield Route(name, f"Autograd{key}", entry)


def _of_extensions(key: str) -> Iterator[Route]:
    """An op that has one kernel for all devices may compute by itself too, unless it is PyTorch's own."""
    native = {name for name in torch_internals.ops_with_kernel(key) if not name.startswith("aten::")}
    for name in sorted(native):
        if entry := table.ENTRIES.get(name):
            yield from (Route(name, each, name) for each in (key, f"Autograd{key}")[: 1 + entry.composite])
        elif _is_foreign(name, key):
            yield Route(name, key, None)
    for shared, keys in (("CompositeExplicitAutograd", [key]), ("CompositeImplicitAutograd", [key, f"Autograd{key}"])):
        for name in set(torch_internals.ops_with_kernel(shared)) - native:
            if name.partition("::")[0] not in exact_ops.PYTORCHS_OWN and _is_foreign(name, shared):
                yield from (Route(name, each, None) for each in keys)


def _on_cuda() -> Iterator[Route]:
    """An overload that only CUDA has a kernel for goes the way that it goes on the CPU, if there is one."""
    (native, shared), only_cuda = ops_with_code("CPU"), set(torch_internals.ops_with_kernel("CUDA"))
    only_cuda -= native | {route.name for route in _on("CPU")}
    implicit = set(torch_internals.ops_with_kernel("CompositeImplicitAutograd"))
    for route in _on("CUDA"):
        if route.name not in only_cuda:
            yield route
        elif route.name in shared | implicit:
            yield route._replace(entry=AS_ON_THE_CPU)
            if route.name not in shared:
                yield Route(route.name, "AutogradCUDA", AS_ON_THE_CPU)
        else:
            yield route._replace(entry=None)


def _refused_on(keys: tuple[str, ...]) -> Iterator[Route]:
    for key in keys:
        for name in torch_internals.ops_with_kernel(key):
            if name.startswith("aten::") and treatment(base_name(name)) != EXACT:
                yield Route(name, key, None)


def _is_foreign(name: str, key: str) -> bool:
    """A kernel in Python does its work through other ops."""
    return name.partition("::")[0] not in exact_ops.NAMESPACES and not torch_internals.has_python_kernel(name, key)
