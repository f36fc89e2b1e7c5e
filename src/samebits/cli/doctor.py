"""`samebits doctor`"""

from __future__ import annotations

import contextlib
import sys

import click

from samebits.cli import reporting
from samebits.cli.config import together
from samebits.cli.failures import COULD_NOT_TELL
from samebits.cli.report_files import PAGE
from samebits.doctor import EXPERIMENTS


@click.command(short_help="Show by experiment what is reproducible on this machine.")
@together(*(click.option(f"--{name}", is_flag=True, help=about) for name, (_, about) in EXPERIMENTS.items()))
@click.option("--all", "everything", is_flag=True, help="All of these, in one screen. This is the default.")
@reporting.report_options
def doctor(everything: bool, as_json: bool, html: str | None, **chosen: bool) -> None:
    """Measure stock PyTorch, and then the same work with samebits's cure. Bits are compared, not tolerances.

    Exit status: 0 done, 1 a cure or the hardware test failed, 2 an experiment broke off, 130 interrupted.
    """
    named = [name for name in EXPERIMENTS if chosen[name.replace("-", "_")] and not everything]

    def work() -> int:
        from samebits.doctor.rounds import run_all
        from samebits.report import doctor as report
        from samebits.report.progress import Progress, console

        with contextlib.closing(Progress()) as progress, contextlib.redirect_stdout(sys.stderr):
            results = run_all(named or list(EXPERIMENTS), progress.show)
        if as_json:
            reporting.print_json(report.as_json(results))
        else:
            output = console()
            output.width = output.width if output.is_terminal else 160
            output.print(report.as_text(results, with_tables=bool(named)), soft_wrap=False)
        status = COULD_NOT_TELL if any(result.error for result in results.values()) else 0
        if any(result.cure_holds is False for result in results.values()):
            status = 1
        return reporting.after_writing(PAGE, html, lambda: report.as_page(results), status)

    reporting.exit_with(work, "")
