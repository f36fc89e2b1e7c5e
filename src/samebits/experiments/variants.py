"""For each axis of --vary, the other conditions to try, given what the control run met."""

from __future__ import annotations

import os
import platform
from dataclasses import dataclass, field

from samebits.axes.workers import probe as workers
from samebits.experiments.breakdowns import why_with_error
from samebits.plan import ISA, LISTDIR, THREADS, WORKERS
from samebits.recording.events import Leak
from samebits.recording.scratch import Recording
from samebits.sources import environment, hashes, listings, processor

#: What makes the libraries beside PyTorch's own kernels, ours among them, act as on an x86 without AVX.
_WITHOUT_AVX = {
    "MKL_CBWR": "COMPATIBLE",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "OPENBLAS_CORETYPE": "Nehalem",
    "NPY_ENABLE_CPU_FEATURES": "SSE2",
    "NPY_DISABLE_CPU_FEATURES": "",
    "SAMEBITS_VECTORS": "baseline",
}
_CAPABILITY = "ATEN_CPU_CAPABILITY"


@dataclass(frozen=True)
class Variant:
    #: Goes after "with".
    words: str
    leak: Leak
    environment: dict[str, str] = field(default_factory=dict)
    #: The setting of the axis's knobs.
    setting: int = 0


class CannotVary(Exception):
    """The axis does not apply to this program or this machine."""


def insist_on_usable(recording: Recording, condition: str) -> None:
    if reason := why_with_error(recording, f"{condition}, the program"):
        raise CannotVary(reason)


def variants(axis: str, control: Recording) -> list[Variant]:
    if "=" in axis:
        return [_variable(*axis.split("=", 1))]
    return {THREADS: _threads, ISA: _instruction_sets, WORKERS: _workers, LISTDIR: _listings}[axis](control)


def _reached(control: Recording, leak: Leak) -> bool:
    return any(use.leak["name"] == leak.name for use in control.uses())


def _of_working_processes(control: Recording, kind: str) -> list[object]:
    """A launcher may have other conditions than its ranks."""
    facts, working = control.facts(kind), control.processes_with_results()
    if not facts:
        raise CannotVary("the program does not import PyTorch")
    return [fact.value for fact in facts if fact.process in working] or [fact.value for fact in facts]


def _threads(control: Recording) -> list[Variant]:
    usual = int(str(_of_working_processes(control, "threads")[0]))
    # One thread takes other code paths, and the neighbouring count cuts the work at other places.
    counts = {1: (2, 3), 2: (1, 3)}.get(usual, (1, usual - 1))
    found = [
        Variant(
            f"{count} thread{'s' * (count > 1)} in place of {usual}",
            processor.SPLIT,
            environment.thread_variables(count, os.environ),
        )
        for count in counts
    ]
    if _reached(control, processor.CORES):
        found += [Variant("another number of cores", processor.CORES, setting=setting) for setting in (1, 2)]
    return found


def _instruction_sets(control: Recording) -> list[Variant]:
    usual = str(_of_working_processes(control, "capability")[0])
    lower = {"AVX512": ["avx2", "default"], "DEFAULT": [], "NO AVX": []}.get(usual, ["default"])
    found = [
        Variant(f"PyTorch's {name} kernels in place of {usual}", processor.VECTORS, {_CAPABILITY: name})
        for name in lower
    ]
    if platform.machine() == "x86_64":
        words = "MKL, oneDNN and NumPy kept from AVX"
        found.append(Variant(words, processor.VECTORS, _WITHOUT_AVX | {_CAPABILITY: "default"}))
    if not found:
        raise CannotVary("PyTorch has only one set of kernels for this processor")
    return found


def _workers(control: Recording) -> list[Variant]:
    if not _reached(control, workers.COUNT):
        raise CannotVary("the program iterates no DataLoader")
    counts = [fact.value for fact in control.facts("workers")]
    found = []
    for setting in (1, 2):
        changes = dict.fromkeys(f"{others[setting]} in place of {others[0]}" for others in counts)
        found.append(Variant(f"num_workers {' and '.join(changes)}", workers.COUNT, setting=setting))
    return found


def _listings(control: Recording) -> list[Variant]:
    if not _reached(control, listings.LISTING):
        raise CannotVary("the program lists no folder that has several entries")
    orders = {2: "listings in reverse order", 1: "listings sorted"}
    return [Variant(words, listings.LISTING, setting=setting) for setting, words in orders.items()]


def _variable(name: str, value: str) -> Variant:
    if os.environ.get(name) == value:
        raise CannotVary("the variable has that value already")
    known = dict.fromkeys([environment.THREAD_COUNT, *environment.OTHER_THREAD_COUNTS], processor.SPLIT)
    known |= dict.fromkeys([_CAPABILITY, *_WITHOUT_AVX], processor.VECTORS) | {"PYTHONHASHSEED": hashes.SEED}
    return Variant(f"{name}={value}", known.get(name, environment.VARIABLE), {name: value})
