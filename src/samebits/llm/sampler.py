"""`samebits.Sampler`.

It adds Gumbel noise to the scaled logits and takes the greatest, which draws from their softmax. The noise depends only
on the request's seed and on how many tokens it has, so a tiny change in the logits matters as rarely as in greedy
decoding. A seed's noise must never change between releases.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable

import torch

from samebits.training import streams


class Sampler:
    """A logits processor for `generate` that gives each row of the batch a random stream of its own.

    `seeds` has one for each row. The global generators play no part, and nor do the other rows.
    """

    def __init__(
        self, seeds: Iterable[int], *, temperature: float = 1.0, top_k: int | None = None, top_p: float = 1.0
    ) -> None:
        if not isinstance(seeds, Iterable):
            raise TypeError(f"seeds must have one seed for each row of the batch, such as [{seeds!r}]")
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, but is {temperature}")
        if not 0 < top_p <= 1 or (top_k is not None and operator.index(top_k) < 1):
            raise ValueError(
                f"top_p must be above 0 and at most 1, and top_k at least 1, but they are {top_p}, {top_k}"
            )
        self._seeds = list(map(operator.index, seeds))
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._expected: torch.Tensor | None = None
        self._position = 0

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Rules out every token but the one drawn, so that it works with and without `do_sample`."""
        if len(scores) != len(self._seeds):
            raise ValueError(f"the sampler has {len(self._seeds)} seeds, but the batch has {len(scores)} rows")
        goes_on = self._expected is not None and torch.equal(input_ids[:, :-1], self._expected)
        self._expected, self._position = input_ids.clone(), self._position + 1 if goes_on else 0
        pairs = zip(scores, self._seeds, strict=True)
        options = self._temperature, self._top_k, self._top_p
        tokens = [[int(noisy(row, seed, self._position, *options).argmax())] for row, seed in pairs]
        return torch.full_like(scores, -math.inf).scatter_(1, torch.tensor(tokens, device=scores.device), 0.0)


def noisy(
    logits: torch.Tensor, seed: int, position: int, temperature: float, top_k: int | None = None, top_p: float = 1.0
) -> torch.Tensor:
    """The scores of one row, of which the greatest wins. They are in the units of the logits."""
    scores = logits.detach().to("cpu", torch.float64)
    if not temperature:
        return scores
    if top_k is not None and top_k < len(scores):
        scores = scores.where(scores >= scores.topk(top_k).values[-1], -math.inf)
    if top_p < 1:
        ordered = scores.sort(descending=True).values
        kept = int(((ordered / temperature).softmax(0).cumsum(0) < top_p).sum())
        scores = scores.where(scores >= ordered[min(kept, len(ordered) - 1)], -math.inf)
    stream = torch.Generator().manual_seed(int.from_bytes(streams.words(("token", seed, position), 8), "little"))
    uniform = torch.rand(len(scores), generator=stream, dtype=torch.float64, device="cpu")
    return scores - uniform.log_().neg_().log_().mul_(temperature)
