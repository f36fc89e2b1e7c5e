"""The options of `samebits run`, which other commands take too."""

from __future__ import annotations

import dataclasses
import importlib.util
import sys
from typing import Any

import click

from samebits.cli.config import together
from samebits.errors import SamebitsError
from samebits.plan import GREATEST_SEED, Pins, op_name

#: The command gets them as keyword arguments, named as the fields of `Pins`.
pin_options = together(
    click.option("--seed", type=click.IntRange(0, GREATEST_SEED), default=0, metavar="N", help="The seed (default 0)."),
    click.option("--seed-per-rank/--no-seed-per-rank", help="Start each rank's global generators differently."),
    click.option("--threads", type=click.IntRange(1, 1 << 16), metavar="N", help="The threads of each process."),
    click.option("--portable/--no-portable", help="Use the kernels that give the same bits on any processor."),
    click.option("--allow", type=op_name, multiple=True, metavar="OP", help="Let this op run, though not portable."),
    click.option("--warn-only/--no-warn-only", help="Let an op that cannot be pinned warn, and not raise."),
)
pinned_option = click.option(
    "--pinned/--no-pinned", help="Run the program as samebits run would, with the options below."
)


def pins_for(command: list[str], options: dict[str, Any]) -> Pins:
    """Raises UsageError if they cannot be had."""
    if "allow" in typed_options() and not options["portable"]:
        raise click.UsageError("--allow is an option of portable mode; add --portable")
    pins = dataclasses.replace(Pins(**options), allow=options["allow"] if options["portable"] else ())
    if pins.portable and command[0] == sys.executable and importlib.util.find_spec("llvmlite") is None:
        raise click.UsageError("--portable needs llvmlite: install samebits with its 'portable' extra")
    if pins.allow and command[0] == sys.executable:
        from samebits.kernels.context import require_known

        try:
            require_known(pins.allow)
        except SamebitsError as error:
            raise click.UsageError(str(error)) from error
    return pins


def typed_options() -> list[str]:
    """Those that stand on the command line, and not in a file."""
    ctx = click.get_current_context()
    return [name for name in ctx.params if ctx.get_parameter_source(name) == click.core.ParameterSource.COMMANDLINE]


def optional_pins(command: list[str], options: dict[str, Any]) -> Pins | None:
    """For a command that has `pinned_option` too."""
    typed, pinned = typed_options(), options.pop("pinned")
    if pinned or (options["portable"] and ("portable" in typed or "pinned" not in typed)):
        return pins_for(command, options)
    for name in typed:
        if name in options and options[name] is not False:
            raise click.UsageError(f"--{name.replace('_', '-')} is an option of a pinned run; add --pinned")
    return None
