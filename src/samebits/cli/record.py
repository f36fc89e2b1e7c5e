"""`samebits record`"""

from __future__ import annotations

import os
import re
from typing import Any

import click

from samebits.cli.failures import insist_on_working_folder
from samebits.cli.pins import optional_pins, pin_options, pinned_option
from samebits.cli.target import TargetCommand
from samebits.plan import LAST_STEP, RecordOptions


def _steps(ctx: click.Context, param: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    if found := re.fullmatch(r"([0-9]{1,15})|([0-9]{0,15}):([0-9]{0,15})", text):
        first, last = int(found[1] or found[2] or 0), int(found[1] or found[3] or LAST_STEP)
        if first <= last:
            return [first, last]
    raise click.BadParameter(f"{text!r} is neither a step, such as 37, nor a range, such as 30:37")


@click.command(cls=TargetCommand, short_help="Run a program once, and keep its digests in a file.")
@click.option("-o", "--output", required=True, metavar="FILE", help="The recording to write.")
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
@click.option("--every", type=click.IntRange(1, 1 << 40), default=1, metavar="N", help="Digest every Nth step.")
@click.option("--detail", type=click.Choice(["steps", "ops"]), default="steps", help="With ops, also digest every op.")
@click.option("--op-steps", callback=_steps, metavar="A[:B]", help="Digest ops only from step A to step B.")
@pinned_option
@pin_options
def record(
    command: list[str], output: str, force: bool, every: int, detail: str, op_steps: list[int] | None, **options: Any
) -> None:
    """Run a PyTorch program, and keep the digests of its steps and its environment for samebits diff and verify.

    The file holds no tensors. If the run is killed, it is readable up to the last whole step.

    Exit status: the program's own, or 2 if it could not be started.
    """
    from samebits.launch import recordings
    from samebits.launch.become import become

    insist_on_working_folder()
    pins = optional_pins(command, options)
    record_options = RecordOptions(every, op_steps or ([0, LAST_STEP] if detail == "ops" else None))
    if os.path.exists(output) and not os.path.isfile(output):
        raise click.UsageError(f"{output} is a folder or a device; name a file")
    named = [*command, *(part for word in command for part in re.split(r"[\s=,]", word))]  # As in --data=FILE.
    if os.path.exists(output) and any(os.path.isfile(word) and os.path.samefile(word, output) for word in named):
        raise click.UsageError(f"{output} is part of the command to run; name another file")
    become(command, pins, recordings.beginning(output, command, pins, record_options, replace=force))
