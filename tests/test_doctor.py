"""Each experiment detects a planted difference, and reports none where there is none."""

import dataclasses
import functools
import itertools
import json
import math
import os
import random
import signal

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import samebits
from samebits.cli import main
from samebits.doctor import (
    cudnn,
    deps,
    dqn,
    fp,
    gnn,
    hardware,
    known_answers,
    measures,
    reductions,
    results,
    rl,
    training,
)
from samebits.doctor.results import NO_DIFFERENCE, Result
from samebits.doctor.strategies import STRATEGIES
from samebits.recording import generators
from samebits.runtime.processors import cores, using_threads

sweep = pytest.mark.sweep


@pytest.fixture(autouse=True)
def leaving_no_trace():
    with generators.restored(), using_threads(2):
        yield


def run_with(experiment, **planted):
    """Its result, with other values for some of its module's names."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in planted.items():
            patch.setattr(experiment, name, value)
        return experiment.run()


def rows(result, key):
    return next(table.rows for table in result.tables if table.key == key)


def assert_none_found(result):
    assert result.stock_differs is False and result.stock.startswith(NO_DIFFERENCE) and result.cure_holds


def test_measures():
    a, b = torch.tensor([2.0, -4.0, 0.0, 1.0]), torch.tensor([3.0, -4.0, -0.0, 1.0])
    assert (measures.v_s(-3, 4), measures.v_ermv(a, b), measures.v_c(a, b)) == (0.25, 0.5 / 3, 0.5)
    chance = np.random.default_rng(0)
    gaussian = chance.normal(size=300).round(1).tolist()
    assert measures.gaussian_p(gaussian) > 0.01 > measures.gaussian_p(chance.exponential(size=300).tolist())
    assert measures.gaussian_p([0.0, 1.0] * 50) is None
    assert sum(count for _, count in measures.histogram(gaussian)["runs"][::2]) == 300


def test_deps(monkeypatch):
    monkeypatch.setattr(deps, "_loose_under_run", list)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setitem(deps._OPTIONAL, "no-such-package", "nothing")
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    assert_none_found(clean := deps.run())
    assert rows(clean, "packages")[-1] == {
        "package": "no-such-package",
        "version": None,
        "advice": "install it for nothing",
    }
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setenv("OMP_DYNAMIC", "true")
    loose = [row["item"] for row in rows(deps.run(), "conditions") if row["advice"].startswith("LOOSE")]
    assert loose == ["switch/cudnn.benchmark", "variable/OMP_DYNAMIC"]
    monkeypatch.setattr(deps, "_loose_under_run", lambda: ["switch/deterministic algorithms"])
    assert deps.run().cure_holds is False


def test_fp(monkeypatch):
    assert_none_found(run_with(fp, _terms=lambda _: torch.tensor([1.0, 2.0, 0.0, 4.0] * 8)))
    terms = torch.tensor([2.0**15, -(2.0**15), 2.0**-14] * 40)
    found = run_with(fp, _terms=lambda _: terms)
    varying = {row["dtype"] for row in rows(found, "stock") if row["results"] > 1}
    assert found.stock_differs and found.cure_holds and "float32" in varying and "float64" not in varying
    monkeypatch.setattr(samebits.exact, "sum", lambda x: x.new_zeros(()))  # Perfectly reproducible.
    assert run_with(fp, _terms=lambda _: terms).cure_holds is False


@pytest.mark.parametrize("count", [1, 255, 257, 5000])
def test_every_strategy_sums(count):
    terms = torch.arange(1.0, count + 1) % 97
    assert [strategy(terms).item() for strategy in STRATEGIES.values()] == [math.fsum(terms.tolist())] * 6


def test_the_ordered_strategies_do_not_depend_on_threads_and_the_others_add_otherwise():
    terms = torch.rand(50_000, generator=torch.Generator().manual_seed(0))
    sums = [results.on_each_thread_count(functools.partial(each, terms)) for each in STRATEGIES.values()]
    assert [results.distinct(each) for each in sums[2:]] == [1] * 4
    assert sums[0][0] == sums[5][0] == terms.numpy().cumsum()[-1] != sums[1][0] == sums[2][0] == sums[3][0]


def test_reductions(monkeypatch):
    monkeypatch.setattr(reductions, "_TERMS", 1000)
    monkeypatch.setattr("samebits.doctor.strategies.STRATEGIES", {})
    assert_none_found(
        steady := run_with(reductions, _stock_strategies=lambda: {"steady": STRATEGIES["an ordered loop"]})
    )
    assert [rows(steady, "strategies")[0][key] for key in ("max_vs", "vermv", "vc", "gaussian")] == [0, 0, 0, None]
    chance = random.Random(0)
    noises = {"gaussian": lambda: chance.gauss(0, 1), "skewed": lambda: chance.expovariate(1)}
    noisy = {name: lambda x, f=f: x.sum() + f() / 100 for name, f in noises.items()}
    found = run_with(reductions, _stock_strategies=lambda: noisy)
    assert found.stock.startswith("of 2 inexact ways, 2 vary") and len(found.plots) == 2
    assert [(row["gaussian"], row["vc"] > 0.9) for row in rows(found, "strategies")[:2]] == [
        (True, True),
        (False, True),
    ]


def test_cudnn():
    def exact(x, weight):
        return x[:, :32] * 2 + Untouched.apply(weight)

    class Untouched(torch.autograd.Function):
        forward = staticmethod(lambda ctx, weight: torch.zeros(()))
        backward = staticmethod(lambda ctx, gradient: torch.ones(32, 48, 3, 3))

    assert_none_found(clean := run_with(cudnn, _convolve=exact))
    assert torch.cuda.is_available() or "no CUDA device" in clean.skipped[0]
    found = run_with(cudnn, _convolve=lambda x, weight: exact(x, weight) + (len(x) == 4))
    assert found.stock == "bits change with batch 4" and found.cure_holds is False


@sweep
def test_the_fresh_processes_of_a_gpus_part_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    in_fresh_processes = cudnn._in_fresh_processes
    found = run_with(cudnn, _in_fresh_processes=lambda mode, _: in_fresh_processes(mode, "cpu"))
    assert [row["shapes_that_differ"] for row in rows(found, "cuda")] == [0, 0, 0] and found.cure_holds


def test_gnn():
    def by_edge_counts(x, source, target):
        return x * target.bincount()[:, None]

    assert_none_found(run_with(gnn, METHODS={"steady": by_edge_counts}))
    calls = itertools.count(1)
    found = run_with(gnn, METHODS={"drifting": lambda *given: by_edge_counts(*given) + next(calls)})
    assert [(row["forward"], row["backward"]) for row in rows(found, "stock")] == [(10, 1), (4, 1), (4, 1)]
    assert found.cure_holds is False
    real = gnn.run()
    assert "edge order" in real.stock and real.cure_holds


def test_exact_message_passing_is_right():
    x, edges = torch.randn(5, 2, dtype=torch.float64, requires_grad=True), torch.randint(5, (2, 30))
    torch.testing.assert_close(gnn._ExactPassing.apply(x, *edges), gnn.METHODS["x[source], index_put"](x, *edges))
    assert torch.autograd.gradcheck(gnn._ExactPassing.apply, (x, *edges))


class Scaled(nn.Module):
    """So small that PyTorch gives it one thread, whatever the count."""

    def __init__(self, factor):
        super().__init__()
        self.scale, self.factor = nn.Parameter(torch.ones(10)), factor

    def forward(self, images):
        return images.flatten(1)[:, :10] * self.scale * self.factor()


@sweep
def test_training():
    assert_none_found(clean := run_with(training, _cnn=lambda: Scaled(lambda: 1), _STEPS=5))
    assert [row["first_differing_step"] for row in rows(clean, "pairs")][1:] == [None, None]
    found = run_with(training, _cnn=lambda: Scaled(torch.get_num_threads), _STEPS=5)
    assert found.stock_differs and found.cure_holds is False and rows(found, "pairs")[1]["weight_distance"] > 0
    real = run_with(training, _STEPS=60)
    assert all(row["accuracy_of_one"] > 0.3 for row in rows(real, "pairs"))  # A dead network would agree with itself.
    assert real.cure_holds and rows(real, "pairs")[0]["weight_distance"] > 0 and len(real.plots) == 3


def test_rl(monkeypatch):
    def run(train):
        monkeypatch.setattr(dqn, "train", train)
        return rl.run()

    assert_none_found(run(lambda seeds, steps: dqn.Outcome([(0, 9)], "same")))
    found = run(lambda seeds, steps: dqn.Outcome([(0, seeds.environment)], str(seeds.environment)))
    assert found.stock == "1 of 5 sources change the weights; environment alone spreads returns by 3"
    calls = itertools.count()
    assert run(lambda seeds, steps: dqn.Outcome([(0, 9)], str(next(calls)))).cure_holds is False


def test_each_seed_of_the_dqn_reaches_its_weights():
    seeds = [dqn.Seeds(), *(dqn.Seeds(**{field.name: 1}) for field in dataclasses.fields(dqn.Seeds))]
    first, *others = (dqn.train(each, 230) for each in seeds)
    assert dqn.train(seeds[0], 230) == first and len({first.weights, *(each.weights for each in others)}) == 6


@pytest.mark.skipif(len(cores()) < 2, reason="there is one core")
@sweep
def test_hardware(monkeypatch):
    allowed, stock = cores(), torch.Tensor.softmax

    def faulty(x, dim):
        y = stock(x, dim)
        if x.dim() > 1:  # Not the one inside the group of samplers.
            y.view(torch.uint8)[0, 0] ^= cores() == allowed[-1:]
        return y

    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "softmax", faulty)
        found = hardware.run()
    assert found.cured == f"FAILED: core {allowed[-1]} computes wrongly" and cores() == allowed
    assert [row["wrong"] for row in rows(found, "cores")] == [0] * len(allowed) + [4]
    assert hardware.run().cure_holds
    monkeypatch.setattr(known_answers, "computed", dict)
    assert "every core" in hardware.run().cured


@pytest.mark.parametrize(
    ("outcome", "status"),
    [(Result(stock_differs=True, cure_holds=True), 0), (Result(), 0), (Result(cure_holds=False), 1), (None, 2)],
)
def test_the_exit_status(monkeypatch, outcome, status):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(fp, "run", lambda: outcome or 1 / 0)
    done = CliRunner().invoke(main, ["doctor", "--fp", "--json"])
    [(name, found)] = json.loads(done.stdout)["experiments"].items()
    assert (done.exit_code, name, bool(found["error"])) == (status, "fp", status == 2)


def test_without_the_optional_packages(monkeypatch):
    for module in (results, rl):
        monkeypatch.setattr(module, "is_installed", lambda name: False)
    for result in (fp.run(), rl.run(), hardware.run(), reductions.run(), gnn.run()):
        assert result.cure_holds is None and "pip install" in result.skipped[0]


def test_the_command_and_its_page(project):
    done = project.samebits("doctor", "--check-deps", "--gnn", "--reductions", "--html", "page.html")
    assert done.returncode == 0 and "run pins them all" in done.stdout and "3 of 3: gnn" in done.stderr
    page = (project.folder / "page.html").read_text()
    assert all(name in page and name in done.stdout for name in STRATEGIES) and os.listdir(project.folder) == [
        "page.html"
    ]


def test_all_of_it(project):
    done = project.samebits("doctor", "--json", "--html", "page.html")
    experiments = json.loads(done.stdout)["experiments"]
    assert done.returncode == 0 and len(experiments) == 8 and all(each["cure_holds"] for each in experiments.values())
    assert (project.folder / "page.html").read_text().count("<svg") >= 8
