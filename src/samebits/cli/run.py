"""`samebits run`"""

from __future__ import annotations

from typing import Any

import click

from samebits.cli.failures import insist_on_working_folder
from samebits.cli.pins import pin_options, pins_for
from samebits.cli.target import TargetCommand


@click.command(cls=TargetCommand, short_help="Run a program once, with the known sources of differences pinned.")
@pin_options
def run(command: list[str], **options: Any) -> None:
    """Run a PyTorch program with its generators seeded and every other source pinned that is safe to pin.

    The program needs no edit, and a seed or a setting of its own stands. To see that nothing is left, use
    samebits check --pinned.

    Exit status: the program's own, or 2 if it could not be started.
    """
    from samebits.launch.become import become

    insist_on_working_folder()
    become(command, pins_for(command, options))
