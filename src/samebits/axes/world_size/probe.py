"""The number of ranks that torchrun starts. A setting other than 0 is that number.

It is changed after torchrun has chosen the thread count from it, so that only one condition changes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from samebits import causes
from samebits.recording.facts import Source
from samebits.recording.hashing import hash_text
from samebits.recording.model import Site
from samebits.runtime import sites
from samebits.runtime.faults import guarded
from samebits.runtime.imports import when_imported, wrap_on_import
from samebits.runtime.patching import before, on_undo, wrap
from samebits.runtime.session import Session

COUNT = Source(
    "world-size",
    causes.WORLD_SIZE,
    meaning="the number of ranks decides who gets which samples and random numbers, or how gradients are added up",
    pin="the number of ranks",
    fix="keep that number the same, or use samebits.DataLoader and samebits.DataParallel",
    axis="world-size",
)


class Launched(NamedTuple):
    """The number of ranks that torchrun was asked for."""

    ranks: int


class Shapes(NamedTuple):
    """The digest of the shapes that an optimizer has on rank 0."""

    digest: str


class Replicated(NamedTuple):
    """The line that wraps a model in DistributedDataParallel."""

    site: Site | None


def install(session: Session) -> None:
    """Make the number a knob."""

    def launch(original: Callable[..., Any], config: Any, /, *args: Any, **kwargs: Any) -> Any:
        if config.max_nodes == 1:
            session.report(Launched(config.nproc_per_node))
            config.nproc_per_node = session.turn(COUNT, None, sites.DIRECT) or config.nproc_per_node
        return original(config, *args, **kwargs)

    wrap_on_import("torch.distributed.launcher.api", "launch_agent", launch)
    when_imported("torch", lambda torch: _observe(session, torch))


def _observe(session: Session, torch: Any) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from samebits.torch_internals import inner_tensors

    def stepped(optimizer: Any, *_: object) -> None:
        if session.first_time(("shapes", id(optimizer))) and session.rank == 0:
            parameters = (each for group in optimizer.param_groups for each in group["params"])
            shapes = [list(part.shape) for each in parameters for part in inner_tensors(each) or [each]]
            session.report(Shapes(hash_text(repr(shapes))))

    replicate = before(lambda *_, **__: session.report(Replicated(sites.trace_back()[0])))
    on_undo(register_optimizer_step_post_hook(guarded(stepped)).remove)
    wrap(torch.nn.parallel.DistributedDataParallel, "__init__", replicate)
