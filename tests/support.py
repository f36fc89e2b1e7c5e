"""What the tests share, beside fixtures."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from samebits.plan import Plan, to_json
from samebits.recording.scratch import Ending, ScratchRecording

CASES = Path(__file__).parent / "cases"
STATUS = {"reproducible": 0, "identical": 0, "rounding": 0, "diverges": 1, "inconclusive": 2}


def swept(values, *, but):
    """Parameters of which `make test` runs a few, and `make sweep` the others."""
    assert set(but) <= set(values)
    return [pytest.param(value, marks=[] if value in but else [pytest.mark.sweep]) for value in values]


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Project:
    """An empty folder in which to write programs and run samebits on them, as a user would."""

    def __init__(self, root):
        self.folder = root / "project"
        self.folder.mkdir()
        self.home = root / "home"
        self.environment = {
            **{name: value for name, value in os.environ.items() if name not in ("PYTHONHASHSEED", "NO_COLOR")},
            "SAMEBITS_HOME": str(self.home),
            "PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"],
            "OMP_NUM_THREADS": "2",
            "OMP_WAIT_POLICY": "PASSIVE",  # Tests run side by side.
        }

    def write(self, name, source):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source).lstrip("\n"))
        return path

    def copy(self, case):
        shutil.copy(CASES / case, self.folder)
        return Path(case).name

    def line(self, name, marker):
        """The number of the one line that has `marker` in it."""
        [number] = [n for n, line in enumerate((self.folder / name).read_text().splitlines(), 1) if marker in line]
        return number

    def start(self, *arguments, env=None, **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        command = [sys.executable, "-m", "samebits", *arguments]
        return subprocess.Popen(command, cwd=self.folder, env=self.environment | (env or {}), text=True, **options)

    def samebits(self, *arguments, env=None, input=None):
        process = self.start(*arguments, env=env, stdin=subprocess.DEVNULL if input is None else subprocess.PIPE)
        stdout, stderr = process.communicate(input, timeout=900)
        assert "Traceback" not in stderr, stderr
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def record(self, file, *arguments, **env):
        done = self.samebits("record", "-o", file, *arguments, env=env)
        assert done.returncode == (-9 if env.get("FAULT") == "kill" else 0), done.stderr
        return done

    def check(self, *arguments, **options):
        return self.report("check", *arguments, **options)

    def report(self, command, *arguments, **options):
        done = self.samebits(command, "--json", *arguments, **options)
        report = json.loads(done.stdout)
        assert done.returncode == STATUS[report["verdict"]]
        print(done.stderr, done.stdout)  # Shown if the test fails.
        if "notes" in report:  # This one depends on the processor.
            report["notes"] = [note for note in report["notes"] if "a race in MKL" not in note]
        return report

    def python(self, *arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=self.folder, env=self.environment, text=True, capture_output=True, check=True
        )

    def trial(self, *arguments, pins=None, **plan):
        """One run under the probe. Returns what it printed, and its recording."""
        command = [
            str(CASES.parent / "trial.py"),
            to_json(Plan().but(**plan)),
            to_json(pins) if pins else "",
            *arguments,
        ]
        folder, ending = json.loads(self.python(*command).stdout)
        recording = ScratchRecording(Path(folder))
        recording.ending = Ending(**ending)
        assert recording.ending.how == "finished", recording.ending.output
        return (recording.folder / "stdout").read_text(), recording

    def snapshot(self):
        """Everything about the folder that a check has to leave as it was."""
        found = {}
        for path in self.folder.rglob("*"):
            if "__pycache__" in path.parts:
                continue
            status = path.lstat()
            if path.is_symlink():
                found[path] = os.readlink(path)
            elif path.is_dir():
                found[path] = status.st_mode
            else:
                found[path] = (path.read_bytes(), status.st_mode, status.st_mtime_ns)
        return found
