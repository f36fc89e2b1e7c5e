"""The options of `samebits run`, which `check` takes too."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click

from samebits.plan import GREATEST_SEED, Pins

Command = TypeVar("Command", bound=Callable[..., Any])

_OPTIONS = [
    click.option("--seed", type=click.IntRange(0, GREATEST_SEED), default=0, metavar="N", help="The seed (default 0)."),
    click.option("--seed-per-rank/--no-seed-per-rank", help="Start each rank's global generators differently."),
    click.option("--threads", type=click.IntRange(1, 1 << 16), metavar="N", help="The threads of each process."),
    click.option("--portable/--no-portable", help="Use the kernels that give the same bits on any processor."),
    click.option("--warn-only/--no-warn-only", help="Let an op that cannot be pinned warn, and not raise."),
]


def pin_options(command: Command) -> Command:
    """The command gets them as keyword arguments, named as the fields of `Pins`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def pins_for(command: list[str], options: dict[str, Any]) -> Pins:
    pins = Pins(**options)
    if pins.portable and command[0] == sys.executable and importlib.util.find_spec("llvmlite") is None:
        raise click.UsageError("--portable needs llvmlite: install samebits with its 'portable' extra")
    return pins
