"""Whatever goes wrong, a command ends without a traceback, and with a status that is no verdict."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from samebits.cli import main
from samebits.files.sums import sha256_of

RECORDING = str(Path(__file__).parent / "samples/recording-v1.sbr")
PASSES = "import samebits\nsamebits.watch('x', 1)"


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    """Runs a command in this process, in a folder of its own."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("SAMEBITS_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return lambda *arguments: CliRunner().invoke(main, arguments, catch_exceptions=False)


def ended(process):
    stdout, stderr = process.communicate()
    assert "Traceback" not in (stderr or "") and "Exception ignored" not in (stderr or ""), stderr
    return process.returncode, stdout, stderr


@pytest.mark.parametrize(
    "command",
    [
        *("check --json train.py", "check --html r.html --json -- true", "run -- true", "record -o file -- true"),
        *("diff --json a b", "verify --json a -- true", "verify --bisect a train.py"),
        *("llm --json --responses a", "doctor --json --fp"),
    ],
)
def test_a_deleted_working_folder(project, command):
    status, stdout, stderr = ended(project.start(*command.split(), preexec_fn=project.folder.rmdir))
    assert status == (125 if "--bisect" in command else 2) and "working folder has been deleted" in stderr
    assert ("working folder has been deleted" in json.dumps(json.loads(stdout))) if "--json" in command else not stdout


def test_a_working_folder_that_is_deleted_during_a_check(project, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    (tmp_path / "train.py").write_text(f"open({str(gate)!r}).read()")
    process = project.start("check", "--json", "--timeout=60", str(tmp_path / "train.py"))
    with open(gate, "w"):  # This waits for the first run.
        project.folder.rmdir()
    status, stdout, _ = ended(process)
    assert status == 2 and "working folder has been deleted" in json.loads(stdout)["reason"]


def broken(number, how):
    def spoil():
        if how == "closed":
            return os.close(number)
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer if how == "without a reader" else os.open("/dev/full", os.O_WRONLY), number)

    return spoil


@pytest.mark.parametrize("how", ["full", "closed", "without a reader"])
def test_standard_output_that_takes_nothing(project, how):
    project.write("r.csv", "id,run,response\na,0,x\na,1,x\n")
    for arguments in (
        ["--help"],
        ["--version"],
        ["diff", "--json", RECORDING, RECORDING],
        ["diff", "--html", "page.html", RECORDING, RECORDING],
        ["llm", "--responses", "r.csv"],
    ):
        status, _, stderr = ended(project.start(*arguments, preexec_fn=broken(1, how)))
        assert status == 2 and "cannot write to standard output" in stderr
    assert "</html>" in (project.folder / "page.html").read_text()


@pytest.mark.parametrize("how", ["full", "closed", "without a reader"])
def test_standard_error_that_takes_nothing_changes_no_status(project, how):
    project.write("train.py", PASSES if how == "full" else "")
    status, stdout, _ = ended(project.start("check", "--json", "train.py", preexec_fn=broken(2, how)))
    report = json.loads(stdout)
    assert status == 0 if how == "full" else (status == 2 and "showed no result" in report["reason"])
    for arguments in (["check", "gone.py"], ["record", "-o", "train.py", "--", "true"]):
        assert ended(project.start(*arguments, preexec_fn=broken(2, how)))[:2] == (2, "")


def test_a_program_finds_a_closed_stream_closed(project):
    project.write("train.py", "import sys; sys.exit(7 if sys.stdout is None else 8)")
    assert ended(project.start("run", "train.py", preexec_fn=broken(1, "closed")))[0] == 7


@pytest.mark.parametrize(
    ("line", "words"),
    [
        *((f'{key} = "a\\u0000=b"', "NUL") for key in ("prepare", "resume-args", "vary-env", "vary", "detail")),
        *((f"vary = {'[' * depth}{']' * depth}", "pyproject.toml") for depth in (100, 600, 100_000)),
        (f"seed{'.a' * 2000} = 1", "pyproject.toml"),
        (f"timeout = {'9' * 400}", "too large"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_defaults(invoke, line, words):
    Path("pyproject.toml").write_text(f"[tool.samebits]\n{line}\n")
    done = invoke("check", "--", "true")
    assert done.exit_code == 2 and words in done.stderr and "bug" not in done.stderr and len(done.stderr) < 400


@pytest.mark.parametrize("depth", [600, 100_000])
@pytest.mark.parametrize("options", ["--responses", "--model m --prompts"])
def test_deep_json_for_llm(invoke, options, depth):
    Path("a.jsonl").write_text(f'{{"id": "a", "response": {"[" * depth}{"]" * depth}}}')
    done = invoke("llm", "--json", *options.split(), "a.jsonl")
    reason = json.loads(done.stdout)["reason"]
    assert done.exit_code == 2 and reason.startswith("a.jsonl, line 1, ") and "bug" not in reason


@pytest.mark.parametrize("depth", [300, 600, 100_000])
def test_deep_json_in_a_checkpoint(tmp_path, depth):
    import samebits
    from samebits.training import directory

    deepest = 1
    for _ in range(64):
        deepest = {"a": deepest}
    samebits.save_checkpoint(tmp_path, {"x": deepest, "y": "here"})
    assert samebits.load_checkpoint(tmp_path, state := {}) and state["x"] == deepest
    [folder] = tmp_path.iterdir()
    values, sums = folder / directory.VALUES, folder / directory.SUMS
    old_sum = sha256_of(values)
    values.write_text(values.read_text().replace('"here"', "[" * depth + "]" * depth))
    sums.write_text(sums.read_text().replace(old_sum, sha256_of(values)))
    with pytest.raises(samebits.CheckpointError, match="nested too deeply"):
        samebits.load_checkpoint(tmp_path, {})


@pytest.mark.parametrize(
    ("faulty", "arguments"),
    [
        ("samebits.commands.diff.diff", ["diff", RECORDING, RECORDING]),
        ("samebits.report.page.render", ["diff", "--html", "page.html", RECORDING, RECORDING]),
        ("samebits.cli.config._nearest", ["run", "--", "true"]),
        ("samebits.llm.files.read_responses", ["llm", "--responses", "a"]),
        ("samebits.doctor.rounds.run_all", ["doctor"]),
    ],
)
@pytest.mark.parametrize("kind", [KeyError, EOFError])
def test_a_bug_of_ours(invoke, monkeypatch, faulty, arguments, kind):
    def fail(*_, **__):
        raise kind("oh")

    monkeypatch.setattr(faulty, fail)
    as_json = [] if arguments[0] == "run" else ["--json"]
    done = invoke(arguments[0], *as_json, *arguments[1:])
    assert done.exit_code == 2 and "this is a bug in samebits" in done.output and "Traceback" not in done.output
    assert f"{kind.__name__} at cli/" in done.output and (not as_json or json.loads(done.stdout)["schema"] == 1)


def test_an_interruption_before_the_work_is_no_verdict(invoke, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr("samebits.cli.config._nearest", interrupt)
    assert invoke("check", "--", "true").exit_code == 130


def test_no_command_shows_the_help():
    done = subprocess.run([sys.executable, "-m", "samebits"], capture_output=True, text=True)
    assert "Commands:" in done.stdout + done.stderr and "Traceback" not in done.stderr
