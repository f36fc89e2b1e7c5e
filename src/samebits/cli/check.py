"""`samebits check`"""

from __future__ import annotations

import math
import os
import shlex
import signal
import sys

import click

from samebits.cli.target import TargetCommand
from samebits.errors import SamebitsError

_EXIT_STATUS = {"reproducible": 0, "diverges": 1, "inconclusive": 2}
_INTERRUPTED = 130


def _finite(ctx: click.Context, param: click.Parameter, value: float | None) -> float | None:
    if value is not None and math.isnan(value):
        raise click.BadParameter("it must be a number of seconds")
    return value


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
@click.option("--json", "as_json", is_flag=True, help="Print the report as one JSON object.")
def check(
    command: list[str], runs: int, steps: int | None, timeout: float | None, prepare: str | None, as_json: bool
) -> None:
    """Run a PyTorch program more than once. If the results differ in any bit, name the line and prove the cause.

    The program needs no edit. The files that it changes are restored after every run.

    Exit status: 0 reproducible, 1 diverges, 2 could not tell, 130 interrupted.
    """
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup stands
            signal.signal(number, signal.default_int_handler)
    try:
        status = _EXIT_STATUS[_check(command, runs, steps, timeout, prepare, as_json)]
    except KeyboardInterrupt:
        click.echo("interrupted; the program is stopped and its files are restored", err=True)
        status = _INTERRUPTED
    except Exception:  # A bug of ours. Python's own status, 1, would say that the runs differ.
        sys.excepthook(*sys.exc_info())
        status = _EXIT_STATUS["inconclusive"]
    sys.exit(status)


def _check(
    command: list[str], runs: int, steps: int | None, timeout: float | None, prepare: str | None, as_json: bool
) -> str:
    import sqlite3

    from samebits.diagnose.check import check as diagnose
    from samebits.diagnose.findings import Outcome
    from samebits.report import as_json as json_report
    from samebits.report import terminal
    from samebits.report.progress import Progress, console
    from samebits.trials.runner import Runner
    from samebits.trials.workspace import Workspace

    progress, workspace, runner = Progress(), None, None
    shown = shlex.join(command[1:] if command[0] == sys.executable else command)
    try:
        workspace = Workspace(progress.tell)
        progress.tell(f"samebits will run {shown} several times, and restore the files that it changes after each run")
        runner = Runner(command, workspace, prepare=prepare, timeout=timeout, progress=progress)
        outcome = diagnose(runner, runs=runs, steps=steps)
    except (SamebitsError, OSError, sqlite3.OperationalError) as error:
        outcome = Outcome(reason=str(error), runs=runner.runs if runner else 0)
    finally:
        progress.close()
        if workspace is not None:
            workspace.close()
    kept = str(workspace.kept) if workspace and os.path.isdir(workspace.kept) else None
    if as_json:
        click.echo(json_report.render(outcome, kept))
    else:
        output = console()
        output.print(terminal.render(outcome, kept, output.width if output.is_terminal else 120))
    return outcome.verdict
