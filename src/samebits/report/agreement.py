"""The agreement of a language model's responses, as text, as JSON and as a page."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from samebits.analysis.findings import DIVERGES, INCONCLUSIVE, NOT_TESTED
from samebits.llm.metrics import Accuracy, Agreement, Divergence, Effect, Share
from samebits.masking import masked_copy
from samebits.report import page, terminal
from samebits.report.wording import count, one_line

_MOST_IN_TERMINAL = 20

#: A heading, and rows of which the first names the columns.
Table = tuple[str, list[list[str]]]


def as_json(found: Agreement | None, reason: str | None = None) -> str:
    """Without an agreement, the same keys say that nothing is known."""
    raw, answers, logits = (found.raw, found.answers, found.logits) if found else (None, None, None)
    accuracy, collection = found and found.accuracy, found and found.collection
    result = {
        "schema": 1,
        "verdict": found.verdict if found else INCONCLUSIVE,
        "reason": headline(found) if found and found.verdict == INCONCLUSIVE else reason,
        "prompts": len(collection.prompts) if collection else None,
        "runs": len(collection.runs) if collection else None,
        "scored_prompts": found.raw.whole if found else 0,
        "failed_requests": found.failures.total() if found else 0,
        "unparsed_responses": found.unparsed if found and found.answers else None,
        "tar_raw": raw and raw.value,
        "tar_answer": answers and answers.value,
        "logits_identical": logits and logits.value,
        "accuracy": accuracy and _accuracy_as_json(accuracy),
        "conditions": [_effect_as_json(effect) for effect in found.effects] if found else [],
        "unstable": [_divergence_as_json(each) for each in found.unstable] if found else [],
        "notes": notes(found) if found else [],
    }
    return json.dumps(masked_copy(result), indent=2)


def _accuracy_as_json(accuracy: Accuracy) -> dict[str, Any]:
    runs = [each.value for each in accuracy.by_run]
    return {"runs": runs, "best": accuracy.best.value, "worst": accuracy.worst.value}


def _effect_as_json(effect: Effect) -> dict[str, Any]:
    run = effect.run
    return {
        "run": run.name,
        "condition": run.condition,
        "detail": run.detail,
        "logits_changed": effect.logits.value if run.is_tested else None,
        "responses_changed": effect.responses.value if run.is_tested else None,
    }


def _divergence_as_json(each: Divergence) -> dict[str, Any]:
    fields = ("position", "runs", "tokens", "responses", "logits_agree", "margins")
    found = {name: getattr(each, name) for name in fields}
    return {"id": each.prompt.id, "distinct_responses": each.distinct, **found}


def headline(found: Agreement) -> str:
    """What follows the verdict."""
    prompts, runs = count(len(found.collection.prompts), "prompt"), len(found.collection.runs)
    if found.verdict == DIVERGES:
        return f"the responses to {len(found.unstable):,} of {prompts} differ between {runs} runs"
    if found.verdict == INCONCLUSIVE:
        return f"{count(found.failures.total(), 'request')} failed, and no responses that came differ"
    despite = ", though their logits do not" if found.logits and found.logits.value != 1 else ""
    return f"the responses to {prompts} agree in all {runs} runs{despite}"


def notes(found: Agreement) -> list[str]:
    """What the shares leave out, and what to try next."""
    lines = [f"{count(number, 'request')} failed: {reason}" for reason, number in found.failures.most_common(5)]
    if left_out := len(found.collection.prompts) - found.raw.whole:
        hidden = len(found.unstable) - (found.raw.whole - found.raw.part)
        among = f", and the responses that came differ for {hidden:,} of them" if hidden else ""
        lines.append(f"the shares leave out {count(left_out, 'prompt')} with a failed request{among}")
    if found.unparsed:
        lines.append(f"--answer finds nothing in {count(found.unparsed, 'response')}")
    if found.collection.left_out:
        lines.append(f"too few --runs to try these on their own: {', '.join(found.collection.left_out)}")
    if found.logits and found.logits.value != 1 and "stock kernels" in found.collection.source:
        lines.append("with --portable, the logits do not depend on these conditions")
    return lines + found.collection.notes


def _cells(share: Share) -> list[str]:
    if share.value is None:
        return ["unknown", ""]
    percent = min(100 * share.value, 99.9) if share.part < share.whole else 100  # Nearly all is never shown as all.
    return [f"{percent:.1f}%", f"{share.part:,} of {share.whole:,}"]


def _quoted(text: str | None, most: int = 24, *, from_end: bool = False) -> str:
    if text is None:
        return "(the end)"
    return repr(text if len(text) <= most else "..." + text[-most:] if from_end else text[:most] + "...")


def tables(found: Agreement) -> Iterator[Table]:
    """Those that the terminal and the page share."""
    runs = found.collection.runs
    shares = {
        f"identical responses (TARr@{len(runs)})": found.raw,
        f"identical answers (TARa@{len(runs)})": found.answers,
        "identical logits": found.logits,
    }
    if accuracy := found.accuracy:
        shares |= {f"accuracy of run {run.name}": share for run, share in zip(runs, accuracy.by_run, strict=True)}
        shares |= {"best possible accuracy": accuracy.best, "worst possible accuracy": accuracy.worst}
    yield "Agreement", [["", "share", "prompts"], *([name, *_cells(each)] for name, each in shares.items() if each)]
    if found.effects:
        header = ["run", "condition", "changes logits", "changes responses", "against run 0, each prompt alone"]
        yield "Conditions", [header, *map(_effect_row, found.effects)]
    if found.unstable:
        place = "at token" if found.logits else "at word"
        header = ["prompt", "responses", "runs", place, "after", "one has", "the other"]
        header += ["logits there", "margins"] if found.logits else []
        yield "Unstable prompts", [header, *(_divergence_row(each)[: len(header)] for each in found.unstable)]


def _effect_row(effect: Effect) -> list[str]:
    run = effect.run
    changes = [_cells(each)[1] if run.is_tested else NOT_TESTED for each in (effect.logits, effect.responses)]
    return [run.name, str(run.condition), *changes, run.detail]


def _divergence_row(each: Divergence) -> list[str]:
    return [
        each.prompt.id[:40],
        str(each.distinct),
        ", ".join(each.runs),
        str(each.position),
        _quoted(each.before, from_end=True),
        *map(_quoted, each.tokens),
        {True: "same bits", False: "differ", None: ""}[each.logits_agree],
        ", ".join(f"{margin:.2g}" for margin in each.margins or () if margin is not None),
    ]


def as_text(found: Agreement) -> Text:
    """For the terminal."""
    found = masked_copy(found)
    lines = [terminal.headline(found.verdict, headline(found)), Text(one_line(found.collection.source), "dim")]
    for heading, rows in tables(found):
        most = _MOST_IN_TERMINAL if heading == "Unstable prompts" else len(rows)
        lines += [Text(), *terminal.table([list(map(one_line, row)) for row in rows], most, "dim")]
    if remarks := notes(found):
        lines += [Text(), *(Text(f"note: {one_line(remark)}") for remark in remarks)]
    return Text("\n").join(lines)


def as_page(found: Agreement) -> str:
    """As HTML."""
    found = masked_copy(found)
    values = {"headline": headline(found), "tables": tables(found), "notes": notes(found)}
    return page.filled("agreement.html", found=found, **values)
