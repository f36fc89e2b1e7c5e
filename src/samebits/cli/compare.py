"""`samebits compare`"""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from samebits.cli import reporting
from samebits.cli.config import ConfiguredCommand
from samebits.cli.target import QuotedTarget, Target
from samebits.plan import Pins, Plan

if TYPE_CHECKING:
    from samebits.analysis.findings import Outcome
    from samebits.recording.scratch import ScratchRecording


class _Command(ConfiguredCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A quoted target that begins with -m or -- is no option."""
        try:
            return super().parse_args(ctx, [f" {word}" if word.startswith(("-m ", "-- ")) else word for word in args])
        except click.NoSuchOption as error:
            hint = f'an option of a program goes inside its quotes, as in "train.py {error.option_name} ..."'
            raise click.UsageError(f"compare has no option {error.option_name}; {hint}", ctx) from error


@click.command(
    cls=_Command, short_help="Tell whether a rewrite differs only in rounding, or on which line it does not."
)
@click.argument("a", type=QuotedTarget())
@click.argument("b", type=QuotedTarget())
@click.option("--steps", type=click.IntRange(min=1), metavar="N", help="Stop each run after N steps.")
@reporting.trial_options
@reporting.report_options
def compare(
    a: Target, b: Target, steps: int | None, timeout: float | None, prepare: str | None, as_json: bool, html: str | None
) -> None:
    """Run two programs with every op repeated in float64, and tell whether they compute the same thing.

    A is the reference and B the rewrite. Each is one quoted target, such as "train.py --attention manual", "-m
    package.train" or "torchrun --nproc-per-node 2 train.py". It may begin with NAME=VALUE, or with the Python of
    another environment. Both run pinned, and the files that they change are restored.

    Exit status: 0 identical or rounding, 1 diverges, 2 could not tell, 130 interrupted.
    """
    report = reporting.Report("compare", as_json, html)

    def work() -> Outcome:
        from samebits.commands.compare import compare as run_compare

        announcement = "samebits will run both programs, and restore the files that they change after each run"
        options = {"pins": Pins(warn_only=True), "prepare": prepare, "timeout": timeout}
        with report.trials(a.command, announcement, **options) as (runner, _):

            def run_side(side: int, plan: Plan, purpose: str) -> ScratchRecording:
                runner.command, environment = (a, b)[side]
                return runner(plan.but(environment=environment), purpose, lambda so_far: bool(so_far.probe_fault()))

            return run_compare(run_side, steps=steps, details=report.needs_details)

    report.deliver(work)
