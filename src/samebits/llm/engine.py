"""The steps that an inference server is made of, on a Hugging Face model: prefill, decode, and regroup the caches."""

from __future__ import annotations

import inspect
import math
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from samebits.errors import SamebitsError
from samebits.llm.responses import Response, Token
from samebits.llm.sampler import noisy
from samebits.recording.digest import digest_tensor

#: The keys and values of each layer, by row, head, position and feature.
Past = list[tuple[torch.Tensor, torch.Tensor]]


@dataclass(eq=False)
class Request:
    prompt: list[int]
    seed: int
    most_tokens: int
    tokens: list[Token] = field(default_factory=list)
    is_done: bool = False
    #: Its own row of the cache, without padding, while it is in no batch.
    past: Past = field(default_factory=list)


class Engine:
    def __init__(self, model: Any, tokenizer: Any, temperature: float) -> None:
        self._model, self._tokenizer, self._temperature = model, tokenizer, temperature
        self._takes = inspect.signature(model.forward).parameters
        ends = model.generation_config.eos_token_id
        self._ends = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}

    def logits(self, tokens: torch.Tensor, mask: torch.Tensor, cache: Any) -> torch.Tensor:
        """Those of each row's last token."""
        options = {"logits_to_keep": 1, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]}
        options = {name: value for name, value in options.items() if name in self._takes}
        options["cache" if "cache" in self._takes else "past_key_values"] = cache
        found: torch.Tensor = self._model(input_ids=tokens, attention_mask=mask, use_cache=True, **options).logits
        if cache.get_seq_length() != mask.shape[1]:
            raise SamebitsError(f"{type(self._model).__name__} keeps no cache of keys and values, which this needs")
        return found[:, -1]

    def choose(self, request: Request, logits: torch.Tensor) -> None:
        """Add the request's next token."""
        scores = noisy(logits, request.seed, len(request.tokens), self._temperature)
        token, (best, second) = int(scores.argmax()), scores.topk(2).values.tolist()
        if not math.isfinite(best):
            advice = "; they may have overflowed, so try another --dtype" if self._model.dtype == torch.float16 else ""
            raise SamebitsError(f"the model's logits are {best}, so agreement would mean nothing{advice}")
        digest = digest_tensor(logits)
        request.tokens.append(Token(token, self._tokenizer.decode([token]), digest[1] if digest else "", best - second))
        request.is_done = token in self._ends or len(request.tokens) >= request.most_tokens

    def response(self, request: Request) -> Response:
        """The request's tokens, and their text."""
        text = self._tokenizer.decode([token.id for token in request.tokens], skip_special_tokens=True)
        return Response(text, tuple(request.tokens))


class Batch:
    """Requests that share one cache, padded on the left."""

    def __init__(self, engine: Engine, requests: list[Request]) -> None:
        self._engine, self.requests = engine, requests
        lengths = [request.past[0][0].shape[2] if request.past else 0 for request in requests]
        self._mask = _left_padded([[1] * length for length in lengths])
        self._cache: Any = transformers.DynamicCache()
        for layer, rows in enumerate(zip(*(request.past for request in requests), strict=True)):
            keys, values = (
                torch.cat([F.pad(row, (0, 0, max(lengths) - row.shape[2], 0)) for row in side])
                for side in zip(*rows, strict=True)
            )
            self._cache.update(keys, values, layer)
        for request in requests:
            request.past = []

    def prefill(self, *, pads: int = 0, chunk: int | None = None) -> Batch:
        """Read what the cache lacks of the prompts, and choose each request's first token."""
        rows = [request.prompt[self._mask.shape[1] :] for request in self.requests]
        tokens, mask = (F.pad(_left_padded(each), (pads, 0)) for each in (rows, [[1] * len(row) for row in rows]))
        size = chunk or tokens.shape[1]
        for piece, piece_mask in zip(tokens.split(size, 1), mask.split(size, 1), strict=True):
            logits = self._feed(piece, piece_mask)
        self._choose(logits)
        return self

    def step(self) -> None:
        """A request that is done keeps its row, as in a static batch."""
        tokens = torch.tensor([[request.tokens[-1].id] for request in self.requests])
        self._choose(self._feed(tokens, torch.ones_like(tokens)))

    def finish(self) -> None:
        """Step until every request is done."""
        while not all(request.is_done for request in self.requests):
            self.step()

    def dissolve(self) -> list[Request]:
        """Hand each request its row of the cache."""
        for row, (request, length) in enumerate(zip(self.requests, self._mask.sum(1).tolist(), strict=True)):
            at = slice(row, row + 1), slice(None), slice(-length, None)
            request.past = [(layer.keys[at], layer.values[at]) for layer in self._cache.layers]
        return self.requests

    def _feed(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        self._mask = torch.cat([self._mask, mask], 1)
        return self._engine.logits(tokens, self._mask, self._cache)

    def _choose(self, logits: torch.Tensor) -> None:
        for request, row in zip(self.requests, logits, strict=True):
            if not request.is_done:
                self._engine.choose(request, row)


def _left_padded(rows: list[list[int]]) -> torch.Tensor:
    width = max(map(len, rows))
    return torch.tensor([[0] * (width - len(row)) + row for row in rows], dtype=torch.int64)
