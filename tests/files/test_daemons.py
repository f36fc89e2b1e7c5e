"""Tasks that descend from a daemon and not from the check.

The stand-ins work as Slurm's do by default (srun(1), --export): the client sends its command, folder and environment,
and the daemon starts the task, which outlives a client that is killed. The client releases its allocation on SIGTERM.
"""

import json
import subprocess
import sys

import pytest
from waiting import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

DAEMON = """
import json, socket, subprocess
server = socket.socket(socket.AF_UNIX)
server.bind("socket")
server.listen()
print(flush=True)
while True:
    with server.accept()[0] as client:
        status = subprocess.run(**json.loads(client.makefile().readline())).returncode
        print(status, flush=True)
        try:
            client.sendall(b"%d" % status)
        except OSError:
            pass
"""
CLIENT = """#!{python} -IS
import json, os, signal, socket, sys
signal.signal(signal.SIGTERM, lambda *_: sys.exit(open("released", "w").close()))
job = dict(args=sys.argv[1:], cwd=os.getcwd(), env=json.loads(os.environ.get("EXPORT", "null")) or dict(os.environ))
os.chdir("{folder}")
client = socket.socket(socket.AF_UNIX)
client.connect("socket")
client.sendall(json.dumps(job).encode() + b"\\n")
sys.exit(int(client.recv(9)))
"""


@pytest.fixture
def daemon(project, tmp_path):
    for name in ("srun", "submit"):
        project.write(f"../bin/{name}", CLIENT.format(python=sys.executable, folder=tmp_path)).chmod(0o755)
    project.environment["PATH"] = f"{tmp_path}/bin:" + project.environment["PATH"]
    project.write("best.pt", "mine")
    with subprocess.Popen([sys.executable, "-c", DAEMON], cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process
        process.kill()


@pytest.mark.parametrize(("client", "guard"), [("srun", "syscalls"), ("submit", "python")])
def test_a_task_is_guarded_and_the_report_says_how_far(project, daemon, client, guard):
    native = "os.system('echo native > other.txt')" if guard == "syscalls" else ""
    project.write(
        "train.py", f"import os, samebits\nopen('best.pt', 'w').write('trial')\n{native}\nsamebits.watch('x', 1)"
    )
    before = project.snapshot()
    report = project.check("--", client, sys.executable, "train.py", env={"SAMEBITS_FILE_GUARD": guard})
    assert (report["verdict"], project.snapshot()) == ("reproducible", before)
    assert sum("a daemon" in what for what in report["not_observed"]) == 1


def test_a_task_and_the_script_around_it_are_stopped_before_the_files_are_restored(project, daemon):
    project.write("train.py", "import os\nwhile True:\n    open('best.pt', 'w').write('trial')")
    before = project.snapshot()
    check = project.start("check", "--", "srun", "sh", "-c", f"{sys.executable} train.py; echo script > best.pt")
    wait_for(lambda: (project.folder / "best.pt").read_text() != "mine")
    check.terminate()
    check.communicate()
    assert (daemon.stdout.readline(), project.snapshot()) == (b"-9\n", before)
    assert any(project.home.rglob("released"))  # The client's file, which is undone and kept like any other.


def test_a_tasks_failure_is_passed_on(project, daemon):
    assert "exit status 7" in project.check("--", "srun", sys.executable, "-c", "exit(7)")["reason"]


@pytest.mark.parametrize("client", ["srun", "submit"])
def test_a_task_that_is_out_of_reach_does_not_go_unnoticed(project, daemon, client):
    report = project.check("--", client, "/bin/sh", "-c", "echo task > best.pt", env={"EXPORT": '{"A": "1"}'})
    assert report["notes"][0].startswith("best.pt changed during the runs, through no guarded process")
    assert any("srun" in what for what in report["not_observed"]) == (client == "srun")


def test_a_task_that_starts_after_the_check_does_not_run(project):
    dump = "import json, os; print(json.dumps({k: v for k, v in os.environ.items() if 'SAMEB' in k or 'PYTHON' in k}))"
    environment = json.loads(project.check("--", sys.executable, "-c", dump)["output"])
    command = [sys.executable, "-c", "open('best.pt', 'w')"]
    done = subprocess.run(command, cwd=project.folder, env=environment, capture_output=True, text=True)
    assert (done.returncode, "is over" in done.stderr, project.snapshot()) == (2, True, {})


TASKS = """#!/bin/sh
# As srun -n 2 does (srun(1), output environment variables), but the task that starts first changes with each call.
echo >> {turns}
first=$(($(wc -l < {turns}) % 2))
for task in $first $((1 - first)); do SLURM_PROCID=$task SLURM_STEP_NUM_TASKS=2 "$@"; done
"""


def test_tasks_are_named_by_their_numbers_and_not_by_their_arrival(project, tmp_path):
    project.write("train.py", "import os, samebits\nsamebits.watch('x', int(os.environ['SLURM_PROCID']))")
    launcher = project.write("../bin/tasks", TASKS.format(turns=tmp_path / "turns"))
    launcher.chmod(0o755)
    for name in ("a.sbr", "b.sbr"):
        project.record(name, "--", str(launcher), sys.executable, "train.py")
    assert project.samebits("diff", "a.sbr", "b.sbr").returncode == 0
