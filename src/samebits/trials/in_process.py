"""Runs one plan in this very process. Nothing guards its files, and no trial is cut short."""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from samebits import sources
from samebits.plan import Plan
from samebits.probe import install
from samebits.probe.follow import processes, threads
from samebits.recording import generators
from samebits.recording.model import MAIN
from samebits.recording.scratch import Ending, ScratchRecording
from samebits.recording.streams import StreamReader
from samebits.runtime import patching, sites
from samebits.runtime.session import Lane, Session
from samebits.sources.entropy import PID

#: Does the work once, and returns whether it succeeded. Observation begins when it calls the function that it is given.
Work = Callable[[Callable[[], Session]], bool]


@contextlib.contextmanager
def runner(work: Work) -> Iterator[_Runner]:
    """Runs trials of `work`, whose recordings last as long as the context."""
    with tempfile.TemporaryDirectory(prefix="samebits-") as folder:
        yield _Runner(work, Path(folder))


class _Runner:
    def __init__(self, work: Work, folder: Path) -> None:
        self._work, self._folder = work, folder

    def __call__(
        self, plan: Plan, purpose: str, until: Callable[[ScratchRecording], bool], patience: float | None = None
    ) -> ScratchRecording:
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        # At a limit of steps the work would wait for a runner to kill it.
        session = Session(plan.but(steps=None), str(folder), Lane("main", MAIN))
        started = time.monotonic()
        with contextlib.ExitStack() as observing:
            observing.callback(session.close)

            def observe() -> Session:
                if session.first_time("observing"):
                    observing.enter_context(_observed(session))
                return session

            how = "finished" if self._work(observe) else "failed"
            session.end(how)
        recording = ScratchRecording(folder)
        recording.add(StreamReader(str(folder)).read_rest())
        recording.ending = Ending(how, int(how == "failed"), time.monotonic() - started)
        if any(use.source == PID for use in recording.uses()):
            recording.ending.not_observed.append("whether the process id, which the code reads, affects a result")
        return recording


@contextlib.contextmanager
def _observed(session: Session) -> Iterator[None]:
    """Afterwards every patch is gone, and the global generators are as they were."""
    seed = torch.initial_seed()
    with generators.restored():
        try:
            with patching.undone_afterwards():
                with session.probe:
                    processes.follow_forks(session)
                    if session.plan.inputs.has_knobs:
                        sources.install(session, in_process=True)
                    threads.follow(session)
                    install.observe_results(session)
                    patching.rebind(sites.user_modules())
                    install.hide_from_compiler(torch)
                yield
        finally:
            torch.manual_seed(seed)  # For the devices that are not initialised yet, and so have no state to restore.
