"""The state of one observed process: its plan, its name, its lanes and its sink."""

from __future__ import annotations

import _thread
import os
import sys
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, cast
from weakref import WeakValueDictionary

from samebits.plan import Plan
from samebits.recording.facts import Fact, NotObserved, ProbeFault, Source, Use
from samebits.recording.model import BACKGROUND, Site
from samebits.runtime import fault_reports
from samebits.runtime.backlog import Backlog
from samebits.runtime.faults import Hooks, Part
from samebits.runtime.sinks import Both, ScratchSink, Sink

now = time.monotonic_ns  # Bound before the clock source replaces it.
sleep = time.sleep
#: The label of the workers of a pool of processes.
POOL = "pool"


@dataclass
class Lane:
    """A thread or a task, and what the probe has seen of it so far."""

    name: str
    role: str
    #: The user's line that started the lane.
    site: Site | None = None
    #: What pinned generators derive their seeds from. Unlike the name, it tells the rank and not the launcher.
    stream: str = ""
    #: Whether it is a thread that Python did not start.
    is_native: bool = False
    #: Whether it is a task that has a worker process to itself while it runs.
    is_process_task: bool = False
    #: Whether it is luck what that worker has run before, and so what state its global generators are in.
    has_rivals: bool = False
    step: int = 0
    #: Modules being called, outermost first.
    modules: list[Any] = field(default_factory=list)
    #: By `id`: the modules that were called outermost, their labels, and those called with gradients in this step.
    models: WeakValueDictionary[int, Any] = field(default_factory=WeakValueDictionary)
    model_labels: dict[int, str] = field(default_factory=dict)
    trained: WeakValueDictionary[int, Any] = field(default_factory=WeakValueDictionary)
    #: The tensors of those, as the optimizer's step found them.
    survey: Any = None
    #: By number, the place that made each recent autograd node.
    nodes: dict[int, Any] = field(default_factory=dict)
    has_called_module: bool = False
    has_marked_step: bool = False
    in_optimizer: bool = False
    #: Whether this step has called a model with gradients.
    is_training: bool = False
    #: What is on its way to a .sbr file.
    pending: Any = None
    _counts: dict[Hashable, int] = field(default_factory=dict)
    _step_counts: dict[Hashable, int] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lane, (self.name, self.role, self.site, self.stream)

    def count(self, what: Hashable) -> int:
        """How often `what` was counted in this lane before."""
        seen = self._counts.get(what, 0)
        self._counts[what] = seen + 1
        return seen

    def count_in_step(self, what: Hashable) -> int:
        """How often `what` was counted in this step before."""
        seen = self._step_counts.get(what, 0)
        self._step_counts[what] = seen + 1
        return seen

    def counted_in_step(self, what: Hashable) -> int:
        """The same, without counting it again."""
        return self._step_counts.get(what, 0)

    def end_step(self) -> None:
        self.step, self.is_training = self.step + 1, False
        self._step_counts.clear()

    def child(self, label: str, role: str, site: Site | None) -> Lane:
        """The next lane of this label that this one starts."""
        return self.part(f"/{label}-{self.count(label)}", role, site)

    def part(self, suffix: str, role: str, site: Site | None) -> Lane:
        """A lane whose name and random stream go on from this one's."""
        return Lane(self.name + suffix, role, site, self.stream + suffix)


