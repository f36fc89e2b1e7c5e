"""`samebits verify`"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import click

from samebits.cli import failures, reporting
from samebits.cli.pins import pin_options, pins_for, typed_options
from samebits.cli.target import TargetCommand, as_typed
from samebits.errors import SamebitsError
from samebits.plan import Pins

if TYPE_CHECKING:
    from samebits.analysis.findings import Outcome


class _Verify(TargetCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Before anything is parsed: the script may not exist at this commit, which makes it neither good nor bad.
        if "--bisect" in args[: self.start_of_target(args)]:
            ctx.ensure_object(failures.Call).could_not_tell = failures.SKIP_COMMIT
        return super().parse_args(ctx, args)


@click.command(cls=_Verify, short_help="Run a program again, and compare it with a recording.")
@click.argument("file")
@click.option("--bisect", is_flag=True, expose_value=False, help="For git bisect run: exit with 125 if it cannot tell.")
@reporting.scope_options
@reporting.trial_options
@reporting.report_options
@reporting.certificate_option
@click.option(
    "--pinned/--no-pinned", help="The default, for the options below too, is what the recording was made with."
)
@pin_options
def verify(
    command: list[str],
    file: str,
    timeout: float | None,
    prepare: str | None,
    as_json: bool,
    html: str | None,
    certificate: str | None,
    pinned: bool,
    **options: Any,
) -> None:
    """Run a PyTorch program, and stop it at the first step that differs from the recording in FILE.

    It runs the command that you give, never one from the file. The files that it changes are restored afterwards.

    Exit status: 0 same, 1 different, 2 could not tell (125 with --bisect), 130 interrupted.
    """
    report = reporting.Report("verify", as_json, html, certificate)
    typed = typed_options()

    def pins_given(recorded: Pins | None) -> Pins | None:
        chosen = {name: value for name, value in options.items() if name in typed}
        if not (pinned if "pinned" in typed else recorded or any(value is not False for value in chosen.values())):
            return None
        try:
            return pins_for(command, dataclasses.asdict(recorded or Pins()) | chosen)
        except click.UsageError as error:
            raise SamebitsError(error.message) from error

    def work() -> Outcome:
        from samebits.analysis.match.by_order import Scope
        from samebits.commands.verify import verify as compare
        from samebits.recording.sbr.reader import SbrRecording

        scope = Scope(*map(options.pop, Scope._fields))
        with contextlib.closing(SbrRecording(file)) as reference:
            if not any(reference.lanes.values()):
                raise SamebitsError(f"{file} holds no result to compare with")
            pins = pins_given(reference.pins)
            how = f" with --pinned {pins.as_options()}".rstrip() if pins else ""
            announcement = f"samebits will run {as_typed(command).removeprefix('-- ')}{how}, and then restore its files"
            settings = {"pins": pins, "record_options": reference.options, "prepare": prepare, "timeout": timeout}
            with report.trials(command, announcement, **settings) as (runner, progress):
                shown = functools.partial(progress, 1, "to verify")
                return compare(runner, reference, scope, shown, details=report.needs_details)

    report.deliver(work)
