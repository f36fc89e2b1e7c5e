"""`samebits check`"""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from samebits.axes import AXES, ENVIRONMENT
from samebits.cli import reporting
from samebits.cli.config import hint
from samebits.cli.pins import optional_pins, pin_options, pinned_option
from samebits.cli.target import TargetCommand, as_typed

if TYPE_CHECKING:
    from samebits.analysis.findings import Outcome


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


def _resume_arguments(text: str | None, axes: list[str]) -> list[str]:
    is_typed = click.get_current_context().get_parameter_source("resume_args") == ParameterSource.COMMANDLINE
    if is_typed and "resume" not in axes:
        raise click.UsageError("--resume-args needs --vary resume")
    try:
        return shlex.split(text or "")
    except ValueError as error:
        raise click.BadParameter(f"{text!r}: {error}", param_hint="--resume-args") from error


@click.command(cls=TargetCommand, short_help="Run a program more than once, and explain any difference.")
@click.option("--runs", type=click.IntRange(min=2), default=2, metavar="N", help="Runs that must agree (default 2).")
@click.option("--steps", type=click.IntRange(min=1), metavar="N", help="Stop each run after N steps.")
@reporting.ignore_option
@click.option("--max-runs", type=click.IntRange(min=2), metavar="N", help="Stop after N runs, with what is known.")
@reporting.trial_options
@click.option("--vary", type=_Axes(), multiple=True, metavar="AXES", help=f"Also change {', '.join(AXES)}, or all.")
@click.option("--vary-env", type=_Assignment(), multiple=True, metavar="NAME=VALUE", help="Also change a variable.")
@click.option("--resume-args", metavar="ARGS", help="With --vary resume: what the program needs to resume.")
@reporting.report_options
@reporting.certificate_option
@pinned_option
@pin_options
def check(
    command: list[str],
    runs: int,
    steps: int | None,
    ignore: tuple[str, ...],
    max_runs: int | None,
    timeout: float | None,
    prepare: str | None,
    vary: tuple[str, ...],
    vary_env: tuple[str, ...],
    resume_args: str | None,
    as_json: bool,
    html: str | None,
    certificate: str | None,
    **options: Any,
) -> None:
    """Run a PyTorch program more than once. If the results differ in any bit, name the line and prove the cause.

    The program needs no edit. The files that it changes are restored after every run.

    Exit status: 0 reproducible, 1 diverges, 2 could not tell, 130 interrupted.
    """
    if max_runs is not None and max_runs < runs:
        raise click.UsageError(f"--max-runs {max_runs} leaves no room for --runs {runs}")
    words = {word.strip() for value in vary for word in value.split(",")}
    axes = [axis for axis in AXES if words & {axis, "all"}]
    resume_arguments = _resume_arguments(resume_args, axes)
    pins, target = optional_pins(command, options), as_typed(command)
    report = reporting.Report("check", as_json, html, certificate)

    def work() -> Outcome:
        from samebits.commands.check import Vary
        from samebits.commands.check import check as run_check

        shown = target.removeprefix("-- ")
        announcement = f"samebits will run {shown} several times, and restore the files that it changes after each run"
        with report.trials(command, announcement, pins=pins, prepare=prepare, timeout=timeout) as (runner, progress):
            asked = [Vary(axis, axis, resume_arguments if axis == "resume" else []) for axis in axes]
            asked += [Vary(ENVIRONMENT, variable, [variable]) for variable in dict.fromkeys(vary_env)]
            outcome = run_check(
                runner,
                runs=runs,
                steps=steps,
                vary=asked,
                ignore=ignore,
                max_runs=max_runs,
                details=report.needs_details,
                tell=progress.announce,
            )
        outcome.offer_cures(target, is_pinned=pins is not None, is_portable=pins is not None and pins.portable)
        if pins is not None:
            outcome.notes.insert(0, f"this verdict is about the program under samebits run {pins.as_options()}".strip())
        return outcome

    report.deliver(work)
