"""`samebits diff`"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import click

from samebits.cli import reporting
from samebits.cli.config import ConfiguredCommand

if TYPE_CHECKING:
    from samebits.analysis.findings import Outcome


@click.command(
    cls=ConfiguredCommand,
    context_settings={"allow_extra_args": True},
    short_help="Compare two recordings, or two checkpoints.",
)
@click.argument("a")
@click.argument("b")
@reporting.scope_options
@reporting.report_options
def diff(a: str, b: str, as_json: bool, html: str | None, **scope: Any) -> None:
    """Find the first step, tensor and op at which two recordings differ, and what changed between the runs.

    B may log, evaluate or save more than A, but must have every result that A has. If each host recorded to a file of
    its own, give a pattern in quotes, such as 'monday-*.sbr'.

    A and B may also be checkpoints: .pt, .ckpt, .safetensors, .npz, .pkl, .json, or folders of any files. Nothing that
    is in a file is ever run.

    Exit status: 0 same, 1 different, 2 could not tell.
    """
    if extra := click.get_current_context().args:
        raise click.UsageError(
            f"diff takes two names, but also got {extra[0]}; put a pattern such as 'a-*.sbr' in quotes"
        )
    report = reporting.Report("diff", as_json, html)

    def work() -> Outcome:
        from samebits.analysis.match.by_order import Scope
        from samebits.commands.diff import diff as compare_recordings
        from samebits.recording.sbr.hosts import open_run, paths_of
        from samebits.recording.sbr.reader import is_sbr

        if not any(map(is_sbr, paths_of(a) + paths_of(b))):
            from samebits.checkpoints.compare import compare

            outcome = compare(a, b, scope["ignore"])
            if scope["steps"] is not None:
                outcome.notes.append("--steps has no effect on checkpoints")
            return outcome
        with contextlib.closing(open_run(a)) as first, contextlib.closing(open_run(b)) as second:
            return compare_recordings(first, second, Scope(**scope), details=report.needs_details)

    report.deliver(work)
