"""Bit flips that are injected below the dispatcher, where a faulty processor would make them."""

import dataclasses
import os
from types import SimpleNamespace

import pytest

from samebits.experiments.hardware import fault_at
from samebits.plan import Plan
from samebits.recording.facts import Replays
from samebits.recording.model import Op

CORES = sorted(os.sched_getaffinity(0))

PROGRAM = """
    import ctypes, os, random, sys, torch

    libc, stock, calls = ctypes.CDLL(None), torch.library.get_kernel("aten::tanh", "CPU"), [0]
    # Which run this is must come from where samebits can neither vary nor pin it.
    run = int(os.path.basename(os.environ["SAMEBITS_TRIAL"]).rpartition("-")[2])
    cores = sorted(os.sched_getaffinity(0))

    def faulty(keys, x):
        y, calls[0] = stock.call_boxed(keys, x), calls[0] + 1
        allowed = os.sched_getaffinity(0)
        core = min(allowed) if len(allowed) == 1 else cores[-(run % 2)]  # The scheduler's choice, made certain.
        is_replayed = '"replay": [' in open(os.environ["SAMEBITS_TRIAL"] + "/plan.json").read()
        flips = {
            "core": (core == cores[-1] and calls[0] > 2) * 1,
            "transient": (run % 2 and calls[0] == 3 and not is_replayed) * 1,
            "nature": (calls[0] > 2) * (run + calls[0]),
        }
        ctypes.c_int32.from_address(y.data_ptr()).value ^= flips[sys.argv[1]] << 8
        return y

    library = torch.library.Library("aten", "IMPL")
    library.impl("tanh", faulty, "CPU", with_keyset=True)
    torch.manual_seed(0)
    weight = torch.randn(8, requires_grad=True)
    for step in range(4):
        (weight * torch.randn(8)).tanh().sum().backward()  # here
"""


@pytest.mark.parametrize(
    ("fault", "cause", "proved", "words"),
    [
        pytest.param("core", "hardware-fault", True, "core", marks=pytest.mark.skipif(len(CORES) < 2, reason="1 core")),
        ("transient", "hardware-fault", False, "once gave another"),
        pytest.param("nature", "parallel-reduction", False, "equal inputs", marks=pytest.mark.sweep),
    ],
)
def test_injected_bit_flips(project, fault, cause, proved, words):
    project.write("train.py", PROGRAM)
    [finding] = project.check("train.py", fault)["findings"]
    assert (finding["cause"], finding["proved"]) == (cause, proved) and words in finding["explanation"]
    first = finding["first_difference"]
    assert (first["op"], first["step"], first["line"]) == ("aten.tanh.default", 2, project.line("train.py", "# here"))
    assert fault != "core" or str(CORES[-1]) in finding["explanation"]


@dataclasses.dataclass
class Scripted:
    """Trials that give these replays in turn."""

    replays: list
    op: object

    def run(self, *arguments, **options):
        facts = [self.replays.pop(0)]
        return SimpleNamespace(recording=SimpleNamespace(facts=lambda kind: facts, op=lambda key: self.op))

    def conclude(self, words):
        pass

    def describe(self, divergence):
        pass


def replays(together="a" * 40, *cores):
    return Replays(4, list(together), {str(at): list(each) for at, each in enumerate(cores or ["s" * 40] * 4)})


@pytest.mark.parametrize(
    ("name", "runs", "words"),
    [
        ("mm", [replays("ab" * 20, "s" * 9, "s" * 9, "t" * 9, "s" * 9)], "core 2 always"),
        ("mm", [replays("a" * 40, "s" * 39 + "t", "s" * 40)], "once gave another"),
        ("mm", [replays(), replays()], "once gave another"),
        ("index_put_", [replays(), replays()], None),  # Its threads did not happen to meet.
        ("mm", [replays("a" * 38 + "bc")], None),  # A rare race.
        ("mm", [replays(), replays("b" * 40)], None),  # Each process has an answer of its own.
        ("mm", [replays("c" * 40)], None),
    ],
)
def test_what_replays_mean(name, runs, words):
    def op(output):
        return Op("main", 0, f"aten.{name}.default", "", 0, "main", 0, inputs=[("self", 0, "x")], outputs=[(0, output)])

    trial, located = SimpleNamespace(plan=Plan()), SimpleNamespace(op=op("a"), counterpart=op("b"))
    found = fault_at(
        Scripted(runs, op("a")), SimpleNamespace(first=trial, other=trial, located=located, difference=None)
    )
    assert (found is None) if words is None else words in found.meaning
