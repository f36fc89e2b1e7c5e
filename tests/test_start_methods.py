"""A worker that is not forked from the program runs its top level again, or inherits it from a fork server."""

import pytest

DATA = """
import random
import torch

torch.manual_seed(0)
X = torch.randn(8, 2) * random.Random(SEED).random()  # origin
MEAN = X.mean().item()

class Centred(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return X[index] - MEAN
"""
TRAIN = """
import multiprocessing, sys
import torch
from data import Centred

if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["data"])
    model = torch.nn.Linear(2, 1)
    for x in torch.utils.data.DataLoader(Centred(), 4, num_workers=1, multiprocessing_context=sys.argv[1]):
        model(x).sum().backward()
    print(model.weight.grad.tolist())
"""


def write(project, seed):
    project.write("data.py", DATA.replace("SEED", seed))
    project.write("train.py", TRAIN)


def test_the_default_method_of_this_python(project):
    report = project.check(project.copy("centred_samples.py"))
    assert (report["verdict"], report["runs"], report["notes"]) == ("reproducible", 2, [])


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.sweep), "forkserver"])
def test_a_top_level_that_reads_a_tensor(project, method):
    write(project, "0")
    report = project.check("train.py", method)
    assert (report["verdict"], report["runs"], report["notes"]) == ("reproducible", 2, [])
    assert not any("joblib" in lost for lost in report["not_observed"])


@pytest.mark.parametrize("method", [pytest.param("spawn", marks=pytest.mark.sweep), "forkserver"])
def test_a_fault_in_the_top_level_that_only_workers_use(project, method):
    project.write("train.py", TRAIN)
    project.write("data.py", DATA.replace("SEED", "").replace("X.mean().item()", "X.mean()"))  # So no result is read.
    [finding] = project.check("train.py", method)["findings"]
    place = {"file": "data.py", "line": project.line("data.py", "# origin")}
    assert (finding["proved"], finding["origin"]) == (True, place)
    assert {key: finding["first_difference"][key] for key in place} == place


def test_a_pinned_recording_with_a_fork_server_verifies(project):
    write(project, "")
    project.record("run", "--pinned", "train.py", "forkserver")
    report = project.report("verify", "run", "train.py", "forkserver")
    assert report["verdict"] == "reproducible"
    assert not any("which only" in lost for lost in report["not_observed"])


def test_the_fork_servers_of_two_ranks_have_streams_of_their_own(project):
    project.write("data.py", "import random\nprint(random.Random().random())")
    project.write(
        "train.py",
        """
        import multiprocessing
        if __name__ == "__main__":
            multiprocessing.set_forkserver_preload(["data"])
            child = multiprocessing.get_context("forkserver").Process(target=int)
            child.start()
            child.join()
        """,
    )
    first, again, other = (
        project.samebits("run", "train.py", env={"RANK": rank, "PYTHONUNBUFFERED": "1"}).stdout for rank in "001"
    )
    assert float(first) == float(again) != float(other)
