"""What the commands that reach a verdict share: their options for output, the output itself, and the exit status."""

from __future__ import annotations

import contextlib
import json
import math
import os
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import click

from samebits.errors import SamebitsError

if TYPE_CHECKING:
    from samebits.diagnose.findings import Outcome
    from samebits.report.progress import Progress
    from samebits.trials.runner import Runner

COULD_NOT_TELL, SKIP_COMMIT, _INTERRUPTED = 2, 125, 130


def _finite(ctx: click.Context, param: click.Parameter, value: float | None) -> float | None:
    if value is not None and math.isnan(value):
        raise click.BadParameter("it must be a number of seconds")
    return value


def _writable(ctx: click.Context, param: click.Parameter, path: str | None) -> str | None:
    """Checked before the runs, which may take hours. A slip of the fingers must not cost a script or a recording."""
    if path is None:
        return None
    if not path or os.path.isdir(path) or not os.access(os.path.dirname(os.path.abspath(path)), os.W_OK):
        raise click.BadParameter(f"{path!r} is a folder, or is not in one that exists and can be written")
    if os.path.isfile(path) and not path.endswith((".html", ".htm", ".json")):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if not file.read(15).lower().startswith((b"<!doctype html", b'{\n  "_type"')) and file.tell():
                raise click.BadParameter(f"{path} exists, and is no earlier report")
    return path


steps_option = click.option("--steps", type=click.IntRange(min=1), metavar="N", help="Compare only the first N steps.")
timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    callback=_finite,
    metavar="SECONDS",
    help="Give up on a run that takes longer.",
)
prepare_option = click.option("--prepare", metavar="CMD", help="A shell command to run before each run.")
readouts_option = click.option(
    "--ignore-readouts/--no-ignore-readouts", help="Pass over the values that the program reads out, such as timings."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as one JSON object.")
html_option = click.option("--html", callback=_writable, metavar="FILE", help="Also write the report as a page.")
certificate_option = click.option(
    "--certificate", callback=_writable, metavar="FILE", help="If it passes, write an in-toto Statement."
)


def exit_with(work: Callable[[], int], if_interrupted: str, could_not_tell: int = COULD_NOT_TELL) -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup stands
            signal.signal(number, signal.default_int_handler)
    try:
        status = work()
    except KeyboardInterrupt:
        click.echo(f"interrupted{if_interrupted}", err=True)
        status = _INTERRUPTED
    except Exception:  # A bug of ours. Python's own status, 1, would say that the runs differ.
        sys.excepthook(*sys.exc_info())
        status = could_not_tell
    sys.exit(status)


def status_of(verdict: str, could_not_tell: int = COULD_NOT_TELL) -> int:
    from samebits.diagnose.findings import DIVERGES, REPRODUCIBLE

    return {REPRODUCIBLE: 0, DIVERGES: 1}.get(verdict, could_not_tell)


def after_writing(write_files: Callable[[], object], status: int, could_not_tell: int = COULD_NOT_TELL) -> int:
    try:
        write_files()
    except OSError as error:
        click.echo(f"samebits: cannot write {error.filename or 'the report'}: {error.strerror}", err=True)
        return status or could_not_tell
    return status


@dataclass
class Report:
    command: str
    as_json: bool
    html: str | None
    certificate: str | None = None
    could_not_tell: int = COULD_NOT_TELL
    #: The folder with what the first runs wrote, and how many runs there were.
    _kept: str | None = None
    _runs: int = 0
    _workspace: Any = None

    def __post_init__(self) -> None:
        if self.html and self.certificate and os.path.realpath(self.html) == os.path.realpath(self.certificate):
            raise click.UsageError("--html and --certificate name the same file")

    @property
    def needs_exhibits(self) -> bool:
        return self.html is not None or self.certificate is not None

    def deliver(self, work: Callable[[], Outcome]) -> NoReturn:
        restored = "; the program is stopped and its files are restored" * (self.command != "diff")
        exit_with(lambda: self._deliver(work), restored, self.could_not_tell)

    @contextlib.contextmanager
    def trials(self, command: list[str], announcement: str, **options: Any) -> Iterator[tuple[Runner, Progress]]:
        from samebits.report.progress import Progress
        from samebits.trials.runner import Runner
        from samebits.trials.workspace import Workspace

        with contextlib.closing(Progress()) as progress:
            workspace, runner = Workspace(), None
            try:
                progress.tell(announcement)
                yield (runner := Runner(command, workspace, progress=progress, **options)), progress
            finally:
                workspace.close()
                self._kept = str(workspace.kept) if os.path.isdir(workspace.kept) else None
                self._runs = runner.runs if runner else 0
                self._workspace = workspace

    def _deliver(self, work: Callable[[], Outcome]) -> int:
        import sqlite3

        from samebits.diagnose.findings import Outcome

        try:
            outcome = work()
        except (SamebitsError, OSError, sqlite3.OperationalError) as error:
            outcome = Outcome(reason=str(error), runs=self._runs)
        if self._workspace:
            outcome.notes += self._workspace.notes
            outcome.not_observed = list(dict.fromkeys(outcome.not_observed + self._workspace.not_observed))
        self._print(outcome)
        status = status_of(outcome.verdict, self.could_not_tell)
        return after_writing(lambda: self._write_files(outcome, has_passed=status == 0), status, self.could_not_tell)

    def _print(self, outcome: Outcome) -> None:
        if self.as_json:
            from samebits.report import as_json

            return click.echo(as_json.render(outcome, self._kept))
        from samebits.report import terminal
        from samebits.report.progress import console

        output = console()
        output.print(terminal.render(outcome, self._kept, output.width if output.is_terminal else 120))

    def _write_files(self, outcome: Outcome, *, has_passed: bool) -> None:
        if self.html is not None:
            from samebits.report import page

            write(self.html, page.render(outcome, self.command))
        if self.certificate is not None and has_passed:
            from samebits.report.certificate import statement

            write(self.certificate, json.dumps(statement(outcome, self.command), indent=2) + "\n")
        elif self.certificate is not None:
            stale = f"; {self.certificate} is from an earlier run" * os.path.isfile(self.certificate)
            click.echo(f"samebits: no certificate, since the verdict is {outcome.verdict}{stale}", err=True)


def write(path: str, text: str) -> None:
    with open(path, "w", encoding="utf-8", errors="replace") as file:
        file.write(text)
