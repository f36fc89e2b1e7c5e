"""Whatever the program does and however the check ends, the user's files are as they were and no process is left."""

import os
import resource
import signal
import sys
import time
from pathlib import Path

import pytest

GUARDS = ["syscalls", "python"]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs seccomp and /proc")

VANDAL = """
import os, shutil, sqlite3
open("model.pt", "w").write("new weights")
open("log.txt", "a").write("more")
open("link.txt", "w").write("through a link")
open("fresh.txt", "w").write("new")
os.chmod("data/a.txt", 0o600)
os.truncate("twin.txt", 1)
os.rename("data", "moved")
open("moved/a.txt", "w").write("changed after the move")
os.makedirs("data/deep")
shutil.rmtree("old")
open("old", "w").write("a file where a folder was")
os.replace("fresh.txt", "notes.txt")
os.remove("dangling")
os.makedirs("out/epoch 1")
open("out/epoch 1/é.bin", "w").write("result")
with sqlite3.connect("runs.db") as database:
    database.execute("create table runs (loss)")
"""


def furnish(project):
    for name in ("model.pt", "log.txt", "target.txt", "notes.txt", "data/a.txt", "data/sub/b.txt", "old/c/d.txt"):
        project.write(name, f"the user's {name}")
    (project.folder / "link.txt").symlink_to("target.txt")
    (project.folder / "dangling").symlink_to("nowhere")
    os.link(project.folder / "log.txt", project.folder / "twin.txt")


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def processes_in(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "cwd").readlink() == folder:
                found.append(int(process.name))
        except OSError:
            continue
    return found


@pytest.mark.parametrize("guard", GUARDS)
def test_files_are_restored_and_the_new_ones_kept(project, guard):
    furnish(project)
    project.write("train.py", VANDAL)
    before = project.snapshot()
    report = project.check("train.py", env={"SAMEBITS_FILE_GUARD": guard})
    assert "no result" in report["reason"]
    assert project.snapshot() == before
    assert (project.folder / "log.txt").samefile(project.folder / "twin.txt")
    kept = Path(report["kept_files"], "run-1")
    assert (kept / "model.pt").read_text() == "new weights"
    assert (kept / "out/epoch 1/é.bin").read_text() == "result"
    assert any("native code" in what for what in report["not_observed"]) == (guard == "python")


@pytest.mark.parametrize("guard", GUARDS)
def test_checkpoints_written_by_native_code(project, guard):
    furnish(project)
    project.write(
        "train.py",
        """
        import numpy, safetensors.torch, torch
        torch.save(torch.ones(2), "model.pt")
        safetensors.torch.save_file({"w": torch.ones(2)}, "notes.txt")
        numpy.save("../outside.npy", numpy.ones(2))
        """,
    )
    outside = project.folder.parent / "outside.npy"
    outside.write_text("mine")
    before = project.snapshot()
    assert project.check("train.py", env={"SAMEBITS_FILE_GUARD": guard})["verdict"] == "reproducible"
    assert (project.snapshot(), outside.read_text()) == (before, "mine")


@linux_only
def test_shell_commands_are_undone(project):
    furnish(project)
    before = project.snapshot()
    script = "echo x > model.pt; rm -r old; mv data moved; sed -i s/the/a/ notes.txt; cp log.txt new; touch target.txt"
    assert project.check("--", "sh", "-ec", script + "; echo done")["output"] == "done"
    assert project.snapshot() == before


STUBBORN = """
import os, signal, subprocess, time
open("model.pt", "w").write("half written")
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
subprocess.run("setsid sleep 600 &", shell=True)
print("epoch 1", flush=True)
open("started", "w").close()
time.sleep(600)
"""


@pytest.fixture
def stubborn(project):
    furnish(project)
    project.write("train.py", STUBBORN)
    return project.snapshot()


def start_and_wait(project):
    process = project.start("check", "train.py", start_new_session=True)
    wait_for((project.folder / "started").exists)
    return process


@linux_only
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interruption(project, stubborn, number):
    process = start_and_wait(project)
    os.killpg(process.pid, number)
    _, stderr = process.communicate()
    assert (process.returncode, "Traceback" in stderr) == (130, False)
    assert (project.snapshot(), processes_in(project.folder)) == (stubborn, [])


@linux_only
def test_a_timeout(project, stubborn):
    report = project.check("--timeout", "4", "train.py")
    assert (report["verdict"], report["output"]) == ("inconclusive", "epoch 1")
    assert "--timeout" in report["reason"]
    assert (project.snapshot(), processes_in(project.folder)) == (stubborn, [])


@linux_only
def test_samebits_is_killed_outright(project, stubborn):
    process = start_and_wait(project)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    wait_for(lambda: not processes_in(project.folder))
    assert project.snapshot() == stubborn


@linux_only
def test_the_next_check_restores_what_a_power_cut_left(project, stubborn):
    process = start_and_wait(project)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in processes_in(project.folder):
            os.kill(pid, number)
    process.communicate()
    assert project.snapshot() != stubborn
    assert "restored the files of an interrupted check" in project.samebits("check", "--", "true").stderr
    assert project.snapshot() == stubborn
    assert [path.read_text() for path in project.home.rglob("recovered-*/model.pt")] == ["half written"]


def test_what_the_user_does_meanwhile_is_left_alone_and_a_second_check_is_refused(project, stubborn):
    process = start_and_wait(project)
    project.write("notes.txt", "edited meanwhile")
    assert "another check is running" in project.check("train.py")["reason"]
    process.terminate()
    process.communicate()
    assert (project.folder / "notes.txt").read_text() == "edited meanwhile"


def test_a_file_that_cannot_be_copied_aside_is_not_changed(project):
    project.write("model.pt", "x" * 3_000_000)
    project.write("train.py", "open('model.pt', 'w')")
    before = project.snapshot()
    process = project.start(
        "check", "train.py", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
    )
    stdout, _ = process.communicate()
    assert (process.returncode, "model.pt" in stdout) == (2, True)
    assert project.snapshot() == before


def test_caches_are_left_alone_and_named(project, tmp_path):
    project.write("train.py", "import os\nos.makedirs(os.environ['HF_HOME'])\nopen(os.environ['HF_HOME'] + '/m', 'w')")
    report = project.check("train.py", env={"HF_HOME": str(tmp_path / "hub")})
    assert (tmp_path / "hub/m").exists()
    assert str(tmp_path / "hub") in report["not_observed"][0]
