"""The probe prints nothing of its own, however a process ends, and even if its working folder is gone."""

import subprocess
import sys

import pytest

from samebits.plan import Pins

WORK = """
import os, sys, time
import torch

class Late:
    def __del__(self, clock=time.time, labels={"a", "b"}):
        clock(), [label for label in labels]

def work():
    model, other = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)
    (model(torch.ones(2)) + other(torch.ones(2))).sum().backward()
    # These go even later than the program's globals, when the interpreter takes the other modules apart.
    sys.kept = os.kept = torch.kept = other, torch.empty(2).numpy(), Late()
    sys.excepthook = lambda *error: None
    return model
"""
# It defines no function, so that its globals are in no cycle, and are freed while weak references still reach them.
ENDINGS = """
import multiprocessing, os
from work import work

if __name__ == "__main__":
    if pid := os.fork():
        os.waitpid(pid, 0)
        for method in ("fork", "spawn"):
            child = multiprocessing.get_context(method).Process(target=work)
            child.start()
            child.join()
    model = work()
    raise KeyError
"""


@pytest.mark.parametrize("command", [["record", "-o", "run"], ["run"]], ids=["record", "run"])
def test_nothing_is_printed_at_exit(project, command):
    project.write("train.py", ENDINGS)
    project.write("work.py", WORK)
    done = project.samebits(*command, "train.py")
    assert (done.returncode, done.stderr) == (1, "")


def test_nor_in_the_output_that_a_check_shows(project):
    project.write("train.py", ENDINGS)
    project.write("work.py", WORK)
    report = project.check("train.py")
    assert (report["reason"], report["output"] or "") == ("the program failed with exit status 1", "")


def test_nor_after_checks_in_process(project):
    project.write("work.py", WORK)
    project.write(
        "test_train.py",
        """
        import pytest, samebits, torch
        from work import work

        def seeded():
            torch.manual_seed(0)
            work()

        def test_function():
            samebits.assert_reproducible(seeded)

        @pytest.mark.reproducible
        def test_marker():
            seeded()
        """,
    )
    command = [sys.executable, "-m", "pytest", "-W", "error::pytest.PytestUnraisableExceptionWarning"]
    done = subprocess.run(command, cwd=project.folder, env=project.environment, text=True, capture_output=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout


HOMELESS = """
import os, random, subprocess, sys, tempfile
import numpy, torch
HERE = os.getcwd()
os.chdir(folder := tempfile.mkdtemp())
os.rmdir(folder)
sys.path.append(HERE)
import helper
torch.backends.cudnn.benchmark = True
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
model(helper.load(HERE)).sum().backward()
subprocess.run([sys.executable, "-c", "import random; random.random()"], check=True)
print(model.weight.grad.tolist())
"""


@pytest.fixture
def homeless(project):
    project.write("train.py", HOMELESS)
    project.write(
        "helper.py", "import torch\ndef load(folder): return torch.ones(2) * int(open(folder + '/data').read())"
    )
    project.write("data", "3")
    return project


def test_a_recorded_program_that_deletes_its_working_folder(homeless):
    done = homeless.record("run", "--pinned", "--detail", "ops", "train.py")
    [conflict] = done.stderr.splitlines()
    assert (done.stdout, "cudnn.benchmark" in conflict) == ("[[3.0, 3.0]]\n", True)
    homeless.write("data", "4")
    report = homeless.report("verify", "run", "train.py")
    assert [finding["cause"] for finding in report["findings"]] == ["data-change"]


def test_a_checked_program_that_deletes_its_working_folder(homeless):
    printed, recording = homeless.trial("train.py", pins=Pins(), ops=True)
    assert (printed, recording.probe_fault()) == ("[[3.0, 3.0]]\n", None)
