"""Small programs with one known fault each, and controls that tempt a false alarm. See cases/README.md."""

import json
from pathlib import Path

import pytest

EXPECTED = json.loads((Path(__file__).parent / "cases/expected.json").read_text())
#: To keep `make test` short: each of these has the cause of another case.
SLOW = {"review_sentiment.py", "tile_segmenter.py", "clip_classifier.py", "stream_denoiser.py"}


def attempts():
    for case in (case for case in EXPECTED if not case["vary"]):
        for attempt in (1, 2, 3):
            marks = [pytest.mark.sweep] if attempt > 1 or case["file"] in SLOW else []
            yield pytest.param(case, attempt, id=f"{case['file']}-{attempt}", marks=marks)


@pytest.mark.parametrize(("case", "attempt"), list(attempts()))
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
@pytest.mark.parametrize("case", [pytest.param(case, id=case["file"]) for case in EXPECTED if case["vary"]])
def test_a_fault_that_needs_another_machine_raises_no_alarm_on_this_one(project, case):
    assert project.check(project.copy(case["file"]))["verdict"] == "reproducible"
