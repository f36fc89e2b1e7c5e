"""The number of ranks that torchrun starts. A setting other than 0 is that number.

It is changed after torchrun has chosen the thread count from it, so that only one condition changes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from samebits.plan import WORLD_SIZE
from samebits.recording.events import Leak
from samebits.recording.hashing import hash_text
from samebits.runtime import sites
from samebits.runtime.faults import guarded
from samebits.runtime.imports import when_imported
from samebits.runtime.patching import on_undo, wrap
from samebits.runtime.session import Session

COUNT = Leak(
    "world-size",
    "world-size",
    meaning="the number of ranks decides who gets which samples and random numbers, or how gradients are added up",
    pin="the number of ranks",
    fix="keep that number the same, or use samebits.DataLoader and samebits.DataParallel",
    axis=WORLD_SIZE,
)


def install(session: Session) -> None:
    def launch(original: Callable[..., Any], config: Any, /, *args: Any, **kwargs: Any) -> Any:
        if config.max_nodes == 1:
            session.fact("ranks", config.nproc_per_node)
            config.nproc_per_node = session.turn(COUNT, None, sites.DIRECT) or config.nproc_per_node
        return original(config, *args, **kwargs)

    if WORLD_SIZE in session.plan.axes:
        when_imported("torch.distributed.launcher.api", lambda module: wrap(module, "launch_agent", launch))
        when_imported("torch", lambda torch: _observe(session, torch))


def _observe(session: Session, torch: Any) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from samebits.torch_internals import inner_tensors

    def stepped(optimizer: Any, *_: object) -> None:
        if session.first_time(("shapes", id(optimizer))) and session.rank == 0:
            parameters = (each for group in optimizer.param_groups for each in group["params"])
            shapes = [list(part.shape) for each in parameters for part in inner_tensors(each) or [each]]
            session.fact("shapes", hash_text(repr(shapes)))

    def replicate(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        session.fact("replicated", sites.trace_back()[0])
        original(*args, **kwargs)

    on_undo(register_optimizer_step_post_hook(guarded(stepped)).remove)
    wrap(torch.nn.parallel.DistributedDataParallel, "__init__", replicate)
