"""Whole training runs, against the committed digests of numerics version 1."""

import json
import os
import platform
import shutil
import sys

import programs
import pytest
import torch
from bits import HERE, run_python

import samebits
from samebits.doctor import known_answers

sweep = pytest.mark.sweep
COMMITTED = json.loads((HERE / "numerics-1.json").read_text()) | known_answers.committed()
#: A new release of their library may compute otherwise, so these are only compared with themselves.
FROM_LIBRARIES = ["gcn", "gpt2", "llama"]


def digests(*names, threads="1", switches=(), **options):
    """For each thread count, the digest of each program. "ops" stands for every kernel."""
    runs = json.loads(run_python(HERE / "programs.py", "--threads", threads, *switches, *names, **options).stdout)
    expected = set(names) - {"ops"} | (set(known_answers.committed()) if "ops" in names else set())
    assert {count: set(found) for count, found in runs.items()} == dict.fromkeys(threads.split(","), expected)
    return list(runs.values())


def check_committed(runs):
    assert runs and all(runs)
    for found in runs:
        assert found == {name: COMMITTED[name] for name in found}


@pytest.mark.parametrize("runs", [[], [{}], [{"mlp": "0"}]])
def test_missing_or_other_digests_are_no_pass(runs):
    with pytest.raises(AssertionError):
        check_committed(runs)


def test_small_programs_and_every_kernel():
    check_committed(digests("ops", *programs.SMALL, threads="1,2,3,4"))


def test_without_the_vector_instructions_of_pytorch():
    check_committed(digests(*programs.SMALL, ATEN_CPU_CAPABILITY="default"))


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="there is nothing to switch off")
def test_stock_pytorch_fails_that():
    stock = "--stock", "--steps", "2"
    assert digests("mlp", switches=stock, ATEN_CPU_CAPABILITY="default") != digests("mlp", switches=stock)


@sweep
@pytest.mark.parametrize("vectors", ["baseline", "128", "256", "512"])
def test_the_code_for_other_vector_widths(vectors):
    check_committed(digests("ops", *programs.SMALL, threads="3", SAMEBITS_VECTORS=vectors))


@sweep
@pytest.mark.parametrize("name", ["gpt", "cnn"])
def test_the_benchmark_programs(name):
    check_committed(digests(name, threads="1,2,3,4") + digests(name, ATEN_CPU_CAPABILITY="default"))


@sweep
def test_models_from_libraries():
    first, *others = digests(*FROM_LIBRARIES, threads="1,2,3,4") + digests(
        *FROM_LIBRARIES, ATEN_CPU_CAPABILITY="default"
    )
    assert others == [first] * 4


@pytest.mark.skipif(
    platform.machine() != "x86_64" or os.geteuid() != 0 or not shutil.which("apt-get"), reason="needs root on Debian"
)
@pytest.mark.parametrize(
    ("cpu", "names"),
    [
        ("arm", ["mlp"]),
        *(pytest.param(cpu, ["ops", *programs.SMALL], marks=sweep) for cpu in ("nehalem", "haswell", "arm")),
    ],
)
def test_other_processors(cpu, names):
    options = {"PYTHON": sys.executable, "PYTHONPATH": str(HERE.parents[1] / "src")}
    check_committed(digests(*names, before=(HERE.parents[1] / "tools/on-cpu", cpu), **options))


@pytest.mark.parametrize(
    "name", [*programs.SMALL, "gcn", *(pytest.param(n, marks=sweep) for n in ("gpt", "cnn", "gpt2", "llama"))]
)
def test_the_losses_stay_close_to_stocks(name, monkeypatch):
    """From the same start, and without dropout, whose random numbers differ."""
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, *args, **kwargs: x)

    def losses(context):
        model, *data = programs.build(name)
        model.train(name.endswith("cnn"))
        with context:
            return programs.train(model, *data, 20)

    stock = losses(torch.enable_grad())
    assert losses(samebits.portable()) == pytest.approx(stock, rel=0.02 if name.endswith(("autocast", "cnn")) else 1e-4)
    assert stock[-1] < stock[0]
