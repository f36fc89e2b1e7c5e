"""Where the user names a file for samebits to write, no other file's bytes are lost."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from samebits.cli import main

SAMPLES = Path(__file__).parent / "samples"
RECORDING = str(SAMPLES / "recording-v1.sbr")
PASSES = "import samebits\nsamebits.watch('x', 1)"
STATEMENT = {
    "_type": "https://in-toto.io/Statement/v1",
    "subject": [],
    "predicateType": "https://slsa.dev/provenance/v1",
}
OTHERS = {
    "config.json": '{"lr": 0.1}',
    "index.html": '<!doctype html>\n<html lang="en"><title>About samebits check</title></html>',
    "provenance": json.dumps(STATEMENT | {"predicate": {}}, indent=2),
    "deep.json": '{"_type": ' + "[" * 100_000,
}


def with_files_up_to(size):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    return limit


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize(
    "command",
    [
        *("check --html {} train.py", "check --certificate {} train.py", "diff --html {} a b"),
        *("verify --html {} a train.py", "verify --certificate {} a train.py"),
        *("llm --html {} --responses a", "doctor --html {} --fp"),
    ],
)
def test_an_unrelated_file_is_refused_before_any_work(tmp_path, monkeypatch, command, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAMEBITS_HOME", str(tmp_path / "home"))
    Path("train.py").write_text(PASSES)
    Path(name).write_text(OTHERS[name])
    done = CliRunner().invoke(main, command.format(name).split())
    assert (done.exit_code, done.stdout) == (2, "") and f"{name} exists, and is no earlier" in done.stderr
    assert Path(name).read_text() == OTHERS[name]


def test_the_reports_of_the_release_are_replaced_through_links_and_keep_their_mode(project):
    project.write("train.py", PASSES)
    for link, sample in {"page": "page-v1.html", "certificate": "certificate-v1.json"}.items():
        Path(shutil.copy(SAMPLES / sample, project.folder)).chmod(0o600)
        (project.folder / link).symlink_to(sample)
    assert project.check("--html", "page", "--certificate", "certificate", "train.py")["verdict"] == "reproducible"
    for link in (project.folder / "page", project.folder / "certificate"):
        assert link.is_symlink() and link.stat().st_mode & 0o777 == 0o600 and "train.py" in link.read_text()
    for option, name in (("--html", "certificate"), ("--certificate", "page")):
        assert "is no earlier" in project.samebits("check", option, name, "train.py").stderr


def test_a_file_that_appears_during_the_work_is_left_alone(project):
    os.mkfifo(project.folder / "responses.csv")
    process = project.start("llm", "--html", "page.html", "--responses", "responses.csv")
    with open(project.folder / "responses.csv", "w") as pipe:  # This waits until samebits reads it.
        mine = project.write("page.html", "mine")
        pipe.write("id,run,response\na,0,x\na,1,x\n")
    assert "page.html exists" in process.communicate()[1] and process.returncode == 2
    assert mine.read_text() == "mine" and len(os.listdir(project.folder)) == 2


def test_a_full_disk_leaves_the_earlier_page_whole(project):
    project.write("page.html", "")
    for _ in range(2):  # Over an empty file, and over its own page.
        project.report("diff", "--html", "page.html", RECORDING, RECORDING)
    before = project.snapshot()
    process = project.start("diff", "--html", "page.html", RECORDING, RECORDING, preexec_fn=with_files_up_to(1000))
    assert "cannot write page.html" in process.communicate()[1] and process.returncode == 2
    assert project.snapshot() == before


def test_a_page_to_standard_output(project):
    arguments = "diff", "--html", "/dev/stdout", RECORDING, RECORDING
    piped = project.samebits(*arguments).stdout
    assert piped.startswith("reproducible") and piped.rstrip().endswith("</html>")
    with open(log := project.write("log", "earlier\n"), "a") as file:
        assert project.start(*arguments, stdout=file, stderr=subprocess.DEVNULL).wait() == 0
    assert log.read_text() == "earlier\n" + piped


def test_a_recording_that_cannot_start_replaces_nothing(project):
    project.write("old", "precious")
    project.write("program", "#!/no/such/interpreter\n").chmod(0o755)
    project.write("train.py", "")
    for arguments, message, limit in [
        ("-o old --force -- ./program", "cannot run", None),
        ("-o new -- ./program", "cannot run", None),
        ("-o old --force train.py --data=old", "part of the command", None),
        ("-o old --force train.py", "cannot write old", with_files_up_to(20)),
        ("-o new train.py", "cannot write new", with_files_up_to(20)),
    ]:
        process = project.start("record", *arguments.split(), preexec_fn=limit)
        assert message in process.communicate()[1] and process.returncode == 2
        assert (project.folder / "old").read_text() == "precious" and len(os.listdir(project.folder)) == 3


def test_an_update_of_snapshots_loses_none_that_it_does_not_reach(project):
    project.write(
        "test_it.py",
        """
        import json, pathlib, pytest

        def test_a(samebits_snapshot):
            samebits_snapshot(1, "first")
            assert False

        @pytest.mark.parametrize("name", ["passes", "newer", "deep"])
        def test_b(samebits_snapshot, name):
            samebits_snapshot(1, "first")
        """,
    )
    later = {"later": {"fingerprint": "0", "parts": {}, "made_with": {}}}
    fails, passes, newer = (
        project.write(f"samebits_snapshots/test_it/{name}.json", json.dumps({"format": version, "snapshots": later}))
        for name, version in (("test_a", 1), ("test_b[passes]", 1), ("test_b[newer]", 2))
    )
    deep = project.write("samebits_snapshots/test_it/test_b[deep].json", "[" * 100_000)

    def run(*options):
        command = [sys.executable, "-m", "pytest", "-p", "no:hypothesispytest", *options]
        return subprocess.run(command, cwd=project.folder, capture_output=True, text=True).stdout

    assert "cannot be read (it is nested too deeply)" in run("-k", "deep")
    assert "2 failed, 2 passed" in run("--samebits-update")
    names = [list(json.loads(path.read_text())["snapshots"]) for path in (fails, passes, newer, deep)]
    assert names == [["later", "first"], ["first"], ["later"], ["first"]]
