"""What one trial does, and the options of a pinned or a recorded run.

A *knob* is one place where the outside can reach a run, such as one line that iterates a set of strings. Its
*setting* is a small integer. Two trials with equal settings get the same input there, and two with different settings
get different input, by force. The knobs of an axis are conditions that stand still on one machine, such as the order
of a listing. They keep their real value unless a setting names them.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

HASH_SEED = "hash-seed"
EVERYWHERE, STRICTLY, NO_BENCHMARK = "*", "* without warn_only", "no benchmark"
LAST_STEP = 1 << 62
GREATEST_SEED = 2**32 - 1  # NumPy's limit.


def leftover_knob(path: str) -> str:
    """The knob that decides whether a trial finds this file of an earlier one."""
    return f"leftover:{path}"


def to_json(options: Plan | Pins | RecordOptions) -> str:
    """The form in which the probe gets them."""
    return json.dumps(asdict(options))


@dataclass(frozen=True)
class Inputs:
    """What the sources give the program."""

    #: Whether they are installed at all. If not, only pins stand between the program and the outside.
    has_knobs: bool = True
    #: The setting of every knob that `settings` does not name. One under an axis's name turns all of its knobs.
    default: int = 0
    settings: dict[str, int] = field(default_factory=dict)
    #: Sources to take over that verdict runs leave real: clock, entropy, pid, threads, hashes, libraries.
    control: list[str] = field(default_factory=list)
    #: Lines (`file:line`, EVERYWHERE or STRICTLY) whose ops run with PyTorch's deterministic algorithms.
    #: NO_BENCHMARK among them keeps `cudnn.benchmark` off.
    deterministic: list[str] = field(default_factory=list)
    #: Drawn afresh for each check, so that controlled entropy repeats between its trials and nowhere else.
    secret: str = ""
    #: The controlled clock starts at `epoch` and advances by `tick` seconds at each reading.
    epoch: float = 0.0
    tick: float = 0.001
    #: The path of a file of readings that other trials took, for this one to get in place of its own.
    readings: str | None = None
    #: By axis, whatever else its experiment has to tell its half in the probe.
    axis_options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Start:
    """What is added to the user's command, variables and files."""

    arguments: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    #: What an earlier trial left behind, as path to saved copy (None: it deleted the path). Each path is a knob.
    leftovers: dict[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Observe:
    """What the probe looks at."""

    #: Stop once this many steps have ended.
    steps: int | None = None
    #: Count the model calls and readouts of background threads as results.
    background: bool = False
    #: Record every op, not only results.
    ops: bool = False
    #: A lane, and the first and last step that matter. Ops are then recorded only in those and in step 0, and before
    #: them that lane's results are not worked out either.
    window: list[Any] | None = None
    #: Keep the output values of this one op (its `Op.key`), instead of those of the first ops.
    capture: list[str | int] | None = None
    #: Run this one op many times, and on each core.
    replay: list[str | int] | None = None
    #: The axes whose halves in the probe are installed.
    axes: list[str] = field(default_factory=list)
    #: Run every op again in float64. `detail` has the positions of the first and the last op to look at closely.
    shadow: bool = False
    detail: list[int] | None = None
    #: Then also give zeros to the rows of an attention that are wholly masked.
    blank_rows: bool = False
    #: The positions of the casts that are to round the float64 values too.
    rounded: list[int] = field(default_factory=list)

    def sees_ops(self, step: int) -> bool:
        """Whether those of this step are recorded."""
        return self.ops and (self.window is None or step == 0 or self.window[1] <= step <= self.window[2])

    def sees_results(self, lane: str, step: int) -> bool:
        """Whether those of this step are."""
        return self.window is None or lane != self.window[0] or not 0 < step < self.window[1]


@dataclass(frozen=True)
class Output:
    """What the trial leaves for us."""

    #: List the files that it writes, to be compared or laid out for another.
    keep_files: bool = False
    #: Also write a .sbr file, as `samebits record` does.
    sbr: bool = False
    #: Do only that, and leave every source real.
    passive: bool = False


@dataclass(frozen=True)
class Plan:
    """Everything that tells one trial from another."""

    inputs: Inputs = Inputs()
    start: Start = Start()
    observe: Observe = Observe()
    output: Output = Output()

    def but(self, **changes: Any) -> Plan:
        """A copy with these fields changed, in whichever part each stands."""
        parts = {
            name: replace(part, **{key: changes.pop(key) for key in vars(part) if key in changes})
            for name, part in vars(self).items()
        }
        return Plan(**parts, **changes)  # A field that no part has is an error.

    def setting(self, knob: str, axis: str | None = None) -> int:
        """The setting of a knob, which may be one of an axis."""
        settings = self.inputs.settings
        return settings.get(knob, settings.get(axis, 0) if axis else self.inputs.default)

    @property
    def hash_seed(self) -> str:
        """The value of PYTHONHASHSEED. It is odd enough that a process can tell it from one that the user chose."""
        return str(1_830_426_577 + self.setting(HASH_SEED))

    def carried(self) -> dict[str, str | None]:
        """The leftovers that this trial starts with."""
        return {path: copy for path, copy in self.start.leftovers.items() if self.setting(leftover_knob(path))}

    @classmethod
    def from_json(cls, text: str) -> Plan:
        """The inverse of `to_json`."""
        return cls().but(**{key: value for part in json.loads(text).values() for key, value in part.items()})


def op_name(op: object) -> str:
    """Such as "aten.histogram", from an op or any of its usual names. Raises ValueError."""
    name = str(op).removeprefix("torch.ops.").replace("::", ".")
    parts = name.split(".") if "." in name else ["aten", name]
    if len(parts) > 3 or parts[0] == "torch" or not all(map(str.isidentifier, parts)):
        raise ValueError(f"{op!r} is not the name of an op; give the one in the refusal, such as aten.histogram")
    return ".".join(parts[:2])


@dataclass(frozen=True)
class Pins:
    """The options of `samebits run`."""

    seed: int = 0
    seed_per_rank: bool = False
    threads: int | None = None
    portable: bool = False
    warn_only: bool = False
    #: The ops that may run PyTorch's kernels in portable mode.
    allow: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "allow", tuple(sorted(set(self.allow))))

    def as_options(self) -> str:
        """Those that are not at their default, each followed by a space."""
        chosen = [(name.replace("_", "-"), value) for name, value in asdict(self).items() if value and name != "allow"]
        chosen += [("allow", name) for name in self.allow]
        return "".join(f"--{name} " if value is True else f"--{name} {value} " for name, value in chosen)

    @classmethod
    def from_json(cls, text: str) -> Pins:
        """The inverse of `to_json`."""
        return cls(**json.loads(text))


@dataclass(frozen=True)
class RecordOptions:
    """The options of `samebits record`."""

    every: int = 1
    #: The first and the last step whose ops are kept.
    ops: list[int] | None = None
    #: The file, once it exists, and when it was made, by the clock of its file system.
    path: str = ""
    inode: int = 0
    started: int = 0
    #: The folder to which paths are relative.
    root: str = ""

    def has_ops(self, step: int) -> bool:
        """Whether the ops of this step are kept."""
        return self.ops is not None and self.ops[0] <= step <= self.ops[1]

    def samples(self, step: int) -> bool:
        """Whether the state is digested at this step."""
        return step % self.every == 0 or self.has_ops(step)

    @classmethod
    def from_json(cls, text: str) -> RecordOptions:
        """The inverse of `to_json`."""
        return cls(**json.loads(text))
