"""The files that other tools write for one run: the output of OpenAI's batches, and lm-evaluation-harness's samples."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from samebits.errors import SamebitsError
from samebits.llm.replies import brief, response_in
from samebits.llm.responses import Failure, Prompt, Response
from samebits.llm.tables import Row


class Entry(NamedTuple):
    """One response, and where it stands."""

    place: str
    prompt: Prompt
    response: Response | Failure


def is_batch(rows: list[Row]) -> bool:
    """Whether it has the keys of a batch's output, and no runs of its own."""
    return {"custom_id", "response", "error"} <= rows[0].cells.keys() and not (rows[0].header or "run" in rows[0].cells)


def entries(rows: list[Row]) -> list[Entry] | None:
    """None if it is neither kind of file."""
    if is_batch(rows):
        return [_read(row, _of_batch, "a batch's output") for row in rows]
    if {"doc_id", "resps", "filtered_resps"} <= rows[0].cells.keys():
        # Each filter of a task repeats every document, with the same raw responses.
        first = [row for row in rows if row.cells.get("filter") == rows[0].cells.get("filter")]
        return [_read(row, _of_harness, "a sample of lm-evaluation-harness") for row in first]
    return None


def _read(row: Row, reader: Callable[[Row], Entry], what: str) -> Entry:
    try:
        return reader(row)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise SamebitsError(f"{row.place}, is not laid out as {what} is") from error


def _value(row: Row, name: str) -> Any:
    return json.loads(row.cells[name] or "null")


def _of_batch(row: Row) -> Entry:
    prompt, reply = Prompt(str(row.cells["custom_id"])), _value(row, "response")
    if row.cells["error"] or not reply:
        return Entry(row.place, prompt, Failure(f"the request failed: {brief(row.cells['error'])}"))
    return Entry(row.place, prompt, response_in(reply["body"]))


def _of_harness(row: Row) -> Entry:
    name, responses = str(row.cells["doc_id"]), _value(row, "resps")
    text = _value(row, "arguments")["gen_args_0"]["arg_0"]
    text = text if isinstance(text, str) else json.dumps(text)
    match responses:
        case [[str(generated)]]:
            return Entry(row.place, Prompt(name, text, row.cells.get("target") or None), Response(generated))
    # The log-likelihoods of the choices, or several generations. The target is no such thing.
    return Entry(row.place, Prompt(name, text), Response(json.dumps(responses, ensure_ascii=False)))
