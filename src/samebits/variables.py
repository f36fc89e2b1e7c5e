"""The environment variables through which a trial or a pinned run reaches the probe."""

from __future__ import annotations

import os
from collections.abc import Mapping

TRIAL = "SAMEBITS_TRIAL"  # The folder that holds the plan and takes the streams.
BOOT = "SAMEBITS_BOOT"  # The folder with our sitecustomize.
PROJECT = "SAMEBITS_PROJECT"  # The folder in which the check was started.
PROCESS = "SAMEBITS_PROCESS"  # The name that the next Python process is to take.
HOME = "SAMEBITS_STATE"  # The folder in which the check keeps its own files.
GUARD_IN_PYTHON = "SAMEBITS_GUARD_IN_PYTHON"  # Set if the probe has to guard the files, because the supervisor cannot.
GUARD_ONLY = "SAMEBITS_GUARD_ONLY"  # Set for the --prepare command.
PINS = "SAMEBITS_PINS"  # The options of a pinned run.
RECORD = "SAMEBITS_RECORD"  # The options of a recorded run.
CLAIMS = "SAMEBITS_CLAIMS"  # The folder in which the processes of one run claim their names.
STREAM = "SAMEBITS_STREAM"  # The ranks that the parent had, a space, and the random stream that it offers its child.
TASK = "SAMEBITS_TASK"  # Which task of srun or mpirun the parent was, if any.
ALL = (TRIAL, BOOT, PROJECT, PROCESS, HOME, GUARD_IN_PYTHON, GUARD_ONLY, PINS, RECORD, CLAIMS, STREAM, TASK)

#: The number of a task and the count of all, as srun, Open MPI and MPICH set them.
_OF_TASKS = (
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)


def task_of(environment: Mapping[str, str]) -> str:
    """As "number/count", or nothing."""
    pairs = ([environment.get(name, "") for name in names] for names in _OF_TASKS)
    return next(("/".join(pair) for pair in pairs if all(map(str.isdecimal, pair))), "")


def with_entry(entry: str, path: str | None) -> str:
    """A search path that starts with `entry`."""
    if path and path.split(os.pathsep)[0] == entry:
        return path
    return f"{entry}{os.pathsep}{path}" if path else entry
