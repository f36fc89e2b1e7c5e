"""The ways in which a server treats one request differently from one time to the next.

Each serves all requests, and says what it did. `turn` counts how often it has been used before, and varies its sizes.
"""

from __future__ import annotations

import contextlib
import itertools
import random
from collections import deque
from collections.abc import Callable, Iterator

import torch

from samebits.llm.engine import Batch, Engine, Request
from samebits.runtime.processors import using_threads

Condition = Callable[[Engine, list[Request], int], str]

_BATCHES, _PADS, _CHUNKS = (4, 2, 8, 3), (7, 1, 64, 21), (16, 64, 5, 128)


class CannotApply(Exception):
    """The requests have been served alone."""


def _alone(engine: Engine, requests: list[Request], turn: int) -> str:
    for request in requests:
        Batch(engine, [request]).prefill().finish()
    return "each prompt alone"


def _other_request(requests: list[Request], at: int, length: int, most_tokens: int) -> Request:
    """Another request, with the tokens of the prompts from `at` on, in reverse."""
    tokens = (token for each in itertools.cycle(_from(requests, at)) for token in reversed(each.prompt))
    return Request(list(itertools.islice(tokens, length)), -1 - at, most_tokens)


def _from(requests: list[Request], at: int) -> list[Request]:
    return requests[at % len(requests) :] + requests[: at % len(requests)]


def _batched(engine: Engine, requests: list[Request], turn: int) -> str:
    size = _BATCHES[turn % len(_BATCHES)]
    for at, request in enumerate(requests):
        rows = [_other_request(requests, at + row, len(request.prompt), request.most_tokens) for row in range(1, size)]
        rows.insert((at + turn + 1) % size, request)
        Batch(engine, rows).prefill().finish()
    return f"in a batch of {size}, beside prompts of its own length"


def _padded(engine: Engine, requests: list[Request], turn: int) -> str:
    pads = _PADS[turn % len(_PADS)] + turn // len(_PADS)
    for request in requests:
        Batch(engine, [request]).prefill(pads=pads).finish()
    return f"alone, after {pads} masked token{'s' if pads > 1 else ''}"


def _chunk(request: Request, turn: int) -> int:
    return min(_CHUNKS[turn % len(_CHUNKS)], -(-len(request.prompt) // 2))


def _chunked(engine: Engine, requests: list[Request], turn: int) -> str:
    for request in requests:
        Batch(engine, [request]).prefill(chunk=_chunk(request, turn)).finish()
    _insist_on_two_tokens(requests)
    return f"the prompt read in pieces of up to {_CHUNKS[turn % len(_CHUNKS)]} tokens"


def _after_prefix(engine: Engine, request: Request, turn: int) -> Batch:
    """An earlier request, which began alike and went on otherwise, has left its keys and values."""
    if shared := len(request.prompt) * (turn + 1) // (turn + 2):
        rest = request.prompt[: max(1, len(request.prompt) - shared - 3)][::-1]
        [earlier] = Batch(engine, [Request(request.prompt[:shared] + rest, -1, 1)]).prefill().dissolve()
        request.past = [(keys[:, :, :shared], values[:, :, :shared]) for keys, values in earlier.past]
    return Batch(engine, [request]).prefill()


def _cached(engine: Engine, requests: list[Request], turn: int) -> str:
    for request in requests:
        _after_prefix(engine, request, turn).finish()
    _insist_on_two_tokens(requests)
    return f"{turn + 1}/{turn + 2} of the prompt taken from another request's cache"


def _insist_on_two_tokens(requests: list[Request]) -> None:
    if all(len(request.prompt) < 2 for request in requests):
        raise CannotApply("every prompt is a single token")


def _serve(engine: Engine, requests: list[Request], turn: int, admit: Callable[[deque[Request]], Batch]) -> int:
    """Continuous batching. Other short requests come and go too, so that even a single prompt shares a batch."""
    slots, chance = _BATCHES[turn % len(_BATCHES)] + 1, random.Random(turn)
    waiting: deque[Request] = deque()
    for at, request in enumerate(chance.sample(requests, len(requests))):
        for _ in range(3 if at == 0 else at % 2):
            length = chance.randint(1, min(24, len(request.prompt)))
            waiting.append(_other_request(requests, at + 1, length, chance.randint(1, request.most_tokens)))
        waiting.insert(max(0, len(waiting) - 1), request)
    batch: Batch | None = None
    while not all(request.is_done for request in requests):
        running = [request for request in batch.requests if not request.is_done] if batch else []
        is_busy = not waiting or len(running) >= slots or (len(running) > 1 and chance.random() < 0.3)
        if batch is None or not is_busy or len(running) < len(batch.requests):
            everyone = (batch.dissolve() if batch else []) + ([] if is_busy else admit(waiting).dissolve())
            for request in everyone:
                request.past = [] if request.is_done else request.past
            running = [request for request in everyone if not request.is_done]
            batch = Batch(engine, running) if running else None
        if batch:
            batch.step()
    return slots


def _continuous(engine: Engine, requests: list[Request], turn: int) -> str:
    slots = _serve(engine, requests, turn, lambda waiting: Batch(engine, [waiting.popleft()]).prefill())
    if all(len(request.tokens) < 2 for request in requests):
        raise CannotApply("every response is a single token")
    return f"in a running batch of up to {slots}, which others join and leave"


@contextlib.contextmanager
def _other_threads(turn: int) -> Iterator[str]:
    usual = torch.get_num_threads()
    others = {1: (2, 3), 2: (1, 3)}.get(usual, (usual - 1, 1))
    with using_threads(count := others[turn % 2]):
        yield f"{count} thread{'s' if count > 1 else ''} in place of {usual}"


def _threads(engine: Engine, requests: list[Request], turn: int) -> str:
    with _other_threads(turn) as words:
        _alone(engine, requests, turn)
    return words


def _all_at_once(engine: Engine, requests: list[Request], turn: int) -> str:
    admissions = itertools.count()

    def admit(waiting: deque[Request]) -> Batch:
        if next(admissions) % 3 == 2:
            return _after_prefix(engine, waiting.popleft(), turn)
        group = [waiting.popleft() for _ in range(min(2, len(waiting)))]
        return Batch(engine, group).prefill(chunk=max(_chunk(request, turn + 1) for request in group))

    with _other_threads(turn) as words:
        _serve(engine, requests, turn, admit)
    return f"a running batch, with padded, chunked and cached prompts, and {words}"


#: The first is the reference. The second comes early, so that even two runs try every condition.
CONDITIONS: dict[str, Condition] = {
    "alone": _alone,
    "all": _all_at_once,
    "batch": _batched,
    "padding": _padded,
    "chunked-prefill": _chunked,
    "prefix-cache": _cached,
    "continuous-batching": _continuous,
    "threads": _threads,
    "repeat": lambda engine, requests, turn: f"{_alone(engine, requests, turn)}, again",
}
