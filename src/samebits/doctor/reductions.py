"""The ways to sum on several threads side by side: their variability, their error and their time."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from samebits.doctor import measures
from samebits.doctor.results import Plot, Result, Row, distinct, on_each_thread_count
from samebits.runtime.processors import using_threads

Strategy = Callable[[Tensor], Tensor]

_EXACT = "samebits.exact.sum"
_SUMS, _TERMS, _SIGNIFICANCE = 4, 1 << 17, 0.01
#: Threads that share a core hand over slowly, so a strategy's runs end early if they take longer than this.
_RUNS, _LEAST_RUNS, _SECONDS = 300, 20, 3.0


def _stock_strategies() -> dict[str, Strategy]:
    ones = torch.ones(_TERMS, 1)
    return {"a matmul with ones": lambda x: (x[None] @ ones)[0, 0], "torch.sum": torch.sum}


def run() -> Result:
    """Repeat each way of summing."""
    result, terms = Result(), torch.rand(_SUMS, _TERMS, generator=torch.Generator().manual_seed(0))
    chosen = _stock_strategies()
    if result.can_cure():
        from samebits.doctor.strategies import STRATEGIES
        from samebits.exact import sum as exact_sum
        from samebits.kernels.cpu.launch import threads

        chosen = STRATEGIES | chosen | {_EXACT: exact_sum}
        with using_threads(2):
            if threads() == 1:
                result.skipped.append("races: before PyTorch 2.10, our kernels have one thread")
    with using_threads(count := max(2, torch.get_num_threads())):
        rows = {name: _measure(name, strategy, terms, result) for name, strategy in chosen.items()}
    title = f"{_SUMS} sums of {_TERMS:,} float32 on {count} threads, each run against the first"
    result.add_table("strategies", title, list(rows.values()))
    exact = rows.pop(_EXACT, None)
    racing, split = (sum(row[key] > 1 for row in rows.values()) for key in ("results", "results_by_threads"))
    words = f"of {len(rows)} inexact ways, {racing} vary between runs and {split} between thread counts"
    result.found(bool(racing or split), words, "add blocks of a fixed size in a fixed order")
    if exact:
        holds = exact["results"] == exact["results_by_threads"] == 1 and exact["error_ulp"] <= 0.5
        result.cure(holds, "1 result, correctly rounded")
    return result


def _measure(name: str, strategy: Strategy, terms: Tensor, result: Result) -> Row:
    def sums() -> Tensor:
        return torch.stack([strategy(row) for row in terms])

    first, runs, seconds = sums(), list[Tensor](), list[float]()
    while len(runs) < _LEAST_RUNS or (len(runs) + 1 < _RUNS and sum(seconds) < _SECONDS):
        started = time.perf_counter()
        runs.append(sums())
        seconds.append(time.perf_counter() - started)
    samples = [[measures.v_s(float(each[at]), float(first[at])) for each in runs] for at in range(len(terms))]
    sample = max(samples, key=lambda each: len(set(each)))
    p = measures.gaussian_p(sample)
    if len(set(sample)) > 1:
        result.plots.append(Plot(f"The distribution of Vs: {name}", "Vs", measures.histogram(sample)))
    exact = torch.tensor([math.fsum(row) for row in terms.tolist()], dtype=torch.float64)
    ulp = torch.finfo(torch.float32).eps * 2.0 ** exact.log2().floor()
    return {
        "strategy": name,
        "runs": len(runs) + 1,
        "results": distinct([first, *runs]),
        "results_by_threads": distinct(on_each_thread_count(sums)),
        "max_vs": max(abs(value) for each in samples for value in each),
        "vermv": statistics.fmean(measures.v_ermv(first, each) for each in runs),
        "vc": statistics.fmean(measures.v_c(first, each) for each in runs),
        "error_ulp": float(((torch.stack(runs) - exact).abs() / ulp).max()),
        "microseconds": statistics.median(seconds) * 1e6 / len(terms),
        "gaussian": None if p is None else p > _SIGNIFICANCE,
        "p": p,
    }
