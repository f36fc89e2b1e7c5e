"""Other jobs, and other checks, that use the same files while a check runs."""

import contextlib
import json
import os
import re
import signal
import sqlite3
import sys
from pathlib import Path

import pytest
from support import Project
from waiting import wait_for

guards = pytest.mark.parametrize("guard", ["syscalls", "python"])

#: The program meets the test at a pair of pipes, and so waits for the other job without changing a file.
PAUSE = """
import os, sqlite3
def pause():
    os.close(os.open("../arrived", os.O_WRONLY))
    os.close(os.open("../proceed", os.O_RDONLY))
"""


class Meeting:
    def __init__(self, project, source, *options, **env):
        self._project = project
        project.write("train.py", PAUSE + source)
        for name in ("arrived", "proceed"):
            os.mkfifo(project.folder.parent / name)
        self.check = project.start("check", "--json", *options, "train.py", env=env)

    def arrive(self):
        os.close(os.open(self._project.folder.parent / "arrived", os.O_RDONLY))

    def proceed(self):
        os.close(os.open(self._project.folder.parent / "proceed", os.O_WRONLY))

    def __enter__(self):
        self.arrive()

    def __exit__(self, *_):
        self.proceed()

    def report(self):
        return json.loads(self.check.communicate(timeout=120)[0])


def execute(project, *statements):
    with contextlib.closing(sqlite3.connect(project.folder / "labels.db", isolation_level=None)) as database:
        return [[row[0] for row in database.execute(statement)] for statement in statements][-1]


def named_copy(report, name):
    [path] = {found[1] for note in report["notes"] if (found := re.search(rf"{name} .* version is (\S+)$", note))}
    return Path(path)


@guards
def test_what_another_job_does_during_run_3_is_still_there(project, guard):
    execute(project, "create table labels (name)", "insert into labels values ('old')")
    project.write("results.csv", "header\n")
    source = """
import samebits
os.makedirs("runs/a", exist_ok=True)
open("runs/a/model.pt", "w").write("trial")
database = sqlite3.connect("labels.db")
database.execute("select * from labels").fetchall()
with open("results.csv", "a", buffering=1) as results:
    results.write("trial,1\\n")
    pause()
    results.write("trial,2\\n")
samebits.watch("x", 1)
"""
    meeting = Meeting(project, source, "--runs", "3", SAMEBITS_FILE_GUARD=guard)
    for run in (1, 2, 3):
        with meeting, open(project.folder / "results.csv", "a") as results:
            results.write(f"other,{run}\n")
            if run == 3:
                project.write("runs/b/model.pt", "other")
                execute(project, "insert into labels values ('new')")
    report = meeting.report()
    assert report["verdict"] == "reproducible"
    assert (project.folder / "results.csv").read_text() == "header\nother,1\nother,2\nother,3\n"
    assert execute(project, "select * from labels") == ["old", "new"]
    assert [path.read_text() for path in project.folder.glob("runs/*/*")] == ["other"]
    assert not (project.folder / "runs/a").exists()
    for name in ("runs", "labels.db", "results.csv"):
        assert any(note.startswith(f"in run 3, {name} ") for note in report["notes"])


@guards
@pytest.mark.parametrize("how", ["in place", "by renaming"])
@pytest.mark.parametrize("again", [False, True], ids=["last", "between two saves"])
def test_of_two_writers_every_version_is_kept_and_the_report_says_so(project, guard, how, again):
    project.write("best.pt", "header, original")
    save = "with open('best.pt', 'w') as file:\n    file.write('header, trial...')\n"
    meeting = Meeting(project, f"{save}pause()\n{save * again}", SAMEBITS_FILE_GUARD=guard)
    with meeting:
        project.write("best.pt" if how == "in place" else "draft", "header, other...").rename(
            project.folder / "best.pt"
        )
    report = meeting.report()
    assert (project.folder / "best.pt").read_text() == "header, other..."
    assert named_copy(report, "best.pt").read_text() == "header, original"


@guards
def test_a_checkpoint_that_another_job_puts_in_place_of_the_runs_stays(project, guard):
    project.write("best.pt", "original")
    source = "import torch\ntorch.save({}, 'best.pt')\npause()"
    meeting = Meeting(project, source, SAMEBITS_FILE_GUARD=guard)
    with meeting:
        project.write("draft", "other").rename(project.folder / "best.pt")
    assert named_copy(meeting.report(), "best.pt").read_text() == "original"
    assert (project.folder / "best.pt").read_text() == "other"


def test_a_change_that_cannot_be_told_from_the_runs_is_kept_and_named(project):
    project.write("data.bin", "original")
    meeting = Meeting(project, "import numpy\ndata = numpy.memmap('data.bin')\npause()")
    with meeting, open(project.folder / "data.bin", "r+") as file:
        file.write("OTHER")
    report = meeting.report()
    assert "data.bin" in report["notes"][0] and report["notes"][0].endswith(report["kept_files"])
    assert Path(report["kept_files"], "run-1/data.bin").read_text() == "OTHERnal"


