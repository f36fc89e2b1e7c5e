"""An outcome as one HTML page that needs no network and runs no script. All text is escaped."""

from __future__ import annotations

from importlib import resources

import jinja2

from samebits import __version__
from samebits.analysis.changes import digest_words
from samebits.analysis.findings import REPRODUCIBLE, Outcome, shown_site
from samebits.masking import masked_copy
from samebits.report import certificate, charts, wording

_MOST_ROWS = 500


def filled(template: str, **values: object) -> str:
    """A template of this package, filled in with escaped values."""

    def read(name: str) -> str:
        return resources.files(__package__).joinpath(name).read_text("utf-8")

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(read),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(style=read("page.css"), version=__version__, **values)


def render(outcome: Outcome, command: str) -> str:
    """The page for the outcome of this command."""
    outcome = masked_copy(outcome)
    details = outcome.details
    sides = details.sides
    diverged = min(
        (f.first_difference.step for f in outcome.findings if f.first_difference.step is not None), default=None
    )
    is_certifiable = outcome.verdict == REPRODUCIBLE and command != "diff" and bool(sides)
    return filled(
        "page.html",
        outcome=outcome,
        command=command,
        details=details,
        sides=sides,
        statement=certificate.statement(outcome, command) if is_certifiable else None,
        losses=sides and charts.losses(sides, diverged),
        growth=sides and charts.growth(sides, diverged),
        steps=max((stretches[-1].end for stretches in details.timeline.values() if stretches), default=0),
        environments=_environments(outcome),
        most_rows=_MOST_ROWS,
        charts=charts,
        wording=wording,
        shown_site=shown_site,
    )


def _environments(outcome: Outcome) -> list[tuple[str, list[str | None], bool]]:
    """The name, the value on each side, and whether they differ. Those that do come first."""
    tables = [
        {"command": side.command, "pins": side.pins or "none", "chain head": side.head}
        | side.conditions
        | {f"{note['role']}/{note['path']}": digest_words(note) for note in side.files}
        for side in outcome.details.sides
    ]
    names = dict.fromkeys(name for table in tables for name in table)
    rows = [(name, [table.get(name) for table in tables]) for name in names]
    changed = {change.name for change in outcome.changes}
    marked = [(name, row, name in changed or (None not in row and row[0] != row[1])) for name, row in rows]
    return sorted(marked, key=lambda each: not each[2])
