"""The runner behind `make gpu`."""

import runpy
import sys
from pathlib import Path

from files.waiting import wait_for

TOOL = Path(__file__).parents[1] / "tools/on_gpu.py"
TESTS = """
    import os, time

    def test_fine(): pass
    def test_broken(): assert not os.getcwd() + "/data"
    def test_endless(): open("reached", "w").close(), time.sleep(600)
"""


def test_when_the_time_is_up_the_report_has_the_failures_so_far(project, monkeypatch):
    project.write("tests/test_some.py", TESTS)
    monkeypatch.chdir(project.folder)
    tool = runpy.run_path(str(TOOL))
    names, wait = tool["run"].__globals__, tool["_wait"]
    waits = iter([lambda *_: wait_for(Path("reached").exists), lambda processes, _: wait(processes, 60)])
    monkeypatch.setitem(names, "_wait", lambda *arguments: next(waits)(*arguments))
    report = tool["report"](tool["run"]([[sys.executable, "-m", "pytest", "-v", "--tb=short", "tests"]], 7))
    for part in (
        "tests: 1 passed, 1 failed",
        "FAILED tests/test_some.py::test_broken",
        "not finished after 7 s",
        "torch 2.",
    ):
        assert part in report
    assert "assert not" in report and f"{project.folder}/" not in report
