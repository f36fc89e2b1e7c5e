"""The number of ranks that torchrun starts. A setting other than 0 is that number.

It is changed after torchrun has chosen the thread count from it, so that only one condition changes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from samebits import causes
from samebits.recording.facts import Source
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
    """What an optimizer has on a rank. Each list has an item for each parameter."""

    rank: int
    optimizer: int
    #: The dtype and the shape of the whole tensor, and who holds this copy of it.
    forms: list[str]
    holders: list[str]
    has_shards: bool


class Checksums(NamedTuple):
    """Those of this rank's parts of those parameters after a step, as hexadecimal digits from end to end."""

    rank: int
    optimizer: int
    step: int
    digits: str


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
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    from samebits.axes.world_size import shards
    from samebits.torch_internals.distributed import is_sharded

    stepping: list[Any] = []
    numbers: dict[int, int] = {}

    def stepped() -> None:
        if session.lane is not session.main or not stepping:
            return
        parameters = [each for group in stepping[0].param_groups for each in group["params"]]
        number = numbers.setdefault(hash(tuple(map(id, parameters))), len(numbers))
        if session.first_time(("shapes", number)):
            forms = [f"{each.dtype}{list(each.shape)}" for each in parameters]
            holders = [shards.holders(each, session.rank) for each in parameters]
            session.report(Shapes(session.rank, number, forms, holders, any(map(is_sharded, parameters))))
        digits = "".join(f"{shards.checksum(each):016x}" for each in parameters)
        session.report(Checksums(session.rank, number, session.lane.step - 1, digits))
        stepping.clear()

    replicate = before(lambda *_, **__: session.report(Replicated(sites.trace_back()[0])))
    on_undo(register_optimizer_step_pre_hook(guarded(lambda optimizer, *_: stepping.append(optimizer))).remove)
    session.after_step.append(stepped)
    wrap(torch.nn.parallel.DistributedDataParallel, "__init__", replicate)
