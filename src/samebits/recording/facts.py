"""What the probe reports about a run beside results and ops.

A fact is any NamedTuple whose fields are JSON values or NamedTuples themselves. One that only a single source or axis
reports is defined there. If it has a `key`, it replaces the earlier one that its process reported under that key.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from samebits.causes import Cause
from samebits.recording.model import Site

Fact = tuple[Any, ...]

# How a line reached a source: by itself, through a library, or by importing one. Each is also its weight in a search.
DIRECT, THROUGH_LIBRARY, THROUGH_IMPORT = 64, 8, 1

#: A recording whose blind spots have these words backs no verdict.
ITSELF_FAILED = "since samebits itself failed"
#: The part of the probe that records ops. After a fault in it, those in a .sbr file are incomplete.
RECORDED_OPS = "the ops that were to be recorded"


class Source(NamedTuple):
    """One way in which the outside reaches a run, with all that a finding about it needs."""

    name: str
    cause: Cause
    #: What happens at the origin line; what is held still when it is pinned; what to change.
    meaning: str
    pin: str
    fix: str
    #: The entry of `Inputs.control` without which equal settings don't give equal input.
    control: str | None = None
    #: Whether each line of a group is a fault of its own. Otherwise one fix cures the whole group.
    separate: bool = False
    #: The axis of --vary that turns it, if it stands still on one machine.
    axis: str | None = None
    #: The options with which `samebits run` cures it, if that does.
    cure: str | None = None


class Use(NamedTuple):
    """A knob that the program reached."""

    knob: str
    time: int
    site: Site | None
    #: Knobs that must turn together to give a run that could really happen.
    group: str
    #: How likely this knob is to be at fault, relative to others. That only orders the search.
    weight: float
    source: Source

    @property
    def key(self) -> str:
        return self.knob


class Unpinned(NamedTuple):
    """A source that could not be held still at this line."""

    source: Source
    site: Site | None


class Process(NamedTuple):
    """A process of the run."""

    name: str
    role: str
    #: running (no end marker), finished, failed, or limit (stopped by --steps)
    state: str

    @property
    def key(self) -> str:
        return self.name


class Started(NamedTuple):
    """An interpreter, with the digest of its arguments."""

    arguments: str | None


class Joined(NamedTuple):
    """A process has become a rank of a job of this many."""

    rank: int
    ranks: int


class Resumed(NamedTuple):
    """An optimizer was given a saved state before any step."""

    time: int
    site: Site | None
    #: Accelerate loads an empty one, to move the optimizer to its device.
    has_state: bool


class TimeLimit(NamedTuple):
    """A call into a library has gone on for about as long as its limit allows."""

    library: str
    site: Site


class ReachedLimit(NamedTuple):
    """A process has got to --steps, and this many ranks are to."""

    ranks: int


class NotObserved(NamedTuple):
    """A blind spot, as the report words it."""

    what: str


class UnobservedProcess(NamedTuple):
    """A Python process that was started without the probe."""

    command: str


class Conflict(NamedTuple):
    """A setting of the program's that is at odds with a pin."""

    text: str


class FirstCallRace(NamedTuple):
    """Without us, the process would have been open to a race in MKL."""


class BackgroundWork(NamedTuple):
    """The digests of all that background threads computed, and of what they computed between two steps.

    They are None until the process ends.
    """

    total: str | None = None
    between_steps: str | None = None


class BackgroundModel(NamedTuple):
    """A background thread has called a model."""


class Wrote(NamedTuple):
    """A file that a lane opened to write to."""

    path: str
    lane: str
    site: Site | None
    #: The package that opened it for the user's code, if that did not open it by itself.
    library: str | None
    #: Whether it is the file of a logger, and whether the lane is a background thread that lives while steps end.
    is_log: bool
    is_monitor: bool
    #: Whether it keeps what the file had.
    appends: bool
    #: Whether its process had taken no step yet.
    is_early: bool

    @property
    def key(self) -> str:
        return f"{self.lane} {self.is_log} {self.path}"


class Stamped(NamedTuple):
    """The digest of a tensor that holds time stamps, and the digest that it has without them."""

    digest: str
    without: str

    @property
    def key(self) -> str:
        return self.digest


class ProbeFault(NamedTuple):
    """An error in our own code, after which a part of the probe stepped aside. As text, it is a blind spot."""

    #: What that part observed or pinned.
    what: str
    error: str
    #: Whether a verdict needs that part.
    is_needed: bool = True

    def __str__(self) -> str:
        return f"{self.what}, {ITSELF_FAILED if self.is_needed else 'after an error in samebits'} ({self.error})"


class Replays(NamedTuple):
    """The `signature` of each replay of one op."""

    #: 0 for an op on a device.
    threads: int
    #: As the program runs it, and on one thread on each core.
    together: list[str]
    by_core: dict[str, list[str]]
    #: Whether the program gave it memory that processes share.
    is_shared: bool = False
    #: How far rounding may take an output from the known answer, if there is one, and the signatures that are further.
    tolerance: float | None = None
    wrong: Sequence[str] = ()


def signature(digests: Iterable[str]) -> str:
    """Of the outputs of an op."""
    return "".join(sorted(set(digests)))
