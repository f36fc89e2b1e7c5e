"""The report for people: a headline, then for each finding its source line, the evidence and the fix."""

from __future__ import annotations

import linecache
import textwrap
from collections.abc import Iterator

from rich.text import Text

from samebits.diagnose.findings import (
    DIVERGES,
    REPRODUCIBLE,
    AxisVerdict,
    Finding,
    FirstDifference,
    Outcome,
    shown_site,
)
from samebits.recording.events import FINAL, OUTPUT, READOUT, SAVE, STEP, WATCH, Site

_COUNTED = {
    STEP: "step",
    OUTPUT: "model call",
    SAVE: "save",
    READOUT: "value read out",
    WATCH: "watched value",
    FINAL: "final model",
}
_LABEL_WIDTH = 20
_GUTTER = "bold blue"


def render(outcome: Outcome, kept: str | None, width: int) -> Text:
    width = max(60, min(width, 120))
    blocks = [[_headline(outcome)]]
    if outcome.axes:
        blocks.append(list(_axes(outcome.axes, width)))
    blocks += [list(_finding(finding, width)) for finding in outcome.findings]
    if outcome.output:
        lines = [Text.assemble(("   | ", _GUTTER), line) for line in outcome.output.splitlines()]
        blocks.append([Text("the end of its output:"), *lines])
    footer = [("note", note) for note in outcome.notes] + [("not observed", what) for what in outcome.not_observed]
    files = f"; what the first runs wrote is in {kept}" if kept else ""
    blocks.append([line for label, text in footer for line in _wrapped(f"{label}: ", text, width, "bold")])
    blocks[-1].append(Text(_count(outcome.runs, "run") + files, "dim"))
    return Text("\n\n").join(Text("\n").join(block) for block in blocks)


def _headline(outcome: Outcome) -> Text:
    if outcome.verdict == DIVERGES and outcome.step is None:
        axes = ", ".join(each.axis for each in outcome.axes if each.verdict == DIVERGES)
        style, text = "red", f"the runs agree as things are, but not under another condition ({axes})"
    elif outcome.verdict == DIVERGES:
        causes = f", for {len(outcome.findings)} reasons" if len(outcome.findings) > 1 else ""
        style, text = "red", f"the runs part at step {outcome.step}{causes}"
    elif outcome.verdict == REPRODUCIBLE:
        counts = [_count(outcome.compared[kind], noun) for kind, noun in _COUNTED.items() if kind in outcome.compared]
        style, text = "green", f"every result has the same bits ({', '.join(counts)})"
    else:
        style, text = "yellow", str(outcome.reason)
    return Text.assemble((outcome.verdict, f"bold {style}"), (f": {text}", "bold"))


def _axes(axes: list[AxisVerdict], width: int) -> Iterator[Text]:
    names = max(len(each.axis) for each in axes)
    yield Text(f"  {'axis':{names}}  verdict", "bold")
    for each in axes:
        style = {DIVERGES: "red", REPRODUCIBLE: "green"}.get(each.verdict, "yellow")
        yield from _wrapped(f"  {each.axis:{names}}  {each.verdict:14}", each.detail, max(width, names + 50), style)


def _count(number: int, noun: str) -> str:
    head, space, tail = noun.partition(" read") if " read" in noun else (noun, "", "")
    return f"{number:,} {head}{'' if number == 1 else 's'}{space}{tail}"


def _finding(finding: Finding, width: int) -> Iterator[Text]:
    category = "" if finding.cause == "unknown" else f" ({finding.category})"
    status = ("proved", "green") if finding.proved else ("not proved", "yellow")
    yield Text.assemble((finding.cause, "bold red"), f"{category}, ", status)
    if finding.origin is not None:
        yield Text.assemble(("  --> ", _GUTTER), shown_site(finding.origin))
        if source := _source_line(finding.origin):
            yield Text.assemble(("   |  ", _GUTTER), (source, "bold"))
    yield from _wrapped("   = ", finding.meaning, width, _GUTTER)
    first = finding.first_difference
    rows = [("first difference", line) for line in _first_difference(first)] if first.op else []
    rows += [("first result" if first.op else "first difference", first.result)]
    rows += [("proof" if finding.proved else "evidence", finding.evidence), ("fix", finding.fix)]
    for at, (label, text) in enumerate(rows):
        shown = "" if at and rows[at - 1][0] == label else label
        yield from _wrapped(f"  {shown}".ljust(_LABEL_WIDTH), text, width, "bold cyan" if label == "fix" else "cyan")


def _first_difference(first: FirstDifference) -> Iterator[str]:
    op = str(first.op).removesuffix(".default") + (f" in {first.module}" if first.module else "")
    line = first.site and ("made by " if first.phase == "backward" else "") + shown_site(first.site)
    yield ", ".join(
        filter(None, [op, first.phase, line, f"step {first.step}", f"rank {first.rank}" * bool(first.rank)])
    )
    if first.detail:
        yield first.detail
    if size := first.magnitude:
        ulp = "" if size.max_ulp is None else f", by up to {size.max_ulp:,} ULP"
        yield f"{size.differing:,} of {_count(size.elements, 'element')} differ{'s' * (size.differing == 1)}{ulp}"


def _source_line(site: Site) -> str:
    linecache.checkcache(site.file)  # It also holds the cells of a notebook.
    line = linecache.getline(site.file, site.line).strip()
    return "".join(letter if letter.isprintable() else " " for letter in line)[:200]


def _wrapped(label: str, text: str, width: int, style: str) -> Iterator[Text]:
    lines = textwrap.wrap(text, width - len(label), break_long_words=False, break_on_hyphens=False)
    for at, line in enumerate(lines):
        yield Text.assemble((" " * len(label) if at else label, style), line)
