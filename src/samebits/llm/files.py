"""Files of prompts, and files of responses that were collected elsewhere."""

from __future__ import annotations

import io
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from samebits.errors import SamebitsError
from samebits.llm import logs, tables
from samebits.llm.responses import Collection, Failure, Prompt, Response, Run
from samebits.llm.tables import Row


@dataclass(frozen=True)
class Columns:
    """The names that the user gave. Without one, the column is looked for under the field's own name."""

    id: str | None = None
    run: str | None = None
    prompt: str | None = None
    response: str | None = None
    expected: str | None = None

    def name(self, field: str) -> str:
        """That of the column which holds a field."""
        return getattr(self, field) or field

    def has(self, row: Row, field: str) -> bool:
        """Whether the row has a cell for the field."""
        return tables.column_key(self.name(field)) in row.cells

    def required(self, row: Row, field: str) -> str | None:
        """The cell as it was written. Raises SamebitsError if the row has none."""
        if not self.has(row, field):
            if tables.column_key(self.name(field)) in row.header:
                raise SamebitsError(f"{row.place}, ends before the column {self.name(field)!r}")
            raise tables.lacks_column(row.place + ",", self.name(field), list(row.cells), f"--{field}-column")
        return row.cells[tables.column_key(self.name(field))]

    def label(self, row: Row, field: str) -> str:
        """The cell without the space around it. Raises SamebitsError if that leaves nothing."""
        if not (label := (self.required(row, field) or "").strip()):
            raise SamebitsError(f"{row.place}, has nothing in the column {self.name(field)!r}")
        return label

    def optional(self, row: Row, field: str) -> str | None:
        """Likewise, or None if it is empty or missing."""
        return (self.required(row, field) or "").strip() or None if self.has(row, field) else None

    def table(self, path: str, text: str, field: str) -> list[Row]:
        """The rows of a file that must have the field's column."""
        rows = tables.rows(path, text, self.name(field), f"--{field}-column")
        if self.expected and not any(self.has(row, "expected") for row in rows):
            self.required(rows[0], "expected")
        return rows


def read_prompts(path: str, columns: Columns, notes: list[str]) -> list[Prompt]:
    """From a table, or from text with one prompt a line."""
    text = tables.read_text(path, notes)
    if not (tables.is_table(path, text, "prompt") or columns.prompt):
        lines = [line.rstrip("\n") for line in io.StringIO(text, newline=None) if line.strip().strip("\x1a")]
        return [Prompt(str(number), line) for number, line in enumerate(lines, 1)]
    prompts: dict[str, Prompt] = {}
    rows = columns.table(path, text, "prompt")
    for number, row in enumerate(rows, 1):
        name = columns.label(row, "id") if columns.id or columns.has(rows[0], "id") else str(number)
        if name in prompts:
            raise SamebitsError(f"{row.place}, repeats the id {name!r}")
        columns.label(row, "prompt")
        words = str(columns.required(row, "prompt")).replace("\r\n", "\n")
        prompts[name] = Prompt(name, words, columns.optional(row, "expected"))
    return list(prompts.values())


def read_responses(paths: Sequence[str], columns: Columns) -> Collection:
    """A file without a column of runs is one run."""
    notes: list[str] = []
    prompts: dict[str, Prompt] = {}
    found: dict[tuple[str, str], tuple[str, Response | Failure]] = {}
    batches = []
    for path in paths:
        rows = columns.table(path, tables.read_text(path, notes), "response")
        if not (columns.response or columns.run) and (logged := logs.entries(rows)):
            entries = [(entry, path) for entry in logged]
            batches += [path] if logs.is_batch(rows) else []
        else:
            has_runs = bool(columns.run) or len(paths) == 1 or columns.has(rows[0], "run")
            by_text = not (columns.id or columns.has(rows[0], "id")) and columns.has(rows[0], "prompt")
            entries = [(_entry(row, columns, by_text), columns.label(row, "run") if has_runs else path) for row in rows]
        for (place, prompt, response), run in entries:
            if earlier := found.get((prompt.id, run)):
                raise SamebitsError(f"prompt {prompt.id!r:.80} has run {run} twice: {earlier[0]}, and {place}")
            found[prompt.id, run] = place, response
            prompts[prompt.id] = _merged(prompts.get(prompt.id, prompt), prompt, place)
    for name, path in itertools.product(prompts, batches):  # A batch has its failed requests in another file.
        found.setdefault((name, path), (path, Failure("the batch's output has no line for it")))
    runs = _common_runs(list(prompts), found)
    responses = [[found[name, run][1] for run in runs] for name in prompts]
    return Collection(", ".join(paths), list(prompts.values()), list(map(Run, runs)), responses, notes)


def _entry(row: Row, columns: Columns, by_text: bool) -> logs.Entry:
    text = columns.required(row, "response")
    name = columns.label(row, "prompt" if by_text else "id")
    prompt = Prompt(name, columns.optional(row, "prompt"), columns.optional(row, "expected"))
    if text is None:
        return logs.Entry(row.place, prompt, Failure("the response is null"))
    reasoning = row.cells.get("reasoning") or row.cells.get("reasoning_content") or ""
    return logs.Entry(row.place, prompt, Response(str(text), reasoning=str(reasoning)))


def _merged(known: Prompt, prompt: Prompt, place: str) -> Prompt:
    name, text, expected = prompt.id, prompt.text, prompt.expected
    if text and known.text and text.splitlines() != known.text.splitlines():
        raise SamebitsError(f"{place}: prompt {name!r:.80} has another text than earlier, {known.text!r:.80}")
    if expected and known.expected and expected != known.expected:
        raise SamebitsError(f"{place}: prompt {name!r:.80} expects {expected!r}, and earlier {known.expected!r}")
    return Prompt(name, known.text or text, known.expected or expected)


def _common_runs(names: list[str], found: dict[tuple[str, str], tuple[str, Response | Failure]]) -> list[str]:
    counts = Counter(run for _, run in found)
    runs = sorted(counts, key=int) if all(run.isdecimal() and len(run) < 99 for run in counts) else list(counts)
    for run in runs:
        if lacking := [name for name in names if (name, run) not in found]:
            if 2 * counts[run] < len(names):
                name = next(name for name in names if (name, run) in found)
                others = f"which {len(lacking):,} of the {len(names):,} prompts lack, such as {lacking[0]!r:.80}"
                raise SamebitsError(f"{found[name, run][0]}: prompt {name!r:.80} has run {run}, {others}")
            more = f", and so do {len(lacking) - 1:,} more" if lacking[1:] else ""
            raise SamebitsError(f"prompt {lacking[0]!r:.80} lacks run {run}{more}")
    if len(runs) < 2:
        raise SamebitsError(f"there is only run {runs[0]}, and agreement takes at least two")
    return runs
