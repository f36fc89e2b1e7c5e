import os

import pytest
import torch

import samebits


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """One fresh cache for all workers and their subprocesses."""
    base = tmp_path_factory.getbasetemp()
    os.environ["SAMEBITS_CACHE"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "kernels")
    yield
    del os.environ["SAMEBITS_CACHE"]


@pytest.fixture(autouse=True)
def seeded():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def portable():
    with samebits.portable():
        yield