def test_a_conflict_is_told_after_an_interruption_and_its_copy_is_never_cleared_away(project):
    project.write("best.pt", "original")
    meeting = Meeting(project, "open('best.pt', 'w').write('trial')\npause()")
    meeting.arrive()
    project.write("best.pt", "other")
    meeting.check.send_signal(signal.SIGINT)
    copy = named_copy({"notes": meeting.check.communicate()[1].splitlines()}, "best.pt")
    for _ in range(6):
        project.check("--", "touch", "new")
    assert (copy.read_text(), (project.folder / "best.pt").read_text()) == ("original", "other")


@guards
@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_database_that_only_the_run_writes_is_restored(project, guard, mode):
    execute(project, f"pragma journal_mode = {mode}", "create table labels (name)")
    project.write(
        "train.py",
        """
        import os, sqlite3
        for _ in range(30):
            with sqlite3.connect("labels.db") as database:
                database.execute("insert into labels values (1)")
        os._exit(0)
        """,
    )
    before = project.snapshot()
    notes = project.check("train.py", env={"SAMEBITS_FILE_GUARD": guard})["notes"]
    assert all(guard == "python" and "hides their writes" in note for note in notes)
    assert project.snapshot() == before


@pytest.mark.parametrize("mode", ["delete", "wal"])
@pytest.mark.parametrize("statement", ["select * from labels", "insert into labels values ('trial')"])
def test_a_database_that_another_job_writes_stays_whole(project, mode, statement):
    execute(project, f"pragma journal_mode = {mode}", "create table labels (name)")
    source = f"""
database = sqlite3.connect("labels.db", isolation_level=None)
database.execute("{statement}").fetchall()
pause()
database.execute("{statement}").fetchall()
database.close()
"""
    meeting = Meeting(project, source)
    with meeting:
        execute(project, "insert into labels values ('other')")
    assert named_copy(meeting.report(), "labels.db").exists()
    assert "other" in execute(project, "select * from labels")
    assert execute(project, "pragma integrity_check") == ["ok"]


@guards
@pytest.mark.parametrize("exists", [True, False])
def test_a_log_that_another_job_keeps_open_goes_on_taking_its_lines(project, guard, exists):
    if exists:
        project.write("log", "")
    meeting = Meeting(project, "open('log', 'a').write('trial\\n')\npause()", SAMEBITS_FILE_GUARD=guard)
    meeting.arrive()
    with open(project.folder / "log", "a") as log:
        log.write("not flushed yet\n")
        meeting.proceed()
        meeting.report()
    assert (project.folder / "log").read_text() == "not flushed yet\n"


def sibling(project, name, *, shares_home):
    (root := project.folder.parent / name).mkdir()
    other = Project(root)
    if shares_home:
        other.environment["SAMEBITS_HOME"] = str(project.home)
    return other


@guards
@pytest.mark.parametrize("shares_home", [True, False])
def test_two_checks_that_write_one_file_take_turns(project, guard, shares_home):
    best = project.write("../best.pt", "original")
    first = Meeting(project, "open('../best.pt', 'w').write('first')\npause()", SAMEBITS_FILE_GUARD=guard)
    other = sibling(project, "second", shares_home=shares_home)
    with first:
        second = Meeting(other, "open('../../best.pt', 'w').write('second')\npause()", SAMEBITS_FILE_GUARD=guard)
        wait_for(lambda: best.read_text() == "second" or any(project.home.parent.rglob("journal/waiting")))
    reports = [first.report()]
    second.arrive()  # The check that began later also ends later.
    second.proceed()
    reports.append(second.report())
    assert (best.read_text(), [report["notes"] for report in reports]) == ("original", [[], []])
    assert Path(reports[1]["kept_files"], f"run-1/_elsewhere{best.resolve()}").read_text() == "second"


@pytest.mark.skipif(sys.platform != "linux", reason="needs seccomp")
def test_of_two_checks_that_wait_for_each_other_one_gives_way(project):
    a, b = project.write("../a", "a").resolve(), project.write("../b", "b").resolve()
    checks = [
        each.start(
            "check", "--", "sh", "-c", f"echo x > {own}; until grep -q x {other}; do sleep 0.1; done; : > {other}"
        )
        for each, own, other in ((project, a, b), (sibling(project, "second", shares_home=True), b, a))
    ]
    printed = [check.communicate(timeout=120)[0] for check in checks]
    assert sum("run one after the other" in text for text in printed) == 1
    assert (a.read_text(), b.read_text()) == ("a", "b")
