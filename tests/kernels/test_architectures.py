"""The workloads of architectures.py, and torchvision's ops beside its own kernels.

They run in an environment of their own, since torchvision needs the PyTorch that it was built with.
"""

import functools
import json
import os

import pytest
from bits import HERE, run_python

PYTHON = os.environ.get("PYTHON_WITH_TORCHVISION")
pytestmark = [pytest.mark.sweep, pytest.mark.skipif(not PYTHON, reason="`make sweep` makes that environment")]


def run(*arguments, **environment):
    return run_python(*arguments, before=(PYTHON,), PYTHONPATH=str(HERE.parents[1] / "src"), **environment).stdout


@functools.cache
def outcomes(*options, **environment):
    return json.loads(run(HERE / "architectures.py", "--rounds", 3, *options, **environment))


def digests(found):
    return {name: each.get("digests") for name, each in found.items()}


def test_all_run_with_one_digest_for_any_threads_and_instruction_set():
    found = outcomes()
    assert len(found) == 40
    assert not {name: each["error"] for name, each in found.items() if "error" in each}
    assert all(all(each["facts"].values()) for each in found.values())
    assert found["flop_counter"]["digests"]["grad"] == found["compiled"]["digests"]["grad"]
    other = outcomes("--threads", 3, ATEN_CPU_CAPABILITY="default", SAMEBITS_VECTORS="128")
    assert digests(other) == digests(found)


@pytest.mark.parametrize("options", [(), ("--bfloat16",)], ids=["float32", "bfloat16"])
def test_compiled_equals_eager(options):
    compiled = outcomes(*options, "--compiled")
    print(f"{sum('error' not in each for each in compiled.values())} of {len(compiled)} run")
    assert digests(compiled) == digests(outcomes(*options))
    assert sum(each.get("calls", {}).get("compiled", 0) > 0 for each in compiled.values()) >= 20


def test_the_detection_ops():
    assert run(HERE / "detection.py") == "7 agree\n"
