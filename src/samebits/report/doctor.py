"""The results of the doctor's experiments, as text, as JSON and as a page."""

from __future__ import annotations

import json

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table as Grid
from rich.text import Text

from samebits.doctor import EXPERIMENTS
from samebits.doctor.results import Result, Table
from samebits.masking import masked_copy
from samebits.report import charts, page

COLUMNS = ("experiment", "stock PyTorch", "with samebits", "what to do")


def as_json(results: dict[str, Result], error: str | None = None) -> str:
    """`error` is why no experiment could be made."""
    experiments = {
        name: {
            "stock": result.stock,
            "with_samebits": result.cured,
            "advice": result.advice,
            "stock_differs": result.stock_differs,
            "cure_holds": result.cure_holds,
            "skipped": result.skipped,
            "error": result.error,
            "seconds": round(result.seconds, 2),
            "tables": {table.key: table.rows for table in result.tables},
        }
        for name, result in results.items()
    }
    return json.dumps(masked_copy({"schema": 1, "experiments": experiments, "error": error}), indent=2)


def remarks(results: dict[str, Result]) -> list[str]:
    """A line for each experiment that broke off, and for each reason to skip a part."""
    skipped: dict[str, list[str]] = {}
    for name, result in results.items():
        for reason in result.skipped:
            skipped.setdefault(reason, []).append(name)
    errors = [f"{name} broke off: {result.error}" for name, result in results.items() if result.error]
    return errors + [f"skipped in {', '.join(names)}: {reason}" for reason, names in skipped.items()]


def cells(table: Table) -> list[list[str]]:
    """The header comes first."""
    return [
        [key.replace("_", " ") for key in table.rows[0]],
        *(list(map(_cell, row, row.values())) for row in table.rows),
    ]


def _cell(column: str, value: object) -> str:
    if isinstance(value, float) and column != "exact":
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "-" if value is None else {True: "yes", False: "no"}[value] if isinstance(value, bool) else str(value)


def _grid(header: list[str]) -> Grid:
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, header_style="dim", padding=(0, 1, 0, 0))
    for name in header:
        grid.add_column(name, overflow="fold")
    return grid


def _table(name: str, table: Table) -> list[RenderableType]:
    header, *rows = cells(table)
    grid = _grid(header)
    for row in rows:
        grid.add_row(*map(Text, row))
    return [Text(f"{name}: {table.title}", "bold"), grid, Text()]


def as_text(results: dict[str, Result], *, with_tables: bool) -> RenderableType:
    """For the terminal: the summary, after the measurements if they are asked for."""
    results = masked_copy(results)
    parts: list[RenderableType] = []
    if with_tables:
        parts = [part for name, result in results.items() for table in result.tables for part in _table(name, table)]
    summary = _grid(list(COLUMNS))
    for name, result in results.items():
        style = {True: "green", False: "bold red", None: ""}[result.cure_holds]
        summary.add_row(Text(name, "bold"), Text(result.stock), Text(result.cured, style), Text(result.advice))
    more = [] if with_tables else ["for the measurements, name an experiment (--fp), or add --html FILE"]
    return Group(*parts, summary, *(Text(line, "dim") for line in remarks(results) + more))


def as_page(results: dict[str, Result]) -> str:
    """As HTML."""
    results = masked_copy(results)
    plots = {name: [(plot, charts.plotted(plot)) for plot in result.plots] for name, result in results.items()}
    values = {"columns": COLUMNS, "remarks": remarks(results), "cells": cells, "about": EXPERIMENTS, "charts": charts}
    return page.filled("doctor.html", results=results, plots=plots, **values)
