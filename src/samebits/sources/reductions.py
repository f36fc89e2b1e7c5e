"""Ops that add in whatever order their threads arrive. They can be pinned, line by line, but not varied.

The pin of a run also sets the switches that keep a GPU from choosing algorithms by timing them.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from samebits.plan import EVERYWHERE, NO_BENCHMARK, STRICTLY, Plan
from samebits.recording.model import Site
from samebits.runtime import sites
from samebits.runtime.conflicts import tell
from samebits.runtime.imports import when_imported
from samebits.runtime.patching import on_undo, transparent, wrap
from samebits.runtime.session import Session
from samebits.sources._pinning import Pinning

WHAT = "the choice of deterministic algorithms"
IN_PROCESS = True


class Benchmark(NamedTuple):
    """`cudnn.benchmark` is switched on here."""

    site: Site | None


def install(session: Session) -> None:
    """Observe `cudnn.benchmark`, and set the switches that the plan asks for."""

    def switch_on(_: object) -> None:
        from samebits import torch_internals

        switched = torch_internals.deterministic_algorithms(warn_only=STRICTLY not in session.plan.inputs.deterministic)
        switched.__enter__()
        on_undo(lambda: switched.__exit__(None, None, None))

    @transparent
    def setting(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        import torch

        result = original(*args, **kwargs)
        if torch.backends.cudnn.benchmark:
            if session.first_time("benchmark"):
                session.report(Benchmark(sites.trace_back()[0]))
            if NO_BENCHMARK in session.plan.inputs.deterministic:
                torch.backends.cudnn.benchmark = False
        return result

    def follow_benchmark(torch: Any) -> None:
        wrap(torch.backends.ContextProp, "__set__", setting)
        wrap(torch.backends.cudnn, "set_flags", setting)

    when_imported("torch", follow_benchmark)
    if {EVERYWHERE, STRICTLY}.intersection(session.plan.inputs.deterministic):
        when_imported("torch", switch_on)


def pin(pinning: Pinning) -> None:
    """Set the switches, and tell where the program changes them."""

    @transparent
    def setting(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        import torch

        result, frame = original(*args, **kwargs), sites.caller()
        if frame is not None and sites.owner(frame) != sites.TORCH:  # PyTorch puts back what it changes.
            _reconcile_tf32(torch)
            for conflict in conflicts(torch) + _tf32_conflicts(torch):
                if pinning.session.first_time(conflict):
                    tell(pinning.session, f"{conflict}; the program's setting stands", sites.user_site(frame))
        return result

    def pin_torch(torch: Any) -> None:
        from samebits import torch_internals

        set_switches(torch, warn_only=pinning.pins.warn_only)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch 2.9 would have us use the new switch, which breaks reading this.
            torch.backends.cudnn.allow_tf32 = False
        for owner, name in torch_internals.switch_setters():
            wrap(owner, name, setting)

    when_imported("torch", pin_torch)


def set_switches(torch: Any, *, warn_only: bool) -> None:
    """Merely warning is no default, since attention on a GPU then keeps its nondeterministic backward pass."""
    from samebits import torch_internals

    torch_internals.switch_deterministic_algorithms_on(warn_only=warn_only)
    torch_internals.switch_deterministic_compiler_on()
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True
    torch.backends.mkldnn.deterministic = True


def conflicts(torch: Any) -> list[str]:
    """A sentence for each switch that is at odds with repeatable runs."""
    found = {
        "deterministic algorithms are switched off": not torch.are_deterministic_algorithms_enabled(),
        "cudnn.benchmark = True lets timings choose a GPU's algorithms": torch.backends.cudnn.benchmark,
        "cudnn.deterministic = False is at odds with the pinned switches": not torch.backends.cudnn.deterministic,
    }
    return [conflict for conflict, holds in found.items() if holds]


def _tf32_conflicts(torch: Any) -> list[str]:
    if "tf32" in (torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision):
        return ["TF32 is switched on, which rounds differently from one kind of GPU to another"]
    return []


def _reconcile_tf32(torch: Any) -> None:
    """PyTorch raises when its old switch, which we set, is read while the new ones say otherwise."""
    cudnn = torch.backends.cudnn
    if cudnn.conv.fp32_precision == cudnn.rnn.fp32_precision == "tf32":
        from samebits import torch_internals

        torch_internals.set_old_cudnn_tf32(True)


def lines(plan: Plan) -> set[str]:
    """The lines whose ops the probe's dispatch mode must pass through `deterministic`."""
    return set(plan.inputs.deterministic) - {EVERYWHERE, STRICTLY, NO_BENCHMARK}


def needs_strictness(name: str) -> bool:
    """Whether the op ignores the switch under `warn_only`, as the backward pass of attention does on a GPU."""
    return name.startswith("aten.") and "attention" in name


def deterministic(op: Callable[..., Any], name: str) -> Callable[..., Any]:
    """The op, with deterministic algorithms switched on while it runs."""
    from samebits import torch_internals

    def run(*args: Any, **kwargs: Any) -> Any:
        with torch_internals.deterministic_algorithms(warn_only=not needs_strictness(name)):
            return op(*args, **kwargs)

    return run
