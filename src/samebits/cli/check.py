"""`samebits check`"""

from __future__ import annotations

import math
import os
import signal
import sys
from dataclasses import dataclass
from typing import Any

import click

from samebits.cli.config import hint
from samebits.cli.pins import pin_options, pins_for
from samebits.cli.target import TargetCommand, as_typed
from samebits.errors import SamebitsError
from samebits.plan import AXES, Pins

_EXIT_STATUS = {"reproducible": 0, "diverges": 1, "inconclusive": 2}
_INTERRUPTED = 130


def _finite(ctx: click.Context, param: click.Parameter, value: float | None) -> float | None:
    if value is not None and math.isnan(value):
        raise click.BadParameter("it must be a number of seconds")
    return value


class _Axes(click.ParamType):  # type: ignore[type-arg]
    name = "axes"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        known = [*AXES, "all", "none"]
        for word in map(str.strip, value.split(",")):
            if word not in known:
                self.fail(f"{word!r} is no axis; {hint(word, known)}", param, ctx)
        return str(value)


class _Assignment(click.ParamType):  # type: ignore[type-arg]
    name = "assignment"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        name, equals, _ = value.partition("=")
        if not (name and equals) or "\0" in value:
            self.fail(f"{value!r} is not of the form NAME=VALUE", param, ctx)
        return str(value)


@dataclass(frozen=True)
class _Request:
    command: list[str]
    pins: Pins | None
    runs: int
    steps: int | None
    timeout: float | None
    prepare: str | None
    axes: list[str]
    variables: list[str]
    as_json: bool


@click.command(cls=TargetCommand, short_help="Run a program more than once, and explain any difference.")
@click.option("--runs", type=click.IntRange(min=2), default=2, metavar="N", help="Runs that must agree (default 2).")
@click.option("--steps", type=click.IntRange(min=1), metavar="N", help="Stop each run after N steps.")
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    callback=_finite,
    metavar="SECONDS",
    help="Give up on a run that takes longer.",
)
@click.option("--prepare", metavar="CMD", help="A shell command to run before each run.")
@click.option("--vary", type=_Axes(), multiple=True, metavar="AXES", help=f"Also change {','.join(AXES)}, or all.")
@click.option("--vary-env", type=_Assignment(), multiple=True, metavar="NAME=VALUE", help="Also change a variable.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as one JSON object.")
@click.option("--pinned/--no-pinned", help="Run the program as samebits run would, with the options below.")
@pin_options
def check(
    command: list[str],
    runs: int,
    steps: int | None,
    timeout: float | None,
    prepare: str | None,
    vary: tuple[str, ...],
    vary_env: tuple[str, ...],
    as_json: bool,
    pinned: bool,
    **options: Any,
) -> None:
    """Run a PyTorch program more than once. If the results differ in any bit, name the line and prove the cause.

    The program needs no edit. The files that it changes are restored after every run.

    Exit status: 0 reproducible, 1 diverges, 2 could not tell, 130 interrupted.
    """
    words = {word.strip() for value in vary for word in value.split(",")}
    axes = [axis for axis in AXES if words & {axis, "all"}]
    pins = _pins(command, pinned, options)
    request = _Request(command, pins, runs, steps, timeout, prepare, axes, list(dict.fromkeys(vary_env)), as_json)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup stands
            signal.signal(number, signal.default_int_handler)
    try:
        status = _EXIT_STATUS[_check(request)]
    except KeyboardInterrupt:
        click.echo("interrupted; the program is stopped and its files are restored", err=True)
        status = _INTERRUPTED
    except Exception:  # A bug of ours. Python's own status, 1, would say that the runs differ.
        sys.excepthook(*sys.exc_info())
        status = _EXIT_STATUS["inconclusive"]
    sys.exit(status)


def _pins(command: list[str], pinned: bool, options: dict[str, Any]) -> Pins | None:
    ctx = click.get_current_context()
    typed = [name for name in ctx.params if ctx.get_parameter_source(name) == click.core.ParameterSource.COMMANDLINE]
    if pinned or (options["portable"] and ("portable" in typed or "pinned" not in typed)):
        return pins_for(command, options)
    for name in typed:
        if name in options and options[name] is not False:
            raise click.UsageError(f"--{name.replace('_', '-')} is an option of a pinned run; add --pinned")
    return None


def _check(request: _Request) -> str:
    import sqlite3

    from samebits.diagnose.check import check as diagnose
    from samebits.diagnose.findings import Outcome
    from samebits.report import as_json as json_report
    from samebits.report import terminal
    from samebits.report.progress import Progress, console
    from samebits.trials.runner import Runner
    from samebits.trials.workspace import Workspace

    progress, workspace, runner = Progress(), None, None
    pins, target = request.pins, as_typed(request.command)
    try:
        workspace = Workspace(progress.tell)
        shown = target.removeprefix("-- ")
        progress.tell(f"samebits will run {shown} several times, and restore the files that it changes after each run")
        runner = Runner(
            request.command, workspace, pins=pins, prepare=request.prepare, timeout=request.timeout, progress=progress
        )
        outcome = diagnose(
            runner, runs=request.runs, steps=request.steps, axes=request.axes, variables=request.variables
        )
        outcome.offer_cures(target, is_pinned=pins is not None, is_portable=pins is not None and pins.portable)
        if pins is not None:
            outcome.notes.insert(0, f"this verdict is about: samebits run {pins.as_options()}{target}")
    except (SamebitsError, OSError, sqlite3.OperationalError) as error:
        outcome = Outcome(reason=str(error), runs=runner.runs if runner else 0)
    finally:
        progress.close()
        if workspace is not None:
            workspace.close()
    kept = str(workspace.kept) if workspace and os.path.isdir(workspace.kept) else None
    if request.as_json:
        click.echo(json_report.render(outcome, kept))
    else:
        output = console()
        output.print(terminal.render(outcome, kept, output.width if output.is_terminal else 120))
    return outcome.verdict
