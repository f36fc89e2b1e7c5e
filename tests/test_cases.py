"""Small programs with one known fault each, and controls that tempt a false alarm. See cases/README.md."""

import json

import pytest
from conftest import CASES

EXPECTED = json.loads((CASES / "expected.json").read_text())
ATTEMPTS = [1, *(pytest.param(attempt, marks=pytest.mark.sweep) for attempt in (2, 3))]


def cases(varied):
    return [pytest.param(case, id=case["file"]) for case in EXPECTED if bool(case["vary"]) == varied]


@pytest.mark.parametrize("attempt", ATTEMPTS)
@pytest.mark.parametrize("case", cases(varied=False))
def test_case(project, case, attempt):
    name = project.copy(case["file"])
    before = project.snapshot()
    report = project.check(name)
    assert project.snapshot() == before
    assert report["verdict"] == case["verdict"]
    assert len(report["findings"]) == len(case["faults"])
    assert report["runs"] <= (14 if case["faults"] else 2)
    for finding, fault in zip(report["findings"], case["faults"], strict=True):
        assert finding["cause"] in fault["cause"]
        assert finding["proved"]
        assert finding["origin"]["file"] == name
        assert finding["origin"]["line"] in fault["origin_lines"]
        assert finding["first_difference"]["op"].startswith("aten.")
        assert finding["first_difference"]["file"] == name


@pytest.mark.sweep
@pytest.mark.parametrize("case", cases(varied=True))
def test_a_fault_that_needs_another_machine_raises_no_alarm_on_this_one(project, case):
    assert project.check(project.copy(case["file"]))["verdict"] == "reproducible"
