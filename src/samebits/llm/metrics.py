"""The total agreement rates of Atil et al. (arXiv 2408.04667), accuracy, and where responses part."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from samebits.analysis.findings import DIVERGES, INCONCLUSIVE, REPRODUCIBLE
from samebits.errors import SamebitsError
from samebits.llm.responses import Collection, Failure, Prompt, Response, Run

_WORD = re.compile(r"\w+|\W")


class Share(NamedTuple):
    part: int
    whole: int

    @property
    def value(self) -> float | None:
        """None if there was nothing to count."""
        return self.part / self.whole if self.whole else None


@dataclass(frozen=True)
class Divergence:
    """Where the responses to one prompt first differ."""

    prompt: Prompt
    distinct: int
    #: Counted from 0, in tokens where those are known and else in words and the marks between them.
    position: int
    runs: tuple[str, str]
    before: str
    #: None where a response has ended.
    tokens: tuple[str | None, str | None]
    responses: tuple[str, str]
    logits_agree: bool | None = None
    margins: tuple[float | None, float | None] | None = None


@dataclass(frozen=True)
class Effect:
    """On how many prompts one run departs from the first."""

    run: Run
    logits: Share
    responses: Share


@dataclass(frozen=True)
class Accuracy:
    by_run: list[Share]
    best: Share
    worst: Share


@dataclass(frozen=True)
class Agreement:
    collection: Collection
    #: Over the prompts for which no request failed.
    raw: Share
    answers: Share | None
    unparsed: int
    logits: Share | None
    accuracy: Accuracy | None
    effects: list[Effect]
    unstable: list[Divergence]
    failures: Counter[str]

    @property
    def verdict(self) -> str:
        """A difference counts even if some requests failed."""
        return DIVERGES if self.unstable else INCONCLUSIVE if self.failures else REPRODUCIBLE


def parse(pattern: re.Pattern[str], text: str) -> str | None:
    """The first group of the first match that took part, or the whole match."""
    if (match := pattern.search(text)) is None:
        return None
    return next((group for group in match.groups() if group is not None), None if match.groups() else match[0]) or None


def score(collection: Collection, pattern: re.Pattern[str] | None) -> Agreement:
    """`pattern` finds the answer in a response. Raises SamebitsError if every response is empty."""
    pairs = list(zip(collection.prompts, collection.responses, strict=True))
    answered = [(prompt, [each for each in row if isinstance(each, Response)]) for prompt, row in pairs]
    texts = [each.whole for _, row in answered for each in row]
    if texts and not any(texts):
        raise SamebitsError(f"every response of {collection.source} is empty, so agreement would mean nothing")
    whole = [(prompt, row) for prompt, row in answered if len(row) == len(collection.runs)]
    rows = [row for _, row in whole]
    answers = [[parse(pattern, each.text) if pattern else each.text for each in row] for row in rows]
    has_logits = bool(rows) and rows[0][0].tokens is not None
    return Agreement(
        collection,
        raw=_share([len({each.whole for each in row}) == 1 for row in rows]),
        answers=_share([len(set(row)) == 1 and row[0] is not None for row in answers]) if pattern else None,
        unparsed=sum(row.count(None) for row in answers),
        logits=_share([len(set(map(_logits, row))) == 1 for row in rows]) if has_logits else None,
        accuracy=_accuracy([prompt for prompt, _ in whole], answers, pattern),
        effects=[_effect(run, at, rows) for at, run in enumerate(collection.runs) if at and has_logits],
        unstable=[divergence for prompt, row in pairs if (divergence := _divergence(prompt, row, collection.runs))],
        failures=Counter(each.reason for _, row in pairs for each in row if isinstance(each, Failure)),
    )


def _share(hits: Sequence[bool]) -> Share:
    return Share(sum(hits), len(hits))


def _logits(response: Response) -> tuple[str, ...]:
    return tuple(token.logits for token in response.tokens or ())


def _effect(run: Run, at: int, rows: list[list[Response]]) -> Effect:
    logits = _share([_logits(row[at]) != _logits(row[0]) for row in rows])
    return Effect(run, logits, _share([row[at].text != row[0].text for row in rows]))


def _bare(answer: str) -> str:
    """Data sets write the choice B as (B)."""
    found = re.fullmatch(r"\((\w+)\)|\[(\w+)\]", answer := answer.strip())
    return found[1] or found[2] if found else answer


def _accuracy(
    prompts: list[Prompt], answers: list[list[str | None]], pattern: re.Pattern[str] | None
) -> Accuracy | None:
    marks = []
    for prompt, row in zip(prompts, answers, strict=True):
        if prompt.expected is not None:
            right = {_bare(prompt.expected), _bare((pattern and parse(pattern, prompt.expected)) or prompt.expected)}
            marks.append([answer is not None and _bare(answer) in right for answer in row])
    if not marks:
        return None
    by_run = [_share(column) for column in zip(*marks, strict=True)]
    return Accuracy(by_run, _share(list(map(any, marks))), _share(list(map(all, marks))))


def _divergence(prompt: Prompt, row: list[Response | Failure], runs: list[Run]) -> Divergence | None:
    given = [(run.name, each) for run, each in zip(runs, row, strict=True) if isinstance(each, Response)]
    if (distinct := len({each.whole for _, each in given})) < 2:
        return None
    first_run, first = given[0]
    others = ((_common(first, each), run, each) for run, each in given if each.whole != first.whole)
    at, other_run, other = min(others, key=lambda each: each[0])
    a, b = (next(iter(_pieces(each)[at:]), None) for each in (first, other))
    place = prompt, distinct, at, (first_run, other_run), "".join(_pieces(first)[:at]), (a, b)
    if first.tokens is None or other.tokens is None:
        return Divergence(*place, (first.whole, other.whole))
    ours, theirs = (each[at] if at < len(each) else None for each in (first.tokens, other.tokens))
    agree = ours.logits == theirs.logits if ours and theirs else None
    margins = ours.margin if ours else None, theirs.margin if theirs else None
    return Divergence(*place, (first.whole, other.whole), agree, margins)


def _pieces(response: Response) -> list[str]:
    return _WORD.findall(response.whole) if response.tokens is None else [token.text for token in response.tokens]


def _common(a: Response, b: Response) -> int:
    sides = ([token.id for token in each.tokens] if each.tokens is not None else _pieces(each) for each in (a, b))
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*sides, strict=False)))