class Session:
    """What the sources and the probe share within one process."""

    def __init__(self, plan: Plan, folder: str | None, main: Lane, *, is_launched: bool = False) -> None:
        """A session `is_launched` if it is that of a whole process which a command of ours has started."""
        self.plan, self.is_launched = plan, is_launched
        #: The probe as a whole. What follows processes and threads belongs to it directly, since all else needs that.
        self.probe = Part(fault_reports.WHOLE_PROCESS, self._tell_fault)
        self._has_fault = False
        #: The folder of the trial. None in a pinned or a recorded run.
        self.folder = folder
        self.sink = Sink() if folder is None else ScratchSink(self)
        #: Called on a lane's own thread once it has ended a step.
        self.after_step = Hooks()
        #: Called before the program saves tensors.
        self.before_save = Hooks()
        #: Called when the process ends, before the end marker is written.
        self.at_end = Hooks()
        #: Called in each new thread, before the program's code.
        self.in_new_thread = Hooks()
        #: Called once a child process knows who it is, and before each task in a pool of processes.
        self.in_new_process = Hooks()
        self.in_process_task = Hooks()
        #: Called just before the latter, by the sources, so that the pins have the last word.
        self.before_process_task = Hooks()
        #: What one source leaves for another.
        self.shared: dict[str, Any] = {}
        self._threads = _thread._local()
        self.become(main)

    def become(self, main: Lane) -> None:
        """Start afresh as another process, with the calling thread as its main lane."""
        self._noted: set[Hashable] = set()
        self.has_ended = False
        #: Only the main lane's events wait here.
        self.backlog = Backlog()
        declared = os.environ.get("RANK", "")
        #: The rank as of the last event, which is quicker to get.
        self.last_rank = int(declared) if declared.isdecimal() else 0
        self.name, self.role = main.name, main.role
        self.main = self.lane = main
        self.sink.restart()
        self.in_new_process.run()

    def close(self) -> None:
        """Record nothing more."""
        self.folder = None
        self.sink.restart()

    def add_sink(self, sink: Sink) -> None:
        """From now on, events go there too."""
        self.sink = sink if type(self.sink) is Sink else cast(Sink, Both(self.sink, sink))

    @property
    def lane(self) -> Lane:
        try:
            return self._threads.lane  # type: ignore[no-any-return]
        except AttributeError:
            self.lane = self.main.part("/native", BACKGROUND, None)
            self.lane.is_native = True
            return self.lane

    @lane.setter
    def lane(self, lane: Lane) -> None:
        self._threads.lane = lane

    @property
    def is_between_tasks(self) -> bool:
        """Whether this is a pool's worker that has no task just now, as in its initializer."""
        return self.lane is self.main and self.name.rpartition("/")[2].startswith(f"{POOL}-")

    @property
    def rank(self) -> int:
        if distributed := _process_group():
            self.last_rank = int(distributed.get_rank())
        return self.last_rank

    @property
    def world_size(self) -> int:
        distributed = _process_group()
        return int(distributed.get_world_size()) if distributed else 1

    def first_time(self, what: Hashable) -> bool:
        """Whether this process has not asked about `what` before."""
        if what in self._noted:
            return False
        self._noted.add(what)
        return True

    def turn(self, source: Source, site: Site | None, weight: int, *, knob: str = "", group: str = "") -> int:
        """Report that the program has reached a knob, and return the knob's setting."""
        knob = knob or f"{source.name}@{site}"
        if self.first_time((knob, weight)):
            self.report(Use(knob, now(), site, group or knob, weight, source))
        return self.plan.setting(knob, source.axis)

    def report(self, fact: Fact) -> None:
        """Hand a fact to the sink."""
        self.sink.add_fact(fact)

    def report_once(self, fact: Fact) -> None:
        """Unless this process has reported an equal one."""
        if self.first_time((type(fact), fact)):
            self.report(fact)

    def cannot_observe(self, what: str) -> None:
        """Report a blind spot, once."""
        self.report_once(NotObserved(what))

    def cannot_force(self, what: str) -> None:
        """The same, unless the run is only recorded: only a check forces anything."""
        if self.plan.inputs.has_knobs and not self.plan.output.passive:
            self.cannot_observe(what)

    def _tell_fault(self, fault: ProbeFault) -> None:
        self._has_fault |= fault.is_needed
        if self.is_launched:
            fault_reports.tell(fault, self.sink)
        elif self.folder is not None:
            fault_reports.tell_trial(fault, self.folder)

    def end(self, state: str) -> None:
        """Write what is left, and the end marker. Only the first call counts."""
        if not self.has_ended:
            self.has_ended = True
            self.probe.guard(self._end)(state)

    def _end(self, state: str) -> None:
        if state == "finished":
            self.at_end.run()
        try:
            self.backlog.flush()
        except RuntimeError:  # After an error on the device, nothing can be read from it.
            state = "failed"
        if self._has_fault:  # What was written is not the whole run, even if the fault could not be told.
            state = "failed"
        self.sink.end(state)


def _process_group() -> Any:
    """`torch.distributed`, if it is initialised."""
    distributed: Any = sys.modules.get("torch.distributed")
    return distributed if hasattr(distributed, "get_rank") and distributed.is_initialized() else None
