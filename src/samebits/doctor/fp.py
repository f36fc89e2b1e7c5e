"""Addition is not associative: one sum over orders, chunkings, thread counts and precisions."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from samebits.doctor.results import Result, Row, distinct, listed, on_each_thread_count

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_COUNT, _ORDERS, _CHUNKS = 1 << 17, 12, (64, 100, 256, 1000, 4096, 30000)


def _terms(chance: torch.Generator) -> Tensor:
    return torch.randn(_COUNT, dtype=torch.float64, generator=chance)


def run() -> Result:
    """Sum the same numbers in each way."""
    chance, result = torch.Generator().manual_seed(0), Result()
    terms = _terms(chance)
    orders = [torch.randperm(len(terms), generator=chance) for _ in range(_ORDERS)]
    rows = [row for dtype in DTYPES for row in _rows(terms.to(dtype), orders, torch.sum)]
    result.add_table("stock", f"torch.sum of the same {len(terms):,} numbers", rows)
    varying = [row for row in rows if row["results"] > 1]
    words = f"up to {max(row['results'] for row in rows)} results, by {listed(row['varied'] for row in varying)}"
    result.found(bool(varying), words, "keep one order, or use samebits.exact.sum")
    if result.can_cure():
        from samebits.exact import sum as exact_sum

        # The sums of chunks are rounded, whoever adds them, so the cure for chunking is to sum the whole.
        rows = [row for dtype in DTYPES for row in _rows(terms.to(dtype), orders, exact_sum, chunks=False)]
        result.add_table("samebits", "samebits.exact.sum", rows)
        result.cure(all(row["results"] == 1 and row["error_ulp"] <= 0.5 for row in rows), "1 result, correctly rounded")
    return result


def _rows(x: Tensor, orders: list[Tensor], total: Callable[[Tensor], Tensor], *, chunks: bool = True) -> list[Row]:
    exact = math.fsum(x.tolist())
    ulp = torch.finfo(x.dtype).eps * 2.0 ** (math.frexp(exact)[1] - 1)
    sums = {"order": [total(x[order]) for order in orders], "threads": on_each_thread_count(lambda: total(x))}
    if chunks:
        sums["chunking"] = [total(torch.stack([total(chunk) for chunk in x.split(size)])) for size in _CHUNKS]
    return [
        {
            "dtype": str(x.dtype).removeprefix("torch."),
            "varied": varied,
            "tries": len(found),
            "results": distinct(found),
            "spread_ulp": (float(max(found)) - float(min(found))) / ulp,
            "error_ulp": max(abs(float(each) - exact) for each in found) / ulp,
            "exact": exact,
        }
        for varied, found in sums.items()
    ]
