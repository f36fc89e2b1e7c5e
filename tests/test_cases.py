"""Small programs with one known fault each, and controls that tempt a false alarm. See cases/README.md."""

import json
import math
import re
from pathlib import Path

import pytest
from support import swept

CASES = json.loads((Path(__file__).parent / "cases/expected.json").read_text())
EXPECTED = [case for case in CASES if "group" not in case]


def run_case(project, case):
    project.copy("base.py")
    name, before = project.copy(case["file"]), project.snapshot()
    report = project.check(*case.get("options", []), *(["--vary", case["vary"]] if case["vary"] else []), name)
    assert project.snapshot() == before
    assert report["verdict"] == case["verdict"]
    assert len(report["findings"]) == len(case["faults"])
    assert report["runs"] <= (10 if case["faults"] else 3 if "group" in case else 2)
    for finding, fault in zip(report["findings"], case["faults"], strict=True):
        assert finding["cause"] in fault["cause"]
        assert finding["origin"]["file"] == finding["first_difference"]["file"] == name
        assert finding["origin"]["line"] in fault["origin_lines"]
        assert case.get("mentions", "") in finding["explanation"] + finding["fix"]
        assert finding["proved"] or "unknown" in fault["cause"]
    return report["findings"]


def attempts(cases):
    """`make test` runs each case once, but of those with the same causes only the first.

    The cases with libraries repeat the causes of the others, so it takes only three of those.
    """
    seen, kept = [], ("account_graph.py", "protein_encoder.py", "tone_spectra.py")
    for case in cases:
        kind = case.get("group"), [fault["cause"] for fault in case["faults"]]
        is_repeat = case["faults"] and (kind in seen or (kind[0] == "libraries" and case["file"] not in kept))
        seen.append(kind)
        for attempt in range(1, 6):
            marks = [pytest.mark.sweep] if attempt > 1 or is_repeat else []
            yield pytest.param(case, attempt, id=f"{case['file']}-{attempt}", marks=marks)


@pytest.mark.parametrize(("case", "attempt"), list(attempts(case for case in EXPECTED if not case["vary"])))
def test_case(project, case, attempt):
    for finding in run_case(project, case):
        assert finding["first_difference"]["op"].startswith("aten.")


@pytest.mark.parametrize(("case", "attempt"), list(attempts(case for case in CASES if "group" in case)))
def test_outputs_and_libraries(project, case, attempt):
    run_case(project, case)


VARIED = [case for case in EXPECTED if case["vary"]]
CURED = {"unseeded-rng", "hash-order", "uninitialized-memory", "parallel-reduction"}
PINNABLE = [case["file"] for case in EXPECTED if any(CURED & set(fault["cause"]) for fault in case["faults"])]


@pytest.mark.sweep  # The control of the next test repeats it.
@pytest.mark.parametrize("case", VARIED, ids=lambda case: case["file"])
def test_a_fault_that_needs_another_machine_raises_no_alarm_on_this_one(project, case):
    assert project.check(project.copy(case["file"]))["verdict"] == "reproducible"


@pytest.mark.parametrize(("case", "attempt"), list(attempts(VARIED)))
def test_varying_finds_it(project, case, attempt):
    name, [fault] = project.copy(case["file"]), case["faults"]
    report = project.check("--vary", case["vary"], name)
    assert [(row["axis"], row["verdict"]) for row in report["axes"]] == [
        ("control", "reproducible"),
        (case["vary"], "diverges"),
    ]
    [finding] = report["findings"]
    assert (report["verdict"], finding["proved"]) == ("diverges", True)
    assert finding["cause"] in fault["cause"]
    assert finding["origin"]["file"] == finding["first_difference"]["file"] == name
    assert finding["origin"]["line"] == fault["origin_lines"][0]
    assert finding["first_difference"]["line"] in fault["origin_lines"]
    assert finding["first_difference"]["op"].startswith("aten.")


@pytest.mark.parametrize(
    "case", [case for case in VARIED if case["vary"] in ("threads", "isa", "batch")], ids=lambda case: case["file"]
)
def test_portable_kernels_cure_it(project, case):
    report = project.check("--portable", "--vary", case["vary"], project.copy(case["file"]))
    assert [row["verdict"] for row in [report, *report["axes"]]] == ["reproducible"] * 3


@pytest.mark.parametrize("name", swept(PINNABLE, but=["gated_mixer.py"]))
def test_five_pinned_runs_print_one_hash(project, name):
    runs = [project.samebits("run", project.copy(name)) for _ in range(5)]
    assert {run.returncode for run in runs} == {0}
    [digest] = {run.stdout.splitlines()[-1] for run in runs}
    assert re.fullmatch("[0-9a-f]{64}", digest)
    losses = re.findall(r"(?:loss|rmse|error)'?:? '?([\w.+-]+)", runs[0].stdout)
    assert losses and all(math.isfinite(float(loss)) for loss in losses)


@pytest.mark.parametrize("name", swept(PINNABLE, but=["ratings_factors.py", "tagger_vocab.py"]))
def test_a_pinned_check_shows_the_cure(project, name):
    report = project.check("--pinned", project.copy(name))
    assert (report["verdict"], report["runs"]) == ("reproducible", 2)
