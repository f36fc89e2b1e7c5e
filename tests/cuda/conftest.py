"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter, on CPU tensors.

The interpreter is chosen before anything is imported, so they need a pytest of their own.
"""

import os
import sys
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "kernels"))
sys.path.insert(0, str(Path(__file__).with_name("startup")))
pytest.register_assert_rewrite("both")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    pytest.importorskip("triton")
    import chained_dot
    import simulation

    chained_dot.install()
    simulation.install()

#: The most important tests, which must have run when the time of `make gpu` is up.
FIRST = (
    "test_end_to_end.py",
    "test_a_training_step",
    "test_a_compiled_graph",
    "left_padding",
    "does_not_depend_on_its_batch",
    "test_self_check.py",
    "test_observing.py",
    "test_digests.py",
    "test_deterministic.py",
    "test_the_bits_are_the_cpus",
)


def pytest_addoption(parser):
    parser.addoption("--share", default="0/1", help="as I/N: run every Nth test, from the Ith")


def pytest_collection_modifyitems(config, items):
    first, count = map(int, config.getoption("share").split("/"))
    items.sort(key=lambda item: next((at for at, name in enumerate(FIRST) if name in item.nodeid), len(FIRST)))
    items[:] = items[first::count]


@pytest.fixture(autouse=True)
def seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def launches(monkeypatch):
    """The Triton kernels that have been launched."""
    from samebits import devices

    found, launch = [], devices.launch
    monkeypatch.setattr(devices, "launch", lambda *args, **kwargs: (found.append(args[0]), launch(*args, **kwargs)))
    return found


@pytest.fixture
def simulated(project):
    """Without a GPU, the programs that the test starts take the paths of CUDA too."""
    if not torch.cuda.is_available():
        folders = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")
        project.environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
