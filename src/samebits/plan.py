"""What one trial does: the setting of every knob, and how much to record.

A *knob* is one place where the outside can leak into a run, such as one line that iterates a set of strings. Its
*setting* is a small integer. Two trials with equal settings get the same input there, and two with different settings
get different input, by force. The knobs of an *axis* are conditions that stand still on one machine, such as the order
of a listing. They keep their real value unless a setting names them.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field

HASH_SEED = "hash-seed"
EVERYWHERE, NO_BENCHMARK = "*", "no benchmark"
AXES = ("threads", "isa", "workers", "listdir", "batch", "resume", "world-size")
THREADS, ISA, WORKERS, LISTDIR, BATCH, RESUME, WORLD_SIZE = AXES
#: The kinds of state that a resumed run may have lost.
GENERATOR, WEIGHTS, BUFFERS = "generator", "weights", "buffers"
OPTIMIZER, SETTINGS, DATA = "optimizer", "learning rate", "data"
#: The axis of --vary-env.
ENVIRONMENT = "env"
LAST_STEP = 1 << 62
GREATEST_SEED = 2**32 - 1  # NumPy's limit.


def leftover_knob(path: str) -> str:
    return f"leftover:{path}"


@dataclass(frozen=True)
class Plan:
    #: The setting of every knob that `settings` does not name.
    default: int = 0
    settings: dict[str, int] = field(default_factory=dict)
    #: Sources to take over that verdict runs leave real: clock, entropy, pid, threads, hashes, libraries.
    control: list[str] = field(default_factory=list)
    #: Lines (`file:line`, or EVERYWHERE) whose ops run with PyTorch's deterministic algorithms.
    #: NO_BENCHMARK among them keeps `cudnn.benchmark` off.
    deterministic: list[str] = field(default_factory=list)
    #: What an earlier trial left behind, as path to saved copy (None: it deleted the path). Each path is a knob.
    leftovers: dict[str, str | None] = field(default_factory=dict)
    #: Drawn afresh for each check, so that controlled entropy repeats between its trials and nowhere else.
    secret: str = ""
    #: The controlled clock starts at `epoch` and advances by `tick` seconds at each reading.
    epoch: float = 0.0
    tick: float = 0.001
    #: Stop once this many steps have ended.
    steps: int | None = None
    #: Count the model calls and readouts of background threads as results.
    background: bool = False
    #: Record every op, not only results.
    ops: bool = False
    #: Keep the output values of this one op (its `Op.key`), instead of those of the first ops.
    capture: list[str | int] | None = None
    #: Run this one op many times, and on each core.
    replay: list[str | int] | None = None
    #: What is added to the program's command.
    arguments: list[str] = field(default_factory=list)
    #: Report the state from this step on. If that is not the first, also keep it in the trial's folder.
    state_from: int | None = None
    #: The kinds of state to put back by force (a generator with its name), and the folder in which they were kept.
    put_back: list[str] = field(default_factory=list)
    state_folder: str = ""
    #: List the files that the trial writes, to be compared or laid out for another.
    keep_files: bool = False
    #: The axes whose knobs are observed. A setting under an axis's name turns all of its knobs.
    axes: list[str] = field(default_factory=list)
    #: Variables that the trial starts with, on top of the user's.
    environment: dict[str, str] = field(default_factory=dict)
    #: Also write a tape, as `samebits record` does.
    taped: bool = False
    #: Do only that, and leave every source real.
    passive: bool = False

    def setting(self, knob: str) -> int:
        return self.settings.get(knob, self.default)

    def setting_on(self, axis: str, knob: str) -> int:
        return self.settings.get(knob, self.settings.get(axis, 0))

    @property
    def hash_seed(self) -> str:
        """The value of PYTHONHASHSEED. It is odd enough that a process can tell it from one that the user chose."""
        return str(1_830_426_577 + self.setting(HASH_SEED))

    def carried(self) -> dict[str, str | None]:
        """The leftovers that this trial starts with."""
        return {path: copy for path, copy in self.leftovers.items() if self.setting(leftover_knob(path))}

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Plan:
        return cls(**json.loads(text))


@dataclass(frozen=True)
class Pins:
    """The options of `samebits run`."""

    seed: int = 0
    seed_per_rank: bool = False
    threads: int | None = None
    portable: bool = False
    warn_only: bool = False

    def as_options(self) -> str:
        """Those that are not at their default, each followed by a space."""
        chosen = {name.replace("_", "-"): value for name, value in asdict(self).items() if value}
        return "".join(f"--{name} " if value is True else f"--{name} {value} " for name, value in chosen.items())

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Pins:
        return cls(**json.loads(text))


@dataclass(frozen=True)
class Taping:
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
        return self.ops is not None and self.ops[0] <= step <= self.ops[1]

    def samples(self, step: int) -> bool:
        """Whether the state is digested at this step."""
        return step % self.every == 0 or self.has_ops(step)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Taping:
        return cls(**json.loads(text))
