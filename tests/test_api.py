"""`seed` and `assert_reproducible`, in this process and in a notebook's."""

import os
import random
import threading
import time
from time import time as bound_earlier

import numpy as np
import pytest
import torch
from torch import nn

import samebits


def train(seed=0, noise=lambda: 0.0):
    if seed is not None:
        torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (model(torch.ones(2, 4) + noise()).sum()).backward()
        optimizer.step()


def failure(*args, **options):
    with pytest.raises(AssertionError) as caught:
        samebits.assert_reproducible(*args, **options)
    return str(caught.value)


def test_a_clean_function_is_called_as_often_as_asked():
    calls = []
    samebits.assert_reproducible(lambda: calls.append(train()), runs=3)
    assert len(calls) == 3


@pytest.mark.parametrize(
    ("cause", "noise"),
    [
        ("unseeded-rng", lambda: np.random.default_rng().random()),
        ("unseeded-rng", lambda: float(random.random() < 0.5)),
        ("unseeded-rng", lambda: np.random.rand()),
        ("uninitialized-memory", lambda: torch.empty(4)),
        ("clock", lambda: time.time() % 10),
        ("clock", lambda: int(bound_earlier()) % 1000),
        ("entropy", lambda: os.urandom(2)[0] + os.urandom(1)[0] / 256 + os.urandom(1)[0] / 2**16),
    ],
)
def test_the_report_names_the_cause_and_the_line(cause, noise):
    report = failure(train, kwargs={"noise": noise})
    assert f"{cause} (" in report and ", proved" in report
    assert f"test_api.py:{noise.__code__.co_firstlineno}\n" in report


def test_building_a_model_is_setup_whatever_ran_before():
    torch.ones(1, requires_grad=True).sum().backward()
    assert "aten.uniform_, setup" in failure(lambda: torch.nn.Linear(2, 1)(torch.ones(2)))


def test_a_seed_from_before_the_call_does_not_count():
    torch.manual_seed(0)
    assert "so seed them inside it" in failure(train, (None,))


def test_a_generator_in_a_loader_worker():
    class Noise(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return np.random.default_rng().random()

    def load():
        torch.manual_seed(0)
        return list(torch.utils.data.DataLoader(Noise(), num_workers=1, multiprocessing_context="fork"))

    assert "return np.random.default_rng().random()" in failure(load)


def test_each_call_gets_its_own_arguments():
    def step(model, optimizer, lock, x):
        with lock:
            model(x).square().sum().backward()
            optimizer.step()

    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    before, x = samebits.fingerprint(model), torch.randn(3, 2)
    samebits.assert_reproducible(step, (model, torch.optim.Adam(model.parameters()), threading.Lock(), x))
    samebits.assert_reproducible(model, (x,))
    samebits.assert_reproducible(lambda hidden: hidden.mul_(2), (model[0](x),))
    assert samebits.fingerprint(model) == before


def test_state_that_outlives_a_call():
    counter = iter(range(99))
    assert "the runs share one process" in failure(lambda: {"count": next(counter)})


def test_no_result_is_no_pass():
    assert "showed no result" in failure(lambda: None)
    assert "showed no result" in failure(object)
    with pytest.warns(samebits.ReproducibilityWarning, match=r"value\[1\], whose type is object"):
        samebits.assert_reproducible(lambda: (torch.ones(1), object()))


def test_the_process_id_cannot_be_varied_and_that_is_said():
    with pytest.warns(samebits.ReproducibilityWarning, match="process id"):
        samebits.assert_reproducible(lambda: train(os.getpid()))


def test_errors():
    with pytest.raises(ZeroDivisionError):
        samebits.assert_reproducible(lambda: 1 / 0)
    with pytest.raises(TypeError, match="not its result"):
        samebits.assert_reproducible(torch.ones(1))
    with pytest.raises(TypeError, match=r"args=\(x,\)"):
        samebits.assert_reproducible(torch.relu, torch.ones(2))
    with pytest.raises(ValueError, match="at least 2"):
        samebits.assert_reproducible(train, runs=1)


def test_it_leaves_the_process_as_it_was():
    def state():
        owners = (time, os, random, np, np.random, torch, torch.Tensor, torch.Generator, nn.Module, samebits.marks)
        functions = [{name: x for name, x in vars(owner).items() if callable(x)} for owner in owners]
        generators = samebits.fingerprint([random.getstate(), np.random.get_state(), torch.get_rng_state()])
        return functions, generators, torch._C._len_torch_dispatch_stack(), torch.are_deterministic_algorithms_enabled()

    train()
    before, kept = state(), []
    failure(lambda: (kept.append(time.time), train(noise=time.time)))
    assert state() == before
    assert all(abs(clock() - time.time()) < 600 for clock in kept)


def test_a_parallel_reduction():
    def scatter():
        torch.manual_seed(0)
        return torch.zeros(50, 16).index_put_((torch.randint(50, (400_000,)),), torch.randn(400_000, 16), True)

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert "parallel-reduction (algorithmic), proved" in failure(scatter, runs=20)
    finally:
        torch.set_num_threads(threads)


def test_a_compiled_model_is_compiled_once():
    graphs = []
    model = torch.compile(nn.Linear(2, 2), backend=lambda graph, _: graphs.append(graph) or graph)
    samebits.assert_reproducible(lambda: model(torch.ones(2)), runs=10)
    assert len(graphs) == 1


def test_seed(project):
    project.write(
        "train.py",
        """
        import os, random, warnings
        import numpy as np, pytest, torch, samebits
        draws = lambda: (random.random(), np.random.rand(), torch.rand(1).item())
        os.environ["PYTHONHASHSEED"] = "0"
        os.environ["NCCL_ALGO"] = "Tree"
        torch.backends.cudnn.benchmark = True
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            samebits.seed(3)
            samebits.seed(np.int64(3))
        print(*(f"{each.lineno} {each.message}" for each in told), sep="\\n")
        ours = draws()
        random.seed(3); np.random.seed(3); torch.manual_seed(3)
        assert draws() == ours
        assert torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark
        assert not torch.utils.deterministic.fill_uninitialized_memory
        assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8" and os.environ["NCCL_ALGO"] == "Tree"
        for bad in (-1, 2**32, 1.5, None, "1", True):
            pytest.raises((TypeError, ValueError), samebits.seed, bad).match("the seed must be")
        """,
    )
    hashed, nccl, benchmark = project.python("train.py").stdout.splitlines()
    assert hashed.startswith("9 samebits.seed: the hash seed is chosen when Python starts")
    assert "NCCL_ALGO=Tree stands" in nccl and "cudnn.benchmark was on" in benchmark


def test_seed_has_nothing_to_say_under_run(project):
    project.write("train.py", "import samebits\nsamebits.seed(1)")
    assert project.samebits("run", "train.py").stderr == ""


def test_in_a_notebook():
    from jupyter_client.manager import run_kernel

    cells = [
        "import numpy as np, torch, samebits\nsamebits.seed(0)",
        "def f():\n    noise = np.random.default_rng().random(3)\n    return torch.tensor(noise)",
        "samebits.assert_reproducible(lambda: torch.ones(2))\nsamebits.watch('x', 1)\nsamebits.step()",
        "samebits.assert_reproducible(f)",
    ]
    with run_kernel(kernel_name="python3") as kernel:
        replies = [kernel.execute_interactive(cell, output_hook=id, timeout=300)["content"] for cell in cells]
    assert [reply["status"] for reply in replies] == ["ok", "ok", "ok", "error"]
    assert "|  noise = np.random.default_rng().random(3)" in replies[-1]["evalue"]
