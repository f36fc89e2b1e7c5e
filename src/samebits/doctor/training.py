"""How the smallest difference grows: runs of a small CNN that start one ULP apart, or differ in thread count."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from samebits.doctor.results import Plot, Result, Row, distinct
from samebits.kernels.context import portable
from samebits.runtime.processors import using_threads

_STEPS, _BATCH, _SAMPLES, _HELD_OUT, _CLASSES = 600, 64, 8192, 200, 10
_ULP, _THREADS, _CURED = "one ULP", "1 and 2 threads", "1 and 2 threads, portable"


@dataclass
class _Run:
    """One row for each step."""

    weights: Tensor
    losses: list[float]
    predictions: Tensor
    #: On the held-out images, at the end.
    accuracy: float


def _cnn() -> nn.Module:
    layers = [nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, _CLASSES))


def run() -> Result:
    """Train each pair of runs."""
    result, usual = Result(), _train(1)
    pairs = {_ULP: (usual, _train(1, nudged=True)), _THREADS: (usual, _train(2))}
    if result.can_cure():
        pairs[_CURED] = _train(1, cured=True), _train(2, cured=True)
    distances = {name: (a.weights - b.weights).norm(dim=1) / a.weights.norm(dim=1) for name, (a, b) in pairs.items()}
    shares = {name: (a.predictions != b.predictions).double().mean(1) for name, (a, b) in pairs.items()}
    rows: dict[str, Row] = {
        name: {
            "runs": name,
            "first_differing_step": next(
                (at for at in range(_STEPS) if distinct([a.weights[at], b.weights[at]]) > 1), None
            ),
            "weight_distance": float(distances[name][-1]),
            "accuracy_of_one": a.accuracy,
            "accuracy_of_the_other": b.accuracy,
            "loss_gap": abs(a.losses[-1] - b.losses[-1]),
            "predictions_that_disagree": float(shares[name][-1]),
        }
        for name, (a, b) in pairs.items()
    }
    result.add_table("pairs", f"Two runs of a small CNN, after {_STEPS} steps", list(rows.values()))
    losses = {"1 thread": usual.losses, _ULP: pairs[_ULP][1].losses, "2 threads": pairs[_THREADS][1].losses}
    result.plots = [
        Plot("The relative distance between the weights", "step", _by_step(distances), is_logarithmic=True),
        Plot("The share of predictions that disagree", "step", _by_step(shares)),
        Plot("The loss", "step", {name: list(enumerate(values)) for name, values in losses.items()}),
    ]
    threads, ulp = (f"{rows[name]['predictions_that_disagree']:.1%}" for name in (_THREADS, _ULP))
    differs = rows[_THREADS]["first_differing_step"] is not None
    result.found(
        differs, f"threads change the weights, and {threads} of predictions", "fix the thread count, or use portable()"
    )
    result.stock += f"; one ULP changes {ulp}"
    if not differs:
        result.stock += " of predictions"
    if _CURED in rows:
        result.cure(rows[_CURED]["first_differing_step"] is None, "the same weights at every step")
    return result


def _by_step(series: dict[str, Tensor]) -> dict[str, list[tuple[float, float]]]:
    return {name: list(enumerate(values.tolist())) for name, values in series.items()}


def _train(threads: int, *, nudged: bool = False, cured: bool = False) -> _Run:
    with using_threads(1):
        torch.default_generator.manual_seed(0)
        model, labels = _cnn(), torch.randint(_CLASSES, (_SAMPLES + _HELD_OUT,))
        images = torch.randn(_CLASSES, 3, 8, 8)[labels] * 0.3 + torch.randn(len(labels), 3, 8, 8)
    if nudged:
        first = next(model.parameters()).detach()
        first.copy_(first.nextafter(torch.tensor(math.inf)))
    optimizer, history = torch.optim.Adam(model.parameters(), lr=0.01), []
    with using_threads(threads), portable() if cured else contextlib.nullcontext():
        for _ in range(_STEPS):
            rows = torch.randint(_SAMPLES, (_BATCH,))
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model.train()(images[rows]), labels[rows])).backward()
            optimizer.step()
            with torch.no_grad():
                predictions = model.eval()(images[_SAMPLES:]).argmax(1)
                history.append((nn.utils.parameters_to_vector(model.parameters()).double(), loss.item(), predictions))
    weights, losses, predicted = zip(*history, strict=True)
    accuracy = float((predicted[-1] == labels[_SAMPLES:]).double().mean())
    return _Run(torch.stack(weights), list(losses), torch.stack(predicted), accuracy)
